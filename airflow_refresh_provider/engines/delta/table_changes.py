"""The rows that some commits inserted into a Delta table and deleted from it.

Each commit is read in the cheapest way that it allows: from the file of changes that a target of ours has, from its
change feed, or else as the difference of the files that it added and removed, less their deletion vectors.
"""

from __future__ import annotations

import json
from collections.abc import Iterator
from urllib.parse import unquote

from deltalake.exceptions import DeltaError

from airflow_refresh_provider.engines.delta.computing import SIGN, ReadsDelta
from airflow_refresh_provider.engines.delta.data_files import ChangedFile, DataFile, ParquetFiles
from airflow_refresh_provider.engines.delta.log import CHANGES, LogCommit
from airflow_refresh_provider.engines.delta.version import DeltaVersion
from airflow_refresh_provider.engines.protocols import Name
from airflow_refresh_provider.errors import HistoryLost
from airflow_refresh_provider.sql.fields import Field
from airflow_refresh_provider.sql.quoting import quote_name

_FEED_SIGN = "CASE WHEN _change_type IN ('insert', 'update_postimage') THEN 1 ELSE -1 END"


def vacuumed(table: DeltaVersion) -> HistoryLost:
    return HistoryLost(f"{table.log.name} lost files to vacuum before their rows were read")


class TableChanges:
    def __init__(self, compute: ReadsDelta, table: DeltaVersion, commits: list[LogCommit]) -> None:
        self._compute, self._table, self._fields = compute, table, compute.fields_of(table)
        self._own: list[DataFile] = []
        self._feed: list[DataFile] = []
        others = []
        for commit in commits:
            feed = list(map(DataFile.logged, commit.feed))
            if (path := commit.info.get(CHANGES)) and (found := table.log.folder.entry(path)):
                self._own.append(DataFile(path, found.size))
            elif feed and self._is_whole(feed, commit):
                self._feed += feed
            else:
                others.append(commit)
        self._changed = _uncancelled(others)

    def _is_whole(self, feed: list[DataFile], commit: LogCommit) -> bool:
        """Where an update by delta-rs gives one row the values that another had, its feed leaves out both."""
        if not all(self._table.log.folder.entry(unquote(file.path)) for file in feed):
            return False
        writer = f"{commit.info.get('engineInfo')}{commit.info.get('clientVersion')}"
        if commit.operation != "UPDATE" or "delta-rs" not in writer:
            return True
        updated = int((commit.info.get("operationMetrics") or {}).get("num_updated_rows", -1))
        return self._table.parquet(feed, self._fields).count_rows() == 2 * updated

    def estimate(self) -> tuple[float, float]:
        """Return the number of rows to read, going by the files' sizes, and the table's rows."""
        file_sizes = self._table.sizes("size_bytes")
        size = sum(filter(None, file_sizes))
        rows = sum(filter(None, self._table.sizes("num_records"))) or size / 50
        to_read = (*self._own, *self._feed, *(it.file for it in self._changed))
        sizes = {file.path: file.size or size / max(len(file_sizes), 1) for file in to_read}
        return sum(sizes.values()) * (rows / size if size else 1 / 50), rows

    def read(self) -> dict[int, Name]:
        compute, table = self._compute, self._table
        files = (*self._feed, *(it.file for it in self._changed))
        if table.metadata.partition_columns and not all(file.partition for file in files):
            raise HistoryLost(f"{table.log.name} removed files without saying their partitions")
        masked = {it.file.path for it in self._changed if it.file.deletion_vector}
        columns = ", ".join(quote_name(field.name, dialect=compute.dialect) for field in self._fields)
        found: dict[int, Name] = {}
        try:
            signed = list(self._signed_rows([it for it in self._changed if it.file.path in masked]))
            for sign in (1, -1):
                parts = [f"SELECT {columns} FROM ({sql}) AS _signed WHERE {SIGN} = {sign}" for sql in signed]
                if whole := [it.file for it in self._changed if it.sign == sign and it.file.path not in masked]:
                    parts.append(f"SELECT * FROM {compute.rows_of(table.parquet(whole, self._fields))}")
                if parts:
                    found[sign] = (compute.view(" UNION ALL ".join(parts), self._fields),)
        except (FileNotFoundError, DeltaError):
            raise vacuumed(table) from None
        return found

    def _signed_rows(self, masked: list[ChangedFile]) -> Iterator[str]:
        compute, table = self._compute, self._table
        if self._own:
            own = ParquetFiles(table.log.folder, self._own, [*self._fields, Field(SIGN, "INT")])
            yield f"SELECT * FROM {compute.rows_of(own)}"
        if self._feed:
            feed = table.parquet(self._feed, [*self._fields, Field("_change_type", "STRING")])
            yield f"SELECT *, {_FEED_SIGN} AS {SIGN} FROM {compute.rows_of(feed)}"
        if masked:
            yield compute.masked_changes(table, masked)


def _uncancelled(commits: list[LogCommit]) -> list[ChangedFile]:
    """A file that one of the commits adds and another removes needn't be read."""
    found: dict[tuple[str, str], ChangedFile] = {}
    for commit in commits:
        removed = [ChangedFile(DataFile.logged(it), commit.version - 1, -1) for it in commit.removed]
        added = [ChangedFile(DataFile.logged(it), commit.version, 1) for it in commit.added]
        for change in removed + added:
            vector = change.file.deletion_vector or {}
            key = unquote(change.file.path), json.dumps([vector.get("pathOrInlineDv"), vector.get("offset")])
            if (earlier := found.pop(key, None)) is None:
                found[key] = change
            elif earlier.sign == change.sign:
                raise HistoryLost("a source added the same file twice, as a restore can")
    return list(found.values())
