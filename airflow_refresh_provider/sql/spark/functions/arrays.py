"""Functions of arrays."""

from __future__ import annotations

from functools import partial
from typing import Any

from airflow_refresh_provider.sql.spark import types
from airflow_refresh_provider.sql.spark.casts import cast, join_texts
from airflow_refresh_provider.sql.spark.functions import maps
from airflow_refresh_provider.sql.spark.functions.registry import call, function, python, sql
from airflow_refresh_provider.sql.spark.scopes import field_of
from airflow_refresh_provider.sql.spark.types import BIGINT, DATE, INT, STRING, VOID, Invalid, Unchecked
from airflow_refresh_provider.sql.spark.values import SqlValue, each, failure, fill, joined, shared, sort_key

_HAS_NULL = "list_position({0}, NULL) IS NOT NULL"


def distinct(items: str) -> str:
    """A template for the first of each value, NULL too, in their order."""
    return f"list_filter({items}, lambda _x, _i: list_position({items}, _x) = _i)"


sql("size cardinality array_size", "array -> int", "len($0)")
sql("array_distinct", "array -> same", distinct("$0"))
sql("array_compact", "array -> same", "list_filter($0, lambda _x: _x IS NOT NULL)")
sql("reverse", "array -> same", "list_reverse($0)")
sql("array_append", "array<T>, T -> same", "CASE WHEN $0 IS NOT NULL THEN flatten([$0, [$1]]) END")
sql("array_prepend", "array<T>, T -> same", "CASE WHEN $0 IS NOT NULL THEN flatten([[$1], $0]) END")
sql(
    "array_remove",
    "array<T>, T -> same",
    "CASE WHEN $1 IS NOT NULL THEN list_filter($0, lambda _x: _x IS DISTINCT FROM $1) END",
)
sql(
    "array_position",
    "array<T>, T -> bigint",
    "CASE WHEN $0 IS NOT NULL AND $1 IS NOT NULL THEN coalesce(list_position($0, $1), 0) END",
)
sql(
    "array_contains",
    "array<T>, T -> boolean",
    f"list_contains($0, $1) OR CASE WHEN {_HAS_NULL.format('$0')} THEN NULL ELSE FALSE END",
)
sql(
    "arrays_overlap",
    "array<T>, array<T> -> boolean",
    f"""list_has_any($0, $1) OR CASE
        WHEN len($0) > 0 AND len($1) > 0 AND ({_HAS_NULL.format("$0")} OR {_HAS_NULL.format("$1")}) THEN NULL ELSE FALSE END""",
)
for _name, _test in {"array_intersect": "IS NOT NULL", "array_except": "IS NULL"}.items():
    _kept = f"list_filter($0, lambda _x, _i: list_position($0, _x) = _i AND list_position($1, _x) {_test})"
    sql(_name, "array<T>, array<T> -> same", f"CASE WHEN $1 IS NOT NULL THEN {_kept} END")
sql("get", "array, int -> T", "CASE WHEN $1 >= 0 THEN list_extract($0, CAST($1 AS BIGINT) + 1) END")
function("array_union", "array<T>, array<T>")(lambda *arrays: call("array_distinct", [call("concat", arrays)]))
function("array_join", "array<string>, string")(join_texts)


@function("array", "T...")
def array_of(*items: SqlValue) -> SqlValue:
    known = [item.known for item in items]
    return SqlValue(
        f"[{joined(items)}]", types.array(items[0].type if items else VOID), None if None in known else known
    )


@function("array_join", "array<string>, string, string")
def _array_join(items: SqlValue, separator: SqlValue, for_null: SqlValue) -> SqlValue:
    template = "CASE WHEN $1 IS NOT NULL THEN list_transform($0, lambda _x: coalesce(_x, $1)) END"
    return join_texts(fill(template, items.type, items, for_null), separator)


@function("array_repeat", "any, int")
def _array_repeat(item: SqlValue, count: SqlValue) -> SqlValue:
    return shared(partial(fill, "list_transform(range($1), lambda _x: $0)", types.array(item.type)), item, count)


@function("flatten", "array")
def _flatten(arrays: SqlValue) -> SqlValue:
    if arrays.type.element.kind != "array":
        raise Invalid(f"flatten takes an array of arrays, not {arrays.type}.")
    return fill(f"CASE WHEN NOT {_HAS_NULL.format('$0')} THEN flatten($0) END", arrays.type.element, arrays)


def _sorted(items: SqlValue, nulls: str) -> SqlValue:
    def by_keys(items: SqlValue) -> SqlValue:
        return fill(
            f"list_select($0, list_grade_up($1, 'ASC', 'NULLS {nulls}'))", items.type, items, each(items, sort_key)
        )

    if items.type.element.is_nested:
        return shared(by_keys, items)
    return fill(f"list_sort($0, 'ASC', 'NULLS {nulls}')", items.type, items)


function("array_sort", "array")(lambda items: _sorted(items, "LAST"))
function("array_min", "array")(lambda it: fill("list_extract($0, 1)", it.type.element, _sorted(it, "LAST")))
function("array_max", "array")(lambda it: fill("list_extract($0, -1)", it.type.element, _sorted(it, "FIRST")))


@function("sort_array", "array, boolean=True")
def _sort_array(items: SqlValue, ascending: SqlValue) -> SqlValue:
    ordered = _sorted(items, "FIRST")
    return ordered if ascending.constant else fill("list_reverse($0)", items.type, ordered)


def subscript(container: SqlValue, key: SqlValue) -> SqlValue:
    """``container[key]``"""
    if container.type.kind == "map":
        return maps.lookup(container, key)
    if (
        key.type == STRING
        and key.known is not None
        and (container.type.kind == "struct" or (container.type.parts[:1] and container.type.element.names))
    ):
        return field_of(container, key.known)
    if container.type.kind != "array" or not (key.type.is_integral or key.type == VOID):
        raise Invalid(f"A value of the type {container.type} takes no index of the type {key.type}.")
    template = (
        "CASE WHEN $1 < 0 OR $1 >= len($0) THEN CASE WHEN $0 IS NOT NULL THEN $2 END ELSE list_extract($0, $1 + 1) END"
    )
    return shared(
        lambda items, index: fill(template, items.type.element, items, index, _beyond(index, "get")),
        container,
        cast(key, BIGINT),
    )


def _beyond(index: SqlValue, remedy: str) -> str:
    return failure("The index ", index, f" is outside its array. Use {remedy} to get NULL.").sql


def _element_at(safe: bool, items: SqlValue, index: SqlValue) -> SqlValue:
    def build(items: SqlValue, index: SqlValue) -> SqlValue:
        outside = "$1 = 0 AND $0 IS NOT NULL" + " OR abs($1) > len($0)" * (not safe)
        error = failure("try_element_at counts from 1, not 0.").sql if safe else _beyond(index, "try_element_at")
        return fill(
            f"CASE WHEN {outside} THEN $2 ELSE list_extract($0, $1) END", items.type.element, items, index, error
        )

    return shared(build, items, index)


function("element_at", "array, int")(partial(_element_at, False))
function("try_element_at", "array, int")(partial(_element_at, True))


@function("slice", "array, int, int")
def _slice(items: SqlValue, start: SqlValue, length: SqlValue) -> SqlValue:
    template = """CASE WHEN $0 IS NULL OR $1 + $2 IS NULL THEN NULL WHEN $1 = 0 OR $2 < 0 THEN $3
        WHEN -$1 > len($0) THEN list_slice($0, 1, 0)
        ELSE list_slice(list_slice($0, $1, len($0)), 1, $2) END"""
    error = failure("slice needs a start other than 0, and a length that isn't negative.")
    return fill(template, items.type, items, cast(start, BIGINT), length, error.sql)


def _inserted(items: list[Any] | None, place: int | None, item: Any) -> list[Any] | None:
    if items is None or place is None:
        return None
    if place == 0:
        raise ValueError("array_insert counts from 1, not 0.")
    if place < 0:
        return (_inserted(items[::-1], -place, item) or [])[::-1]
    return [*items[: place - 1], *[None] * (place - 1 - len(items)), item, *items[place - 1 :]]


python("array_insert", "array<T>, int, T -> same", takes_null=True)(_inserted)


@function("sequence", "T, T")
@function("sequence", "T, T, any")
def _sequence(start: SqlValue, stop: SqlValue, step: SqlValue | None = None) -> SqlValue:
    type_ = start.type
    if step is None:
        one = "1" if type_.is_integral else "to_days(1)"
        step = fill(
            f"CASE WHEN $0 <= $1 THEN {one} ELSE -{one} END",
            INT if type_.is_integral else types.interval("day"),
            start,
            stop,
        )
    if type_.is_integral and step.type.is_integral:
        type_ = types.common_type([type_, step.type]) if step.known is not None else type_
        listed = """CASE WHEN $0 = $1 AND $2 IS NOT NULL THEN [$0] WHEN sign($1 - $0) <> sign($2) THEN $3
            ELSE generate_series($0, $1, $2) END"""
    elif (
        type_.is_time and step.type.kind == "interval" and (type_ != DATE or step.type.unit in ("year", "month", "day"))
    ):
        # Each is counted from the start, or the 31st would become the 28th for good.
        first, last = "CAST($0 AS TIMESTAMP)", "CAST($1 AS TIMESTAMP)"
        steps = f"list_transform(range(len(generate_series({first}, {last}, $2)) + 1), lambda _i: {first} + $2 * _i)"
        within = f"list_filter({steps}, lambda _x: _x BETWEEN least({first}, {last}) AND greatest({first}, {last}))"
        listed = f"CASE WHEN $0 <> $1 AND ($0 < $1) <> ($2 > to_days(0)) THEN $3 ELSE {within} END"
    else:
        raise Unchecked(f"of {type_} in steps of {step.type}")
    error = failure("The step of this sequence leads away from its end.")
    return fill(f"CAST({listed} AS {type_.sql}[])", types.array(type_), start, stop, step, error.sql)


def zipped(names: list[str], *arrays: SqlValue) -> SqlValue:
    """An array of structs, as long as the longest of the arrays."""
    if not arrays or any(it.type.kind != "array" for it in arrays):
        raise Invalid("Only arrays can be zipped.")
    row = types.struct(zip(names, (it.type.element for it in arrays), strict=True))
    places = [f"${n}" for n in range(len(arrays))]
    longest = f"greatest({', '.join(f'len({it})' for it in places)})"
    item = f"CAST(row({', '.join(f'list_extract({it}, _i)' for it in places)}) AS ${len(arrays)})"
    items = f"list_transform(generate_series(1, {longest}), lambda _i: {item})"
    template = f"CASE WHEN {' IS NOT NULL AND '.join(places)} IS NOT NULL THEN {items} END"
    return fill(template, types.array(row), *arrays, row.sql)
