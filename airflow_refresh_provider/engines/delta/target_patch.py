"""Deleting rows from a Delta target by writing only their files again. No reader needs deletion vectors for that."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any, NamedTuple
from urllib.parse import unquote

import pyarrow as pa
from deltalake.transaction import RemoveAction

from airflow_refresh_provider.engines.delta.own_commits import partition_values
from airflow_refresh_provider.engines.delta.snapshot import Snapshot, rows_elsewhere
from airflow_refresh_provider.engines.duckdb import patching
from airflow_refresh_provider.engines.duckdb.duck import Duck, name

NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"


class Rewrite(NamedTuple):
    removed: list[RemoveAction]
    kept: str
    """A query for the other rows of those files."""


def files_without(duck: Duck, snapshot: Snapshot, unwanted: str) -> Rewrite:
    files = {snapshot.fetched(duck, it["path"]): it for it in may_hold(snapshot, unwanted, duck.fetch, name)}

    def rows(paths: list[str]) -> str:
        return snapshot.rows_in(duck, {path: files[path].get("partition", {}) for path in paths}, with_places=True)

    size = sum(file["size_bytes"] for file in files.values())
    places, paths = patching.locate(duck, f"({rows(list(files))})", unwanted, size)
    return Rewrite([removal(files[path]) for path in paths], rows_elsewhere(f"({rows(paths)})", places))


def removal(file: dict[str, Any], *, changes_data: bool = True) -> RemoveAction:
    return RemoveAction(
        unquote(file["path"]), changes_data, int(time.time() * 1000), file["size_bytes"], partition_values(file)
    )


def may_hold(
    snapshot: Snapshot, unwanted: str, fetch: Callable[[str], list[tuple[Any, ...]]], quoted: Callable[[str], str]
) -> list[dict[str, Any]]:
    """The files that the log doesn't rule out, by the bounds of whole numbers, which are exact."""
    logged = snapshot.files
    wanted = {"path", "size_bytes", "num_records", "partition", "min", "max"}.intersection(logged.column_names)
    files: list[dict[str, Any]] = logged.select(sorted(wanted)).to_pylist()
    columns = [field.name for field in snapshot.schema if pa.types.is_integer(field.type)]
    if not columns or len(files) == 1:
        return files
    bounds = (
        f"CASE WHEN count({it}) = count(*) THEN {bound}({it}) END AS _{bound}_{place}"
        for place, it in enumerate(map(quoted, columns))
        for bound in ("min", "max")
    )
    [found] = fetch(f"SELECT {', '.join(bounds)} FROM ({unwanted}) AS _unwanted")

    def misses(file: dict[str, Any], column: str, low: int, high: int) -> bool:
        least, most = ((file.get(bound) or {}).get(column) for bound in ("min", "max"))
        return least is not None and most is not None and (most < low or high < least)

    ranges = [it for it in zip(columns, found[::2], found[1::2], strict=True) if it[1] is not None]
    return [file for file in files if not any(misses(file, *it) for it in ranges)]
