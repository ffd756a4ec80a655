"""Functions that give rows. Each becomes an array of structs, with a field for each column."""

from __future__ import annotations

from airflow_refresh_provider.sql.spark import literals, types
from airflow_refresh_provider.sql.spark.casts import cast, entries_of, unified
from airflow_refresh_provider.sql.spark.functions.arrays import array_of
from airflow_refresh_provider.sql.spark.functions.json_paths import member
from airflow_refresh_provider.sql.spark.functions.registry import GENERATORS, function
from airflow_refresh_provider.sql.spark.types import INT, TIMESTAMP, TIMESTAMP_NTZ, Invalid
from airflow_refresh_provider.sql.spark.values import NULL, SqlValue, each, fields_of, fill, shared, struct_of

function("explode", "map", GENERATORS)(entries_of)


@function("explode", "array", GENERATORS)
def _explode(items: SqlValue) -> SqlValue:
    return each(items, lambda item: struct_of([("col", item)]))


@function("posexplode", "array", GENERATORS)
@function("posexplode", "map", GENERATORS)
def _posexplode(items: SqlValue) -> SqlValue:
    rows = entries_of(items) if items.type.kind == "map" else _explode(items)
    row = struct_of([("pos", SqlValue("CAST(_i - 1 AS INT)", INT)), *fields_of(SqlValue("_x", rows.type.element))])
    return SqlValue(f"list_transform({rows.sql}, lambda _x, _i: {row.sql})", types.array(row.type))


@function("inline", "array", GENERATORS)
def _inline(items: SqlValue) -> SqlValue:
    if items.type.element.kind != "struct":
        raise Invalid(f"inline takes an array of structs, not {items.type}. Use explode.")
    return items


@function("stack", "int, any, any...", GENERATORS)
def _stack(count: SqlValue, *values: SqlValue) -> SqlValue:
    if count.constant < 1:
        raise Invalid("stack needs one or more rows.")
    width = -(-len(values) // count.known)
    padded = [*values, *[NULL] * (width * count.known - len(values))]
    rows = zip(*(unified(padded[column::width]) for column in range(width)), strict=True)
    return array_of(*(struct_of([(f"col{n}", value) for n, value in enumerate(row)]) for row in rows))


@function("json_tuple", "string, string, string...", GENERATORS)
def _json_tuple(document: SqlValue, *keys: SqlValue) -> SqlValue:
    return shared(
        lambda it, *names: array_of(struct_of([(f"c{n}", member(it, key)) for n, key in enumerate(names)])),
        document,
        *keys,
    )


@function("window", "any, string, string=None, string='0 seconds'", GENERATORS)
def _window(moment: SqlValue, *spans: SqlValue) -> SqlValue:
    """The windows that a time falls in."""
    type_ = TIMESTAMP_NTZ if moment.type == TIMESTAMP_NTZ else TIMESTAMP
    lengths = [
        literals.interval_of((spans[0] if it.known is None and it.sql.startswith("CAST(NULL") else it).constant)
        for it in spans
    ]
    length, slide, offset = (it.known for it in lengths)
    if any(it.type.counts_months for it in lengths) or not abs(offset) < slide <= length:
        raise Invalid("A window is at least as long as its slide, which is longer than its start, and has no months.")
    latest = f"$0 - (($0 - {offset}) % {slide} + {slide}) % {slide}".replace("- -", "+ ")
    bounds = {"start": "_x", "end": f"_x + {length}"}
    window = struct_of(
        [(name, SqlValue(f"CAST(make_timestamp({it}) AS {type_.sql})", type_)) for name, it in bounds.items()]
    )
    row = struct_of([("window", window)])
    micros = fill("epoch_us($0)", types.BIGINT, cast(moment, type_))
    return fill(
        f"list_transform(range({latest}, $0 - {length}, -{slide}), lambda _x: $1)",
        types.array(row.type),
        micros,
        row.sql,
    )
