"""Deleting rows from a Delta target by writing only their files again. No reader needs deletion vectors for that."""

from __future__ import annotations

import time
from typing import Any, NamedTuple
from urllib.parse import unquote

import pyarrow as pa
from deltalake.transaction import RemoveAction

from airflow_refresh_provider.engines.lakehouse import patching
from airflow_refresh_provider.engines.lakehouse.duck import Duck, name
from airflow_refresh_provider.engines.lakehouse.snapshot import Snapshot, rows_elsewhere

NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"


class Rewrite(NamedTuple):
    removed: list[RemoveAction]
    kept: str
    """A query for the other rows of those files."""


def files_without(duck: Duck, snapshot: Snapshot, unwanted: str) -> Rewrite:
    files = {snapshot.fetched(duck, it["path"]): it for it in _may_hold(duck, snapshot, unwanted)}

    def rows(paths: list[str]) -> str:
        return snapshot.rows_in(duck, {path: files[path].get("partition", {}) for path in paths}, with_places=True)

    size, now = sum(file["size_bytes"] for file in files.values()), int(time.time() * 1000)
    places, paths = patching.locate(duck, f"({rows(list(files))})", unwanted, size)
    removed = [
        RemoveAction(unquote(files[path]["path"]), True, now, files[path]["size_bytes"], _partition_values(files[path]))
        for path in paths
    ]
    return Rewrite(removed, rows_elsewhere(f"({rows(paths)})", places))


def _partition_values(file: dict[str, Any]) -> dict[str, str | None]:
    """As its folders spell them."""
    pairs = (unquote(folder).partition("=") for folder in unquote(file["path"]).split("/")[:-1])
    return {column: None if value == NULL_PARTITION else value for column, _, value in pairs}


def _may_hold(duck: Duck, snapshot: Snapshot, unwanted: str) -> list[dict[str, Any]]:
    """The files that the log doesn't rule out, by the bounds of whole numbers, which are exact."""
    logged = snapshot.files
    wanted = {"path", "size_bytes", "partition", "min", "max"}.intersection(logged.column_names)
    files: list[dict[str, Any]] = logged.select(sorted(wanted)).to_pylist()
    columns = [field.name for field in snapshot.schema if pa.types.is_integer(field.type)]
    if not columns or len(files) == 1:
        return files
    bounds = (f"CASE WHEN count({it}) = count(*) THEN [min({it}), max({it})] END" for it in map(name, columns))
    [found] = duck.fetch(f"SELECT {', '.join(bounds)} FROM ({unwanted})")

    def misses(file: dict[str, Any], column: str, low: int, high: int) -> bool:
        least, most = ((file.get(bound) or {}).get(column) for bound in ("min", "max"))
        return least is not None and most is not None and (most < low or high < least)

    ranges = [(column, *bound) for column, bound in zip(columns, found, strict=True) if bound]
    return [file for file in files if not any(misses(file, *it) for it in ranges)]
