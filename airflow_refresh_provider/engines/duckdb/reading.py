"""Reading Delta tables and their Parquet files in DuckDB."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from urllib.parse import unquote

import pyarrow as pa
from deltalake import DeltaTable

from airflow_refresh_provider.engines.delta.computing import SIGN
from airflow_refresh_provider.engines.delta.data_files import ChangedFile, DataFile, ParquetFiles
from airflow_refresh_provider.engines.delta.version import DeltaVersion
from airflow_refresh_provider.engines.duckdb.duck import DIALECT, Duck, literal, name, parquet_scan
from airflow_refresh_provider.engines.folders import Folder, is_remote
from airflow_refresh_provider.errors import HistoryLost
from airflow_refresh_provider.incremental.workbench import no_rows, typed
from airflow_refresh_provider.sql.fields import Field
from airflow_refresh_provider.stored import digest

FILE, ROW = "_refresh_path", "_refresh_row"
"""The columns that say where a row lies: its place."""


def has_places(fields: list[Field]) -> bool:
    """Whether rows with these columns can be read with their places. A column of the user's would pass for one of those."""
    return not any(field.name.lower() in ("file_row_number", FILE, ROW) for field in fields)


def rows_elsewhere(rows: str, places: str) -> str:
    """Return a query for the rows, read with their places, that lie in none of these."""
    return f"SELECT * EXCLUDE ({FILE}, {ROW}) FROM ({rows}) ANTI JOIN {places} USING ({FILE}, {ROW})"


class _Scans:
    """A table as deltalake's own reader gives it. A scan can be consumed once, so each read of a query gets a new one."""

    def __init__(self, table: DeltaTable) -> None:
        self._table = table

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        return self._table.scan().__arrow_c_stream__()


class DuckReading:
    """DuckDB's ``ReadsDelta``."""

    dialect = DIALECT

    def __init__(self, duck: Duck) -> None:
        self._duck, self._fields = duck, cache(lambda table: duck.fields_of(table.schema))

    def fields_of(self, table: DeltaVersion) -> list[Field]:
        return list(self._fields(table))

    def view(self, sql: str, fields: list[Field]) -> str:
        return self._duck.view(sql)

    def all_rows(self, table: DeltaVersion) -> str:
        self._duck.row_counts[view := self._all_rows(table)] = table.row_count
        return view

    def _all_rows(self, table: DeltaVersion) -> str:
        duck, fields = self._duck, self.fields_of(table)
        if table.maps_columns or is_remote(table.log.location) or (table.allows_vectors and not has_places(fields)):
            return duck.register(_Scans(table.table))
        # Naming all files takes time, and a refresh from changes may only ask for the columns.
        return duck.lazy_view(no_rows(fields, DIALECT), lambda: self._query_for_all(table))

    def _query_for_all(self, table: DeltaVersion) -> str:
        files = table.parquet(table.files(), self.fields_of(table))
        if not (masked := table.masked_rows(table.table.version()) if table.allows_vectors else {}):
            return self._query(files)
        gone = pa.concat_tables(_places(files.location_of(DataFile(path)), rows) for path, rows in masked.items())
        return rows_elsewhere(self._query(files, with_places=True), self._duck.register(gone))

    def rows_of(self, files: ParquetFiles) -> str:
        if not is_remote(files.folder.location):  # A download tells by itself.
            files.check_present()
        return self._duck.view(self._query(files))

    def masked_changes(self, table: DeltaVersion, files: Sequence[ChangedFile]) -> str:
        """Each row has its file's sign, unless a deletion vector takes that back."""
        duck, parquet = (
            self._duck,
            table.parquet({it.file.path: it.file for it in files}.values(), self.fields_of(table)),
        )
        if not has_places(parquet.fields):
            raise HistoryLost(f"{table.log.name} has deletion vectors, and a column named file_row_number")
        parquet.check_present()
        vectors = {
            version: {unquote(path): rows for path, rows in table.masked_rows(version).items()}
            for version in {it.version for it in files if it.file.deletion_vector}
        }
        signs, taken_back = Counter[str](), []
        for file, version, sign in files:
            signs[path := self._on_disk(parquet, file)] += sign
            if file.deletion_vector:
                rows = _places(path, vectors[version][unquote(file.path)])
                taken_back.append(rows.append_column("sign", pa.repeat(-sign, len(rows))))
        by_file = duck.register(pa.table({FILE: list(signs), "sign": list(signs.values())}))
        by_row = (
            f"SELECT {FILE}, {ROW}, sum(sign) AS sign FROM {duck.register(pa.concat_tables(taken_back))} GROUP BY ALL"
        )
        return f"""
            SELECT data.*, file.sign + coalesce(masked.sign, 0) AS {SIGN} FROM ({self._query(parquet, with_places=True)}) AS data
            JOIN {by_file} AS file USING ({FILE}) LEFT JOIN ({by_row}) AS masked USING ({FILE}, {ROW})"""

    def _local_copy(self, folder: Folder, path: str) -> Path:
        return self._duck.scratch / f"{digest(folder.location, path)}.parquet"

    def _on_disk(self, files: ParquetFiles, file: DataFile) -> str:
        """Return a file's path on this machine. DuckDB's own S3 support is an extension that it would download."""
        if not is_remote(files.folder.location):
            return files.location_of(file)
        if not (copy := self._local_copy(files.folder, file.path)).exists():
            self._duck.cancellation.check()
            copy.write_bytes(files.folder.read(unquote(file.path)))
        return str(copy)

    def _query(self, files: ParquetFiles, *, with_places: bool = False) -> str:
        """Return a query for some files' rows. The log's statistics are not used: writers round them, which can drop rows."""
        if not files.files:
            return no_rows([*files.fields, *[Field(FILE, "VARCHAR"), Field(ROW, "BIGINT")] * with_places], DIALECT)
        by_path, partitions = {self._on_disk(files, it): it for it in files.files}, list(files.partition_columns)
        scan = parquet_scan(list(by_path), *[f"filename = '{FILE}'"] * bool(partitions or with_places))
        stored = self._duck.fields(f"FROM {scan}") if files.may_lack_columns else files.fields
        stored_names, columns = {field.name.lower() for field in stored}, []
        for field in files.fields:
            value = f"data.{name(field.name)}" if field.name.lower() in stored_names else "NULL"
            if field.name in partitions:
                value = f"part.p{partitions.index(field.name)}"
            columns.append(f"{typed(value, field.type)} AS {name(field.name)}")
        if with_places:
            columns += [f"data.{FILE}", f"data.file_row_number AS {ROW}"]
        sql = f"SELECT {', '.join(columns)} FROM {scan} AS data"
        if not partitions:
            return sql
        rows = ([path, *map(file.partition.get, partitions)] for path, file in by_path.items())
        values = ", ".join(f"({', '.join(map(literal, row))})" for row in rows)
        names = ", ".join(f"p{index}" for index in range(len(partitions)))
        return f"{sql} JOIN (VALUES {values}) AS part (path, {names}) ON part.path = data.{FILE}"


def _places(path: str, rows: pa.Array) -> pa.Table:
    return pa.table({FILE: pa.repeat(path, len(rows)), ROW: rows.cast(pa.int64())})
