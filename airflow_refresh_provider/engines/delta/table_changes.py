"""The rows that some commits inserted into a Delta table and deleted from it.

Each commit is read in the cheapest way that it allows: from the file of changes that a target of ours has, from its
change feed, or else as the difference of the files that it added and removed, less their deletion vectors.
"""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple
from urllib.parse import unquote

import pyarrow as pa
from deltalake.exceptions import DeltaError

from airflow_refresh_provider.engines.delta.log import CHANGES, Commit
from airflow_refresh_provider.engines.delta.snapshot import FILE, ROW, Files, Snapshot, places
from airflow_refresh_provider.engines.duckdb.duck import Duck, name, parquet_scan
from airflow_refresh_provider.engines.protocols import Name
from airflow_refresh_provider.errors import HistoryLost

SIGN = "_refresh_sign"
FEED_SIGN = "CASE WHEN _change_type IN ('insert', 'update_postimage') THEN 1 ELSE -1 END"


class _File(NamedTuple):
    action: dict[str, Any]
    version: int
    """One in which the table has it, with this deletion vector."""
    sign: int


class TableChanges:
    def __init__(self, duck: Duck, snapshot: Snapshot, commits: list[Commit]) -> None:
        self._duck, self._snapshot = duck, snapshot
        self._own: dict[str, int] = {}
        self._feed: list[dict[str, Any]] = []
        others = []
        for commit in commits:
            if (path := commit.info.get(CHANGES)) and (found := snapshot.log.folder.entry(path)):
                self._own[path] = found.size
            elif commit.feed and self._has_whole_feed(commit):
                self._feed += commit.feed
            else:
                others.append(commit)
        self._files = _uncancelled(others)
        self._masked_paths = {it.action["path"] for it in self._files if it.action.get("deletionVector")}

    def _has_whole_feed(self, commit: Commit) -> bool:
        """Where an update by delta-rs gives one row the values that another had, its feed leaves out both."""
        if not all(self._is_there(action["path"]) for action in commit.feed):
            return False
        if (
            commit.operation != "UPDATE"
            or "delta-rs" not in f"{commit.info.get('engineInfo')}{commit.info.get('clientVersion')}"
        ):
            return True
        rows = self._rows_in([action["path"] for action in commit.feed])
        return bool(rows == 2 * int((commit.info.get("operationMetrics") or {}).get("num_updated_rows", -1)))

    def _is_there(self, path: str) -> bool:
        return self._snapshot.log.folder.entry(unquote(path)) is not None

    def _rows_in(self, paths: list[str]) -> int:
        scan = parquet_scan([self._snapshot.fetched(self._duck, path) for path in paths])
        return int(self._duck.fetch(f"SELECT count(*) FROM {scan}")[0][0])

    def estimate(self) -> tuple[float, float]:
        """The rows to read, going by the files' sizes, and the table's rows."""
        files = self._snapshot.files
        size, rows = (sum(filter(None, files[column].to_pylist())) for column in ("size_bytes", "num_records"))
        rows = rows or size / 50
        sizes = {
            it["path"]: it.get("size") or size / max(len(files), 1)
            for it in (*self._feed, *(it.action for it in self._files))
        }
        return sum((*sizes.values(), *self._own.values())) * (rows / size if size else 1 / 50), rows

    def read(self) -> dict[int, Name]:
        try:
            signed = list(self._signed_rows())
            parts = {
                sign: [
                    *(f"SELECT * EXCLUDE ({SIGN}) FROM ({it}) WHERE {SIGN} = {sign}" for it in signed),
                    *self._whole_files(sign),
                ]
                for sign in (1, -1)
            }
        except (FileNotFoundError, DeltaError):
            raise HistoryLost(f"{self._snapshot.log.name} lost files to vacuum before their rows were read") from None
        return {sign: (self._duck.view(" UNION ALL ".join(found)),) for sign, found in parts.items() if found}

    def _signed_rows(self) -> Iterator[str]:
        duck, snapshot = self._duck, self._snapshot
        columns = ", ".join(map(name, snapshot.schema.names))
        if self._own:
            yield f"SELECT {columns}, {SIGN} FROM {parquet_scan([snapshot.fetched(duck, it) for it in self._own])}"
        if self._feed:
            feed = snapshot.rows_in(duck, self._fetched(self._feed), "_change_type")
            yield f"SELECT {columns}, {FEED_SIGN} AS {SIGN} FROM ({feed})"
        if masked := [it for it in self._files if it.action["path"] in self._masked_paths]:
            yield f"SELECT {columns}, {SIGN} FROM ({self._masked(masked)})"

    def _whole_files(self, sign: int) -> Iterator[str]:
        if files := [
            it.action for it in self._files if it.sign == sign and it.action["path"] not in self._masked_paths
        ]:
            yield self._snapshot.rows_in(self._duck, self._fetched(files))

    def _with_partitions(self, actions: list[dict[str, Any]]) -> list[dict[str, Any]]:
        if self._snapshot.metadata.partition_columns and not all(it.get("partitionValues") for it in actions):
            raise HistoryLost(f"{self._snapshot.log.name} removed files without saying their partitions")
        return actions

    def _fetched(self, actions: list[dict[str, Any]]) -> Files:
        fetched = partial(self._snapshot.fetched, self._duck)
        return {fetched(it["path"]): it.get("partitionValues") or {} for it in self._with_partitions(actions)}

    def _masked(self, files: list[_File]) -> str:
        """Each row has its file's sign, unless a deletion vector takes that back."""
        duck, snapshot = self._duck, self._snapshot
        if not snapshot.has_places:
            raise HistoryLost(f"{snapshot.log.name} has deletion vectors, and a column named file_row_number")
        vectors = {
            version: {unquote(path): rows for path, rows in snapshot.masked_rows(version).items()}
            for version in {it.version for it in files if it.action.get("deletionVector")}
        }
        signs, taken_back = Counter[str](), []
        for action, version, sign in files:
            signs[path := snapshot.fetched(duck, action["path"])] += sign
            if action.get("deletionVector"):
                rows = places(path, vectors[version][unquote(action["path"])])
                taken_back.append(rows.append_column("sign", pa.repeat(-sign, len(rows))))
        by_file = duck.register(pa.table({FILE: list(signs), "sign": list(signs.values())}))
        by_row = (
            f"(SELECT {FILE}, {ROW}, sum(sign) AS sign FROM {duck.register(pa.concat_tables(taken_back))} GROUP BY ALL)"
        )
        rows_sql = snapshot.rows_in(duck, self._fetched([it.action for it in files]), with_places=True)
        return (
            f"SELECT data.*, file.sign + coalesce(masked.sign, 0) AS {SIGN} FROM ({rows_sql}) AS data "
            f"JOIN {by_file} AS file USING ({FILE}) LEFT JOIN {by_row} AS masked USING ({FILE}, {ROW})"
        )


def _uncancelled(commits: list[Commit]) -> list[_File]:
    """A file that one of the commits adds and another removes needn't be read."""
    found: dict[tuple[str, str], _File] = {}
    for commit in commits:
        removed = [_File(action, commit.version - 1, -1) for action in commit.removed]
        for file in (*removed, *(_File(action, commit.version, 1) for action in commit.added)):
            vector = file.action.get("deletionVector") or {}
            key = unquote(file.action["path"]), json.dumps([vector.get("pathOrInlineDv"), vector.get("offset")])
            if (earlier := found.pop(key, None)) is None:
                found[key] = file
            elif earlier.sign == file.sign:
                raise HistoryLost("a source added the same file twice, as a restore can")
    return list(found.values())
