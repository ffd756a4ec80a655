"""Casts with a struct's fields matched by name. Spark would match them by place."""

from __future__ import annotations

from collections.abc import Callable

from airflow_refresh_provider.sql.lexicon import SPARK_DIALECTS
from airflow_refresh_provider.sql.quoting import quote_name, quote_string
from airflow_refresh_provider.sql.spark import types
from airflow_refresh_provider.sql.spark.types import BIGINT, STRING, VOID, Invalid, Type

_Cast = Callable[[str, Type, Type], str]
_DIALECT = "databricks"
# By default, times lose their microseconds and fields that are NULL are left out.
_WHOLE_JSON = """map('ignoreNullFields', 'false', 'timestampFormat', 'yyyy-MM-dd HH:mm:ss.SSSSSSXXX',
    'timestampNTZFormat', 'yyyy-MM-dd HH:mm:ss.SSSSSS')"""


def converted(value: str, given: str, wanted: str, dialect: str) -> str:
    """Return SQL that casts a value of the type ``given`` for storing. A struct's field that it lacks becomes NULL."""
    if dialect in SPARK_DIALECTS:
        value = _rebuilt(value, _parsed(given), _parsed(wanted), _cast_stored)
    return f"CAST({value} AS {wanted})"


def arranged(value: str, given: str, declared: str, dialect: str) -> str:
    """Spark's SQL for a value that is ready to be cast. ``given`` is its type in ``dialect``, and ``declared`` is Spark's."""
    if not all("STRUCT" in it.upper() for it in (given, declared)):
        return value
    try:
        own, wanted = types.from_duckdb(given) if dialect == "duckdb" else _parsed(given), _parsed(declared)
    except Invalid:  # A type that only a warehouse has.
        return value
    return value if _names_in(own) == _names_in(wanted) else _rebuilt(value, own, wanted, _cast)


def is_changed_by(value: str, given: str, wanted: str, dialect: str) -> str:
    """A test for a value that doesn't come back the same from another type."""
    sides = converted(converted(value, given, wanted, dialect), wanted, given, dialect), value
    if dialect in SPARK_DIALECTS and "MAP<" in given:  # Spark compares no maps.
        sides = f"to_json({sides[0]}, {_WHOLE_JSON})", f"to_json({value}, {_WHOLE_JSON})"
    return " IS DISTINCT FROM ".join(sides)


def aligned(one: str, other: str, dialect: str) -> tuple[str, str]:
    """Two types as UNION ALL needs them, to find one that holds both."""
    if dialect not in SPARK_DIALECTS or not all("STRUCT<" in it for it in (one, other)):
        return one, other
    first, second = _aligned(_parsed(one), _parsed(other))
    return first.ddl, second.ddl


def _parsed(type_: str) -> Type:
    return types.from_ddl(f"value {type_}").element


def _rebuilt(value: str, given: Type, wanted: Type, cast: _Cast, depth: int = 0) -> str:
    if given == wanted:
        return value
    if {*map(str.lower, given.names)} & {*map(str.lower, wanted.names)}:
        own = {it.lower(): (f"{value}.{quote_name(it, dialect=_DIALECT)}", type_) for it, type_ in given.fields}
        fields = (
            f"{quote_string(field, _DIALECT)}, {_rebuilt(*own.get(field.lower(), ('NULL', VOID)), type_, cast, depth)}"
            for field, type_ in wanted.fields
        )
        return f"CASE WHEN {value} IS NOT NULL THEN named_struct({', '.join(fields)}) END"
    if given.kind == wanted.kind and given.kind in ("array", "map"):
        item = _rebuilt(f"_item{depth}", given.parts[-1], wanted.parts[-1], cast, depth + 1)
        if given.kind == "array":
            return f"transform({value}, _item{depth} -> {item})"
        return f"transform_values({value}, (_key{depth}, _item{depth}) -> {item})"
    return cast(value, given, wanted)


def _cast(value: str, given: Type, wanted: Type) -> str:
    return f"CAST({value} AS {wanted.ddl})"


def _cast_stored(value: str, given: Type, wanted: Type) -> str:
    if given.is_nested and wanted == STRING:
        return f"to_json({value}, {_WHOLE_JSON})"
    if wanted.is_nested:  # From a column that has had no value yet. ``is_changed_by`` finds any other.
        value = "NULL"
    elif given.is_floating and (wanted.kind == "decimal" or wanted == BIGINT):
        # 0.1 must not become 0.100000000000000006, nor 2^63 the largest BIGINT.
        value = f"CAST(CAST({value} AS STRING) AS DECIMAL(38, {wanted.scale}))"
    return _cast(value, given, wanted)


def _names_in(type_: Type) -> list[str]:
    return [*map(str.lower, type_.names), *(name for part in type_.parts for name in _names_in(part))]


def _aligned(one: Type, other: Type) -> tuple[Type, Type]:
    if one.kind != other.kind or not one.parts:
        return one, other
    if one.kind == "struct":
        first, second = ({field.lower(): (field, type_) for field, type_ in it.fields} for it in (one, other))
        fields = [(first.get(key) or second[key], second.get(key) or first[key]) for key in first | second]
        one = types.struct(own for own, _ in fields)
        other = types.struct((name, type_) for (name, _), (_, type_) in fields)
    parts, other_parts = zip(*map(_aligned, one.parts, other.parts), strict=True)
    return one._replace(parts=parts), other._replace(parts=other_parts)
