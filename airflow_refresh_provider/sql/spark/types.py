"""Spark's types, and the type that several values have in common."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from functools import cache, reduce
from typing import NamedTuple

from sqlglot import exp

from airflow_refresh_provider.errors import InvalidValue, QueryError
from airflow_refresh_provider.sql.parsing import parse_sql
from airflow_refresh_provider.sql.quoting import quote_name
from airflow_refresh_provider.sql.trees import parse_type

MOST_DIGITS = 38
BITS = {"tinyint": 8, "smallint": 16, "int": 32, "bigint": 64}
INTERVAL_UNITS = ("year", "month", "day", "hour", "minute", "second")
_DIGITS = {"tinyint": 3, "smallint": 5, "int": 10, "bigint": 20}
_DOT = "\x1f"
_TIMES = ("date", "timestamp_ntz", "timestamp")
_OTHER_KINDS = ("void", "boolean", "string", "binary", "variant", "interval")
_IN_DUCKDB = {
    "void": "INT",
    "string": "VARCHAR",
    "binary": "BLOB",
    "timestamp": "TIMESTAMPTZ",
    "timestamp_ntz": "TIMESTAMP",
    "variant": "JSON",
}


class Unchecked(QueryError):
    """Something has no translation that is checked on the engine. The message names it."""


class Invalid(QueryError):
    """Spark would refuse the query too. The message is a whole sentence."""


class Type(NamedTuple):
    kind: str
    """Spark's name for it, without parameters. A type that Spark lacks has the engine's name."""
    precision: int = 0
    scale: int = 0
    parts: tuple[Type, ...] = ()
    """An array's element, a map's key and value, or a struct's fields."""
    names: tuple[str, ...] = ()
    unit: str = ""
    """An interval's smallest unit."""

    @property
    def is_integral(self) -> bool:
        return self.kind in BITS

    @property
    def is_floating(self) -> bool:
        return self.kind in ("float", "double")

    @property
    def is_number(self) -> bool:
        return self.is_integral or self.is_floating or self.kind == "decimal"

    @property
    def is_time(self) -> bool:
        return self.kind in _TIMES

    @property
    def is_nested(self) -> bool:
        return self.kind in ("array", "map", "struct")

    @property
    def is_foreign(self) -> bool:
        """Whether it is a type of the engine's that Spark lacks, such as a UUID."""
        return not (self.is_number or self.is_time or self.is_nested or self.kind in _OTHER_KINDS)

    @property
    def is_padded(self) -> bool:
        """Whether it is an engine's CHAR(n), whose length is its ``precision``."""
        return self.kind.startswith("character(")

    @property
    def counts_months(self) -> bool:
        return self.unit in ("year", "month")

    @property
    def element(self) -> Type:
        return self.parts[0]

    @property
    def fields(self) -> list[tuple[str, Type]]:
        return list(zip(self.names, self.parts, strict=True))

    @property
    def sql(self) -> str:
        """The type as DuckDB writes it."""
        if self.kind == "decimal":
            return f"DECIMAL({self.precision}, {self.scale})"
        if self.kind == "array":
            return f"{self.element.sql}[]"
        if self.kind == "map":
            return f"MAP({self.parts[0].sql}, {self.parts[1].sql})"
        if self.kind == "struct":
            fields = (f"{quote_name(name, dialect='duckdb')} {type_.sql}" for name, type_ in self.fields)
            return f"STRUCT({', '.join(fields)})"
        return _IN_DUCKDB.get(self.kind, self.kind.upper())

    @property
    def ddl(self) -> str:
        """The type as Spark reads it."""
        if self.kind == "struct":
            fields = (f"{quote_name(name, dialect='databricks')}: {type_.ddl}" for name, type_ in self.fields)
            return f"STRUCT<{', '.join(fields)}>"
        return f"{self.kind.upper()}<{', '.join(it.ddl for it in self.parts)}>" if self.parts else str(self).upper()

    def __str__(self) -> str:
        if self.kind == "decimal":
            return f"decimal({self.precision},{self.scale})"
        if self.kind == "struct":
            return f"struct<{','.join(f'{name}:{type_}' for name, type_ in self.fields)}>"
        return f"{self.kind}<{','.join(map(str, self.parts))}>" if self.parts else self.kind


VOID, BOOLEAN, STRING, BINARY, VARIANT = map(Type, ("void", "boolean", "string", "binary", "variant"))
TINYINT, SMALLINT, INT, BIGINT, FLOAT, DOUBLE = map(Type, (*BITS, "float", "double"))
DATE, TIMESTAMP_NTZ, TIMESTAMP = map(Type, _TIMES)


def decimal(precision: int, scale: int) -> Type:
    return Type("decimal", min(precision, MOST_DIGITS), min(scale, MOST_DIGITS))


def array(element: Type) -> Type:
    return Type("array", parts=(element,))


def map_of(key: Type, value: Type) -> Type:
    return Type("map", parts=(key, value))


def struct(fields: Iterable[tuple[str, Type]]) -> Type:
    pairs = list(fields)
    return Type("struct", names=tuple(name for name, _ in pairs), parts=tuple(type_ for _, type_ in pairs))


def interval(unit: str) -> Type:
    return Type("interval", unit=unit)


DAYS_BETWEEN = Type("interval", precision=1, unit="day")
"""The type of one date less another. Delta has no intervals, so a target stores it as a number of days."""


def as_decimal(type_: Type) -> Type:
    return decimal(_DIGITS[type_.kind], 0) if type_.is_integral else type_


_D = exp.DType
_PLAIN = {
    **dict.fromkeys((_D.TEXT, _D.VARCHAR, _D.CHAR), STRING),
    **dict.fromkeys((_D.BINARY, _D.VARBINARY, _D.BLOB), BINARY),
    **dict.fromkeys((_D.TIMESTAMPTZ, _D.TIMESTAMPLTZ), TIMESTAMP),
    **dict.fromkeys((_D.JSON, _D.VARIANT), VARIANT),
    _D.NULL: VOID,
    _D.BOOLEAN: BOOLEAN,
    _D.TINYINT: TINYINT,
    _D.SMALLINT: SMALLINT,
    _D.INT: INT,
    _D.BIGINT: BIGINT,
    _D.FLOAT: FLOAT,
    _D.DOUBLE: DOUBLE,
    _D.DATE: DATE,
    _D.TIMESTAMPNTZ: TIMESTAMP_NTZ,
    _D.INTERVAL: interval("second"),
    # DuckDB's own, as Delta would store them.
    **dict.fromkeys((_D.TIMESTAMP, _D.TIMESTAMP_S, _D.TIMESTAMP_MS, _D.TIMESTAMP_NS), TIMESTAMP_NTZ),
    **dict.fromkeys((_D.UUID, _D.ENUM), STRING),
    **dict.fromkeys((_D.UINT, _D.INT128), BIGINT),
    _D.UTINYINT: SMALLINT,
    _D.USMALLINT: INT,
    _D.UBIGINT: decimal(20, 0),
}


_WITH_TIMES_OF_DAY = {**_PLAIN, _D.TIME: Type("time"), _D.TIMETZ: Type("timetz")}
"""No query is translated with these, but an engine's own result may have them."""
_INTERVAL_UNITS_IN_DDL = re.compile(r"(?<=INTERVAL)( [A-Z]+)+(?=$|[,>])")


def from_tree(tree: exp.Expr, plain: Mapping[exp.DType, Type] = _PLAIN) -> Type:
    if tree.this == _D.DECIMAL:
        precision, scale, *_ = [*(int(size.name) for size in tree.expressions or [exp.Literal.number(10)]), 0]
        if not 0 <= scale <= precision <= MOST_DIGITS:
            raise Invalid(f"DECIMAL({precision},{scale}) is no type. Write at most {MOST_DIGITS} digits.")
        return decimal(precision, scale)
    if tree.this == _D.STRUCT and all(isinstance(field, exp.ColumnDef) for field in tree.expressions):
        return struct((field.name, from_tree(field.args["kind"], plain)) for field in tree.expressions)
    if (tree.this, len(tree.expressions)) in ((_D.ARRAY, 1), (_D.MAP, 2)):
        return Type(tree.this.name.lower(), parts=tuple(from_tree(it, plain) for it in tree.expressions))
    if isinstance(tree.this, _D) and tree.this in plain:
        return plain[tree.this]
    raise Unchecked(f"the type {tree.sql()}")


@cache
def from_duckdb(text: str) -> Type:
    if text == '"NULL"':
        return VOID
    try:
        return from_tree(parse_type(re.sub(r'"NULL"(?=[\[,)])', "NULL", text), "duckdb"))
    except (Invalid, Unchecked):
        return Type(text)


@cache
def from_ddl(text: str) -> Type:
    """From ``ARRAY<INT>``, or from a list of fields such as ``id BIGINT, name STRING``."""
    for written in (f"STRUCT<{text}>", text):
        try:
            return from_tree(parse_sql(written, "databricks", into=exp.DataType))
        except (InvalidValue, Invalid, Unchecked):
            continue
    raise Invalid(f"'{text}' is no type or schema. Write one such as 'ARRAY<INT>' or 'id BIGINT, name STRING'.")


@cache
def of_result(text: str, dialect: str) -> Type:
    """Return the type of a column that DuckDB or Spark has computed, which may hold intervals and times of day."""
    try:
        tree = parse_sql(_INTERVAL_UNITS_IN_DDL.sub("", text), dialect, into=exp.DataType)
        return from_tree(tree, _WITH_TIMES_OF_DAY)
    except (InvalidValue, Invalid, Unchecked):
        return from_duckdb(text) if dialect == "duckdb" else from_ddl(text)


def type_in(dialect: str, type_: str, written_in: str) -> str:
    """One of DuckDB's types as Spark's, or the other way."""
    if dialect == written_in:
        return type_
    return from_duckdb(type_).ddl if written_in == "duckdb" else of_result(type_, "databricks").sql


def declared_in(schema: str | None) -> dict[tuple[str, ...], Type]:
    """By path, the types in ``id BIGINT, user.age INT``."""
    if not schema:
        return {}
    # A path goes through the parser as one quoted name, with a mark in place of each dot.
    marked = re.sub(r"(?:^|(?<=,))\s*(\w+(?:\.\w+)+)", lambda it: f"`{it[1].replace('.', _DOT)}`", schema)
    return {tuple(name.split(_DOT)): type_ for name, type_ in from_ddl(f"STRUCT<{marked}>").fields}


PARTLY_PADDED = Type("character(*)")
"""What a set operation makes of a CHAR(n) and other text. Its values are plain text, each with its own blanks."""


def common_type(types: Iterable[Type]) -> Type:
    return reduce(_wider, types, VOID)


def _wider(one: Type, other: Type) -> Type:
    if one == other or other == VOID:
        return one
    if one == VOID:
        return other
    if one.is_padded or other.is_padded:
        return _wider(*(STRING if it.is_padded else it for it in (one, other)))
    if one.is_number and other.is_number:
        return _wider_number(one, other)
    if one.is_time and other.is_time:
        return max(one, other, key=lambda type_: _TIMES.index(type_.kind))
    if STRING in (one, other):
        rest = other if one == STRING else one
        if rest.is_number:
            return BIGINT if rest.is_integral else DOUBLE
        if rest.is_time or rest in (BOOLEAN, BINARY):
            return rest
        if rest.is_foreign:
            return STRING
    if one.kind == other.kind == "interval" and one.counts_months == other.counts_months:
        return interval(max(one.unit, other.unit, key=INTERVAL_UNITS.index))
    if one.is_nested and (one.kind, *map(str.lower, one.names)) == (other.kind, *map(str.lower, other.names)):
        return Type(one.kind, parts=tuple(map(_wider, one.parts, other.parts)), names=one.names)
    raise Invalid(f"The query mixes {one} and {other}, which have no type in common. Cast one of them.")


def _wider_number(one: Type, other: Type) -> Type:
    if one.is_floating or other.is_floating:
        return DOUBLE
    if one.is_integral and other.is_integral:
        return max(one, other, key=lambda type_: BITS[type_.kind])
    one, other = as_decimal(one), as_decimal(other)
    whole = max(one.precision - one.scale, other.precision - other.scale)
    scale = min(max(one.scale, other.scale), MOST_DIGITS - whole)
    return decimal(whole + scale, scale)
