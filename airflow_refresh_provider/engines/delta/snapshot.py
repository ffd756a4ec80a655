"""One version of a Delta table, as DuckDB reads it."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from decimal import Decimal
from functools import cached_property
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
from deltalake import DeltaTable
from deltalake.exceptions import DeltaError, TableNotFoundError

from airflow_refresh_provider.engines.delta.log import Commit, DeltaLog
from airflow_refresh_provider.engines.duckdb.duck import Duck, literal, name, parquet_scan
from airflow_refresh_provider.engines.environment import Environment
from airflow_refresh_provider.engines.folders import is_remote
from airflow_refresh_provider.errors import HistoryLost, SourceError
from airflow_refresh_provider.model.source import Source
from airflow_refresh_provider.stored import digest

_PLAIN_FEATURES = {"timestampNtz", "v2Checkpoint", "vacuumProtocolCheck"}
_SCANNED_FEATURES = {"deletionVectors", "columnMapping"}
_VARIANT_FEATURES = {"variantType", "variantType-preview", "variantShredding", "variantShredding-preview"}
_ODD_IN_PATHS = re.compile(r"[\[\]^|\\]|%[0-9a-fA-F]{2}")
FILE, ROW = "_refresh_path", "_refresh_row"
"""The columns that say where a row lies."""
Files = dict[str, dict[str, Any]]
"""Partition values, by each file's path on this machine."""


def storage_options(log: DeltaLog, environment: Environment) -> dict[str, str] | None:
    return environment.stores.delta_options(log.location) if environment.stores and is_remote(log.location) else None


class _Scans:
    """Through deltalake's own reader. A scan can be consumed once, so each read of a query gets a new one."""

    def __init__(self, table: DeltaTable) -> None:
        self._table = table

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        return self._table.scan().__arrow_c_stream__()


class Snapshot:
    def __init__(self, source: Source, environment: Environment) -> None:
        self.log = DeltaLog(source, environment)
        self._options = storage_options(self.log, environment)
        if self._options is None and (odd := _ODD_IN_PATHS.search(os.path.realpath(self.log.location))):
            raise SourceError(
                f"Delta Lake can't open a folder with '{odd[0]}' in its path, as {self.log.location} has. Rename it, or "
                "set [refresh] lakehouse to another."
            )
        try:
            self.table = DeltaTable(self.log.folder.location, storage_options=self._options)
        except TableNotFoundError:
            raise self.log.missing() from None
        except (DeltaError, OSError) as error:
            if (latest := self.log.latest()) is None:
                raise self.log.missing() from None
            self.log.check_published(latest)
            raise SourceError(f"Can't open {source.name} at {self.log.location}: {error}") from None
        self.metadata, self._empty = self.table.metadata(), ""
        if "inCommitTimestamp" in (self.table.protocol().writer_features or ()):
            self.log.check_published(self.table.version())
        self._features = set(self.table.protocol().reader_features or ())
        if '"variant"' not in self.table.schema().to_json():
            self._features -= _VARIANT_FEATURES
        if unknown := self._features - _PLAIN_FEATURES - _SCANNED_FEATURES:
            raise SourceError(
                f"{source.name} uses Delta features that can't be read here: {', '.join(sorted(unknown))}. "
                "Drop them from the table, or run the query on an engine that has them, with conn_id."
            )
        self.maps_columns = self.metadata.configuration.get("delta.columnMapping.mode", "none").lower() != "none"

    @cached_property
    def schema(self) -> pa.Schema:
        return pa.schema(self.table.schema().to_arrow())

    @property
    def has_places(self) -> bool:
        """Whether its rows can be read with where they lie. A column of the user's would pass for one of those."""
        return not any(it.lower() == "file_row_number" or it.lower() in (FILE, ROW) for it in self.schema.names)

    def _table_at(self, version: int) -> DeltaTable:
        if version == self.table.version():
            return self.table
        return DeltaTable(self.log.folder.location, version=version, storage_options=self._options)

    def columns_at(self, version: int) -> tuple[dict[str, pa.DataType], list[str]] | None:
        """The columns' types by name, and the partition columns. None if the log no longer has that version."""
        try:
            then = self._table_at(version)
        except (DeltaError, OSError):
            return None
        return {it.name: it.type for it in pa.schema(then.schema().to_arrow())}, then.metadata().partition_columns

    def had_these_columns(self, version: int) -> bool:
        try:
            then = self._table_at(max(version, 0))
        except (DeltaError, OSError):
            return False
        is_laid_out_alike = then.metadata().partition_columns == self.metadata.partition_columns
        return not self.maps_columns and is_laid_out_alike and pa.schema(then.schema().to_arrow()) == self.schema

    def all_rows(self, duck: Duck) -> str:
        if (
            self.maps_columns
            or self._options is not None
            or ("deletionVectors" in self._features and not self.has_places)
        ):
            return duck.register(_Scans(self.table))
        added = self.files.select(["path", *["partition"] * bool(self.metadata.partition_columns)])
        files = {self._local_path(it["path"]): it.get("partition", {}) for it in added.to_pylist()}
        masked = self.masked_rows(self.table.version()) if "deletionVectors" in self._features else {}
        if not masked:
            return duck.view(self.rows_in(duck, files))
        gone = pa.concat_tables(places(self._local_path(path), rows) for path, rows in masked.items())
        rows = f"({self.rows_in(duck, files, with_places=True)})"
        return duck.view(rows_elsewhere(rows, duck.register(gone)))

    @property
    def masks_rows(self) -> bool:
        """Whether its files have rows that deletion vectors take away."""
        return "deletionVectors" in self._features and pa.table(self.table.deletion_vectors()).num_rows > 0

    @property
    def files(self) -> pa.Table:
        return pa.table(self.table.get_add_actions())

    def masked_rows(self, version: int) -> dict[str, pa.Array]:
        """The numbers of the rows that deletion vectors take away in a version, by each file's path in the log."""
        import pyarrow.compute as pc  # Slow to import.

        table = self._table_at(version)
        vectors, paths = pa.table(table.deletion_vectors()), defaultdict(list)
        for path in pa.table(table.get_add_actions())["path"].to_pylist():
            paths[_plain(path).rpartition("/")[2]].append(path)

        def path_of(uri: str) -> str:
            named = paths[uri.rpartition("/")[2]]  # Partitions may have files of one name.
            return str(max((it for it in named if uri.endswith(_plain(it).removeprefix("file:").lstrip("/"))), key=len))

        return {
            path_of(_plain(uri)): pc.indices_nonzero(pc.invert(kept.values))
            for uri, kept in zip(vectors["filepath"].to_pylist(), vectors["selection_vector"], strict=True)
        }

    def files_added_by(self, commits: list[Commit]) -> list[dict[str, Any]]:
        """Commits that take rows away are passed over whole: their files hold old rows too."""
        added = [add for c in commits if not c.removes_rows and c.operation != "RESTORE" for add in c.added]
        if any(add.get("deletionVector") for add in added):
            raise SourceError(f"{self.log.name} got new files with deletion vectors. Run a full refresh.")
        return added

    def rows_added_by(self, duck: Duck, commits: list[Commit]) -> str:
        added = self.files_added_by(commits)
        try:
            files = {self.fetched(duck, add["path"]): add.get("partitionValues") or {} for add in added}
        except FileNotFoundError:
            raise HistoryLost(f"{self.log.name} lost files to vacuum before their rows were read") from None
        return duck.view(self.rows_in(duck, files))

    def _local_path(self, path: str) -> str:
        """A shallow clone names another table's files, by their whole paths."""
        return os.path.join(self.log.location, re.sub(r"^file:(//)?", "", unquote(path)))

    def fetched(self, duck: Duck, path: str) -> str:
        """A data file's path on this machine. DuckDB's own S3 support is an extension that it would download."""
        duck.cancellation.check()
        if self._options is None:
            with open(local := self._local_path(path), "rb"):
                return local
        copy = duck.scratch / f"{digest(self.log.location, path)}.parquet"
        if not copy.exists():
            copy.write_bytes(self.log.folder.read(unquote(path)))
        return str(copy)

    def rows_in(self, duck: Duck, files: Files, *more: str, with_places: bool = False) -> str:
        """A query, with ``more`` columns that aren't the table's. Statistics are not used: writers round them, which can drop rows."""
        self._empty = empty = self._empty or duck.register(self.schema.empty_table())
        if not files:
            return f"SELECT *, '' AS {FILE}, 0 AS {ROW} FROM {empty}" if with_places else f"FROM {empty}"
        partitions = self.metadata.partition_columns
        scan = parquet_scan(list(files), *[f"filename = '{FILE}'"] * bool(partitions or with_places))
        stored = {field.name.lower() for field in duck.fields(f"FROM {scan}")}
        columns = []
        for field in duck.fields(f"FROM {empty}"):
            value = f"data.{name(field.name)}" if field.name.lower() in stored else "NULL"
            if field.name in partitions:
                value = f"part.p{partitions.index(field.name)}"
            columns.append(f"CAST({value} AS {field.type}) AS {name(field.name)}")
        columns += [f"data.{column}" for column in more] + [
            f"data.{FILE}",
            f"data.file_row_number AS {ROW}",
        ] * with_places
        sql = f"SELECT {', '.join(columns)} FROM {scan} AS data"
        if partitions:
            rows = ", ".join(
                f"({', '.join(map(literal, [path, *(partition_text(values.get(column)) for column in partitions)]))})"
                for path, values in files.items()
            )
            names = ", ".join(f"p{index}" for index in range(len(partitions)))
            sql += f" JOIN (VALUES {rows}) AS part (path, {names}) ON part.path = data.{FILE}"
        return sql

    def row_count(self) -> int | None:
        counts = self.files.column("num_records").to_pylist()
        return None if None in counts else sum(counts)


def _plain(path: str) -> str:
    """A partition's value is escaped once in its folder's name, and again in a URI."""
    return unquote(unquote(path))


def places(path: str, rows: pa.Array) -> pa.Table:
    return pa.table({FILE: pa.repeat(path, len(rows)), ROW: rows.cast(pa.int64())})


def rows_elsewhere(rows: str, places: str) -> str:
    """A query for the rows, read with their places, that lie in none of these."""
    return f"SELECT * EXCLUDE ({FILE}, {ROW}) FROM {rows} ANTI JOIN {places} USING ({FILE}, {ROW})"


def partition_text(value: object) -> str | None:
    """The protocol reads an empty partition value as NULL."""
    return None if value in (None, "") else f"{value:f}" if isinstance(value, Decimal) else str(value)
