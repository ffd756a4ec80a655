"""Casting a value that is stored already, with a struct's fields matched by name. Spark would match them by place."""

from __future__ import annotations

from airflow_refresh_provider.sql.lexicon import SPARK_DIALECTS
from airflow_refresh_provider.sql.quoting import quote_name, quote_string
from airflow_refresh_provider.sql.spark import types
from airflow_refresh_provider.sql.spark.types import BIGINT, STRING, VOID, Type

_DIALECT = "databricks"
# By default, times lose their microseconds and fields that are NULL are left out.
_WHOLE_JSON = """map('ignoreNullFields', 'false', 'timestampFormat', 'yyyy-MM-dd HH:mm:ss.SSSSSSXXX',
    'timestampNTZFormat', 'yyyy-MM-dd HH:mm:ss.SSSSSS')"""


def converted(value: str, given: str, wanted: str, dialect: str) -> str:
    """``given`` is the value's type. A field that it lacks becomes NULL."""
    if dialect in SPARK_DIALECTS:
        value = _rebuilt(value, _parsed(given), _parsed(wanted))
    return f"CAST({value} AS {wanted})"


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


def _rebuilt(value: str, given: Type, wanted: Type, depth: int = 0) -> str:
    if given == wanted:
        return value
    if given.kind == wanted.kind == "struct":
        own = {
            field.lower(): (f"{value}.{quote_name(field, dialect=_DIALECT)}", type_) for field, type_ in given.fields
        }
        fields = (
            f"{quote_string(field, _DIALECT)}, {_rebuilt(*own.get(field.lower(), ('NULL', VOID)), type_, depth)}"
            for field, type_ in wanted.fields
        )
        return f"CASE WHEN {value} IS NOT NULL THEN named_struct({', '.join(fields)}) END"
    if given.kind == wanted.kind and given.parts:
        item = _rebuilt(f"_item{depth}", given.parts[-1], wanted.parts[-1], depth + 1)
        if given.kind == "array":
            return f"transform({value}, _item{depth} -> {item})"
        return f"transform_values({value}, (_key{depth}, _item{depth}) -> {item})"
    if given.is_nested and wanted == STRING:
        return f"to_json({value}, {_WHOLE_JSON})"
    if given.is_floating and (wanted.kind == "decimal" or wanted == BIGINT):
        # 0.1 must not become 0.100000000000000006, nor 2^63 the largest BIGINT.
        value = f"CAST(CAST({value} AS STRING) AS DECIMAL(38, {wanted.scale}))"
    return f"CAST({value} AS {wanted.ddl})"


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
