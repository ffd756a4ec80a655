"""A Delta table as Spark reads it: as the files that the worker finds in its log, so Spark needs nothing of Delta."""

from __future__ import annotations

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any
from urllib.parse import unquote

from airflow_refresh_provider.engines.delta.data_files import statistics
from airflow_refresh_provider.engines.delta.log import Commit
from airflow_refresh_provider.engines.delta.reader import DeltaReader
from airflow_refresh_provider.engines.delta.snapshot import Snapshot, partition_text
from airflow_refresh_provider.engines.delta.table_changes import FEED_SIGN, SIGN, TableChanges
from airflow_refresh_provider.engines.duckdb.duck import Duck
from airflow_refresh_provider.engines.folders import Folder
from airflow_refresh_provider.engines.protocols import Name
from airflow_refresh_provider.engines.spark.compute import DIALECT, SparkCompute, name
from airflow_refresh_provider.errors import HistoryLost, SourceError
from airflow_refresh_provider.sql.fields import Field
from airflow_refresh_provider.sql.quoting import quote_name, quote_string
from airflow_refresh_provider.sql.spark.types import from_duckdb, type_in

File = Mapping[str, Any]
"""An action of the log, or a row of ``Snapshot.files``."""


def as_spark_s(fields: Iterable[Field]) -> list[Field]:
    return [field._replace(type=from_duckdb(field.type).ddl) for field in fields]


def as_duckdb_s(fields: Iterable[Field]) -> list[Field]:
    return [field._replace(type=type_in("duckdb", field.type, DIALECT)) for field in fields]


def like(fields: Iterable[Field]) -> str:
    """DuckDB's query for no rows of Spark's columns. A table gets its types from that, whichever engine fills it."""
    nulls = (f"CAST(NULL AS {it.type}) AS {quote_name(it.name, dialect='duckdb')}" for it in as_duckdb_s(fields))
    return f"SELECT {', '.join(nulls)} LIMIT 0"


class TableFiles:
    def __init__(self, compute: SparkCompute, duck: Duck, snapshot: Snapshot) -> None:
        self.compute, self._duck, self.snapshot = compute, duck, snapshot

    @cached_property
    def fields(self) -> list[Field]:
        return as_spark_s(self._duck.fields(f"FROM {self._duck.register(self.snapshot.schema.empty_table())}"))

    def all_rows(self) -> str:
        """A view."""
        snapshot = self.snapshot
        if snapshot.maps_columns or snapshot.masks_rows:
            raise SourceError(
                f"{snapshot.log.name} uses {'column mapping' if snapshot.maps_columns else 'deletion vectors'}, so Spark "
                "can't read its files as they are. Copy it with a view that has no 'refresh.compute', and read that."
            )
        wanted = ["path", *["partition"] * bool(snapshot.metadata.partition_columns)]
        return self.compute.lazy_view(self.fields, lambda: self.rows_in(snapshot.files.select(wanted).to_pylist()))

    def rows_in(self, files: Iterable[File], more: Sequence[Field] = (), given: Mapping[str, str] | None = None) -> str:
        """A query. Partitions take their values from the log, since a folder's name needn't have them."""
        fields, columns, by_partition = (
            [*self.fields, *more],
            self.snapshot.metadata.partition_columns,
            defaultdict(list),
        )
        for file in files:
            values = file.get("partitionValues") or file.get("partition") or {}
            by_partition[tuple(partition_text(values.get(it)) for it in columns)].append(self._location(file["path"]))
        groups = [
            (paths, {**dict(zip(columns, map(_literal, values), strict=True)), **(given or {})})
            for values, paths in by_partition.items()
        ]
        return self.compute.rows_of_groups(groups, fields)

    def check_kept(self, files: Iterable[File]) -> None:
        """Before Spark reads those that may have left the table."""
        folder = self.snapshot.log.folder
        if not all(_is_absolute(it["path"]) or folder.entry(unquote(it["path"])) for it in files):
            raise HistoryLost(f"{self.snapshot.log.name} lost files to vacuum before their rows were read")

    def _location(self, path: str) -> str:
        """A shallow clone names another table's files, by their whole paths."""
        plain = re.sub(r"^file:(//)?", "", unquote(path))
        return plain if _is_absolute(path) else f"{self.snapshot.log.folder.location}/{plain}"


def _is_absolute(path: str) -> bool:
    return bool(re.match(r"/|\w+:/", path))


def _literal(text: str | None) -> str:
    return "NULL" if text is None else quote_string(text, DIALECT)


class SparkReader(DeltaReader):
    def __init__(self, compute: SparkCompute, duck: Duck, snapshot: Snapshot) -> None:
        super().__init__(duck, snapshot)
        self._table = TableFiles(compute, duck, snapshot)

    def rows(self) -> Name:
        self._all_rows = self._all_rows or (self._table.all_rows(),)
        self._table.compute.row_counts[self._all_rows[0]] = self._snapshot.row_count
        return self._all_rows

    def _added_by(self, commits: list[Commit]) -> Name:
        self._table.check_kept(added := self._snapshot.files_added_by(commits))
        return (self._table.compute.lazy_view(self._table.fields, lambda: self._table.rows_in(added)),)

    def _changes(self, commits: list[Commit]) -> TableChanges:
        return _SparkChanges(self._table, self._duck, commits)


class _SparkChanges(TableChanges):
    def __init__(self, table: TableFiles, duck: Duck, commits: list[Commit]) -> None:
        self._table = table
        super().__init__(duck, table.snapshot, commits)

    def _rows_in(self, paths: list[str]) -> int:
        return sum(rows_in_file(self._snapshot.log.folder, unquote(path)) for path in paths)

    def read(self) -> dict[int, Name]:
        table, signed = self._table, []
        if self._masked_paths:
            raise HistoryLost(f"{self._snapshot.log.name} had deletion vectors")
        table.check_kept(self._with_partitions([it.action for it in self._files]))
        if self._own:
            own = [f"{self._snapshot.log.folder.location}/{path}" for path in self._own]
            signed.append(table.compute.rows_of(own, [*table.fields, Field(SIGN, "INT")]))
        columns = ", ".join(name(field.name) for field in table.fields)
        if self._feed:
            feed = table.rows_in(self._with_partitions(self._feed), [Field("_change_type", "STRING")])
            signed.append(f"SELECT {columns}, {FEED_SIGN} AS {SIGN} FROM ({feed}) AS _feed")
        found: dict[int, Name] = {}
        for sign in (1, -1):
            parts = [f"SELECT {columns} FROM ({it}) AS _signed WHERE {SIGN} = {sign}" for it in signed]
            if files := [it.action for it in self._files if it.sign == sign]:
                parts.append(table.rows_in(files))
            if parts:
                found[sign] = (table.compute.lazy_view(table.fields, partial(" UNION ALL ".join, parts)),)
        return found


def rows_in_file(folder: Folder, path: str) -> int:
    with folder.open(path) as file:
        return int(json.loads(statistics(file))["numRecords"])
