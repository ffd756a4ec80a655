"""Higher-order functions."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from airflow_refresh_provider.sql.spark import types
from airflow_refresh_provider.sql.spark.casts import cast, entries_of
from airflow_refresh_provider.sql.spark.functions.arrays import zipped
from airflow_refresh_provider.sql.spark.functions.maps import from_entries
from airflow_refresh_provider.sql.spark.functions.registry import Lambda, call, function
from airflow_refresh_provider.sql.spark.types import BOOLEAN, INT, Invalid
from airflow_refresh_provider.sql.spark.values import SqlValue, fields_of, fill, struct_of


def _apply(name: str, items: SqlValue, given: Lambda, body: Callable[[SqlValue, SqlValue], SqlValue]) -> SqlValue:
    """``body`` gets an element, and its index from 0."""
    item, place = given.variable(0, items.type.element), given.variable(1, INT)
    result = body(item, fill("CAST($0 - 1 AS INT)", INT, place))
    type_ = items.type if name == "list_filter" else types.array(result.type)
    return SqlValue(f"{name}({items.sql}, lambda {item.sql}, {place.sql}: {result.sql})", type_)


def _parts(pair: SqlValue) -> list[SqlValue]:
    return [value for _, value in fields_of(pair)]


@function("transform", "array, lambda")
def _transform(items: SqlValue, change: Lambda) -> SqlValue:
    return _apply("list_transform", items, change, change.body)


@function("filter", "array, lambda")
def _filter(items: SqlValue, test: Lambda) -> SqlValue:
    return _apply("list_filter", items, test, lambda *given: cast(test.body(*given), BOOLEAN))


def _quantified(decisive: str, items: SqlValue, test: Lambda) -> SqlValue:
    template = f"""CASE WHEN list_contains($0, {decisive}) THEN {decisive}
        WHEN $0 IS NOT NULL AND list_position($0, NULL) IS NULL THEN NOT {decisive} END"""
    return fill(template, BOOLEAN, cast(_transform(items, test), types.array(BOOLEAN)))


function("exists", "array, lambda")(partial(_quantified, "TRUE"))
function("forall", "array, lambda")(partial(_quantified, "FALSE"))


@function("aggregate reduce", "array, any, lambda")
@function("aggregate reduce", "array, any, lambda, lambda")
def _aggregate(items: SqlValue, start: SqlValue, merge: Lambda, finish: Lambda | None = None) -> SqlValue:
    """The total travels in a struct beside each element, since DuckDB wants one type for both and stops at NULL."""
    nothing = cast(SqlValue("NULL", types.VOID), items.type.element)
    first = struct_of([("total", start), ("item", nothing)])
    before, item = merge.variable(0, first.type), merge.variable(1, first.type)
    total = merge.body(_parts(before)[0], _parts(item)[1])
    if types.common_type([total.type, start.type]) != start.type:
        raise Invalid(f"This aggregate starts with {start.type} and goes on with {total.type}. Cast its start.")
    step = struct_of([("total", cast(total, start.type)), ("item", nothing)])
    boxed = "list_transform($0, lambda _x: {'total': CAST(NULL AS $4), 'item': _x})"
    template = f"list_transform([struct_extract(list_reduce(flatten([[$1], {boxed}]), $2), 'total')], $3)"
    last = merge.variable(0, start.type)
    result = finish.body(last) if finish else last
    functions = f"lambda {before.sql}, {item.sql}: {step.sql}", f"lambda {last.sql}: {result.sql}"
    template = f"CASE WHEN $0 IS NOT NULL THEN list_extract({template}, 1) END"
    return fill(template, result.type, items, first, *functions, start.type.sql)


@function("zip_with", "array, array, lambda")
def _zip_with(left: SqlValue, right: SqlValue, merge: Lambda) -> SqlValue:
    return _apply("list_transform", zipped(["l", "r"], left, right), merge, lambda pair, _: merge.body(*_parts(pair)))


@function("map_filter", "map, lambda")
def _map_filter(entries: SqlValue, test: Lambda) -> SqlValue:
    return from_entries(_apply("list_filter", entries_of(entries), test, lambda pair, _: test.body(*_parts(pair))))


def _transform_part(name: str, entries: SqlValue, change: Lambda) -> SqlValue:
    def changed(pair: SqlValue, _: SqlValue) -> SqlValue:
        return struct_of(list((dict(fields_of(pair)) | {name: change.body(*_parts(pair))}).items()))

    return from_entries(_apply("list_transform", entries_of(entries), change, changed))


function("transform_keys", "map, lambda")(partial(_transform_part, "key"))
function("transform_values", "map, lambda")(partial(_transform_part, "value"))


@function("map_zip_with", "map, map, lambda")
def _map_zip_with(left: SqlValue, right: SqlValue, merge: Lambda) -> SqlValue:
    def entry(key: SqlValue, _: SqlValue) -> SqlValue:
        values = (call("element_at", [entries, key]) for entries in (left, right))
        return struct_of([("key", key), ("value", merge.body(key, *values))])

    keys = call("array_union", [call("map_keys", [entries]) for entries in (left, right)])
    return from_entries(_apply("list_transform", keys, merge, entry))


@function("array_sort", "array, lambda")
def _array_sort(items: SqlValue, order: Lambda) -> SqlValue:
    """An element's place is the number of those that go before it, which keeps the order of equal ones."""
    numbered = fill("list_transform($0, lambda _x, _i: {'item': _x, 'place': _i})", items.type, items)
    one, other = order.variable(0, items.type.element), order.variable(1, items.type.element)
    verdict = order.body(*(SqlValue(f"struct_extract({it.sql}, 'item')", it.type) for it in (other, one)))
    is_before = f"({verdict.sql}, struct_extract({other.sql}, 'place')) < (0, struct_extract({one.sql}, 'place'))"
    places = f"list_transform($0, lambda {one.sql}: len(list_filter($0, lambda {other.sql}: $1)))"
    template = f"list_transform(list_select($0, list_grade_up({places})), lambda _x: struct_extract(_x, 'item'))"
    return fill(template, items.type, numbered, is_before)
