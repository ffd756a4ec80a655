"""Functions of maps."""

from __future__ import annotations

from airflow_refresh_provider.sql.spark import types
from airflow_refresh_provider.sql.spark.casts import cast, entries_of, unified
from airflow_refresh_provider.sql.spark.functions.registry import call, function, sql
from airflow_refresh_provider.sql.spark.types import BOOLEAN, Invalid
from airflow_refresh_provider.sql.spark.values import SqlValue, fill

sql("size cardinality", "map -> int", "cardinality($0)")
function("map_entries", "map")(entries_of)
function("map_keys", "map")(lambda it: fill("map_keys($0)", types.array(it.type.parts[0]), it))
function("map_values", "map")(lambda it: fill("map_values($0)", types.array(it.type.parts[1]), it))


@function("map_from_arrays", "array, array")
def _map_from_arrays(keys: SqlValue, values: SqlValue) -> SqlValue:
    return fill("map($0, $1)", types.map_of(keys.type.element, values.type.element), keys, values)


@function("map", "any...")
def _map(*arguments: SqlValue) -> SqlValue:
    if len(arguments) % 2:
        raise Invalid("map takes a key and a value for each entry, and one is missing.")
    keys, values = call("array", arguments[::2]), call("array", arguments[1::2])
    result = _map_from_arrays(keys, values)
    is_known = keys.known is not None and values.known is not None and not keys.type.element.is_nested
    return SqlValue(result.sql, result.type, dict(zip(keys.known, values.known, strict=True)) if is_known else None)


@function("map_from_entries", "array")
def from_entries(entries: SqlValue) -> SqlValue:
    if len(entries.type.element.names) != 2:
        raise Invalid(f"map_from_entries takes an array of structs with two fields, not {entries.type}.")
    template = "CASE WHEN list_position($0, NULL) IS NULL THEN map_from_entries($0) END"
    return fill(template, types.map_of(*entries.type.element.parts), entries)


@function("map_concat", "map, map...")
def _map_concat(*maps: SqlValue) -> SqlValue:
    return from_entries(call("concat", [entries_of(it) for it in unified(maps)]))


def _with_one_key_type(entries: SqlValue, key: SqlValue) -> tuple[SqlValue, SqlValue]:
    wanted = types.common_type([entries.type.parts[0], key.type])
    return cast(entries, types.map_of(wanted, entries.type.parts[1])), cast(key, wanted)


@function("element_at try_element_at", "map, any")
def lookup(entries: SqlValue, key: SqlValue) -> SqlValue:
    if entries.type.parts[0] == types.STRING:
        key = cast(key, types.STRING)
    return fill("map_extract_value($0, $1)", entries.type.parts[1], *_with_one_key_type(entries, key))


@function("map_contains_key", "map, any")
def _map_contains_key(entries: SqlValue, key: SqlValue) -> SqlValue:
    return fill("map_contains($0, $1)", BOOLEAN, *_with_one_key_type(entries, key))
