"""Running queries on Spark, with results staged as Parquet files in the target's folder."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from itertools import count
from typing import Any

import pyarrow as pa

from airflow_refresh_provider.engines.abilities import Size
from airflow_refresh_provider.engines.folders import Folder, is_remote
from airflow_refresh_provider.engines.protocols import KnownColumns, Name
from airflow_refresh_provider.engines.spark.client import Client
from airflow_refresh_provider.engines.spark.stars import with_metadata_hidden
from airflow_refresh_provider.errors import SourceError
from airflow_refresh_provider.incremental.workbench import no_rows
from airflow_refresh_provider.sql.char_columns import CharColumns
from airflow_refresh_provider.sql.fields import Field
from airflow_refresh_provider.sql.quoting import quote_name
from airflow_refresh_provider.sql.spark import types

DIALECT = "databricks"
_VIEW = re.compile(r"_refresh_\d+")
_NOT_DATA = re.compile(r"^[_.]")
_KINDS = {"byte": "tinyint", "short": "smallint", "integer": "int", "long": "bigint"}


def name(identifier: str) -> str:
    return quote_name(identifier, dialect=DIALECT)


def for_spark(location: str) -> str:
    """Return a location as Spark takes it. Hadoop has a scheme of its own for S3."""
    return re.sub(r"^s3://", "s3a://", location) if is_remote(location) else os.path.abspath(location)


class SparkCompute:
    """Spark as a compute.

    ``staging`` is a subfolder of ``folder``, which Spark and the worker both see. A preview has none, and writes nothing.
    """

    dialect = DIALECT

    def __init__(self, client: Client, folder: Folder, staging: str | None, chars: CharColumns) -> None:
        self.char_columns = chars
        self.folder, self._client, self.staging = folder, client, staging
        self.staged: dict[str, list[str]] = {}
        """By staged view, its files' paths in ``folder``."""
        self.row_counts: dict[str, Callable[[], int | None]] = {}
        """By view, what counts its rows from a table's log."""
        self.with_metadata: dict[str, list[str]] = {}
        """By view over files that has the column ``_metadata``, its other columns."""
        self._numbers = count()
        self._fields: dict[str, list[Field]] = {}
        self._undefined: dict[str, Sequence[Field]] = {}
        self._unread: dict[str, Callable[[], str]] = {}

    def translate(self, sql: str, dialect: str, known: KnownColumns | None = None) -> str:
        sql = self.char_columns.edited(sql, dialect, self.describe, known or {})
        return sql if known else with_metadata_hidden(sql, dialect, self.with_metadata)

    def describe(self, sql: str) -> list[Field]:
        if sql not in self._fields:
            for view in _VIEW.findall(sql):
                if fields := self._undefined.pop(view, None):
                    self._define(view, no_rows(fields, DIALECT))
            with self._client.running() as spark:
                found = spark.sql(sql).schema.jsonValue()["fields"]
            self._fields[sql] = [Field(it["name"], _type_of(it["type"]).ddl) for it in found]
        return list(self._fields[sql])

    def fetch(self, sql: str) -> list[tuple[Any, ...]]:
        self._get_ready(sql)
        with self._client.running() as spark:
            return [tuple(row) for row in spark.sql(sql).collect()]

    def size(self, rows: Name) -> Size | None:
        [view] = rows
        total = self.row_counts[view]() if view in self.row_counts else self.fetch(f"SELECT count(*) FROM {view}")[0][0]
        return None if total is None else Size(total)

    def server_version(self) -> str:
        """Ask the server for its version. The session's own ``version`` is no use, since Sail gives Spark's there."""
        [(version,)] = self.fetch("SELECT version()")
        return str(version).partition(" ")[0]

    def stage(self, sql: str) -> str:
        fields = self.describe(sql)
        if self.staging is None:
            return self.lazy_view(fields, lambda: sql)
        stored = [field for field in fields if field.type != "VOID"]  # Parquet has no such type.
        files = self.write(
            sql
            if stored == fields
            else f"SELECT {', '.join([*(name(it.name) for it in stored), '1 AS _row'])} FROM ({sql})"
        )
        view = self.lazy_view(fields, lambda: self.rows_of([f"{self.folder.location}/{it}" for it in files], fields))
        self.staged[view] = files
        return view

    def write(self, sql: str, partition_by: Sequence[str] = (), *, file_count: int | None = None) -> list[str]:
        """Write a query's rows to the staging folder, and return their files' paths in ``folder``."""
        self._get_ready(sql)
        subfolder = self.new_subfolder()
        with self._client.running() as spark:
            rows = spark.sql(sql)
            if file_count:
                rows = rows.repartition(file_count)
            elif partition_by:
                rows = rows.repartition(*partition_by)
            rows.write.partitionBy(*partition_by).parquet(for_spark(f"{self.folder.location}/{subfolder}"))
        files = sorted(file.path for file in self.folder.walk(_NOT_DATA, [f"{subfolder}/"]))
        if not files and self.fetch(f"SELECT 1 FROM ({sql}) AS _rows LIMIT 1"):
            raise SourceError(
                f"What '{self._client.conn_id}' wrote to {self.folder.location} can't be seen from this worker. "
                "Keep the lakehouse where both reach it under the same path."
            )
        return files

    def new_subfolder(self) -> str:
        assert self.staging, "A preview writes nothing."
        return f"{self.staging}/{next(self._numbers)}"

    def lazy_view(self, fields: Sequence[Field], make: Callable[[], str]) -> str:
        """Return a view that Spark hears of only when a statement names it. Its query is made only when one reads it."""
        view = f"_refresh_{next(self._numbers)}"
        self._undefined[view], self._unread[view] = fields, make
        return view

    def rows_sent(self, rows: pa.Table, fields: Sequence[Field]) -> str:
        """Return a query for rows that go to Spark with the request, and through no file."""
        schema = ", ".join(f"{name(it.name)} {it.type}" for it in fields)
        with self._client.running() as spark:
            spark.createDataFrame(rows, schema).createTempView(view := f"_refresh_{next(self._numbers)}")
        return f"SELECT * FROM {view}"

    def rows_of(self, paths: Sequence[str], fields: Sequence[Field]) -> str:
        """Return a query for the rows of Parquet files."""
        return self.rows_of_groups([(paths, {})] if paths else [], fields)

    def rows_of_groups(self, groups: Sequence[tuple[Sequence[str], Mapping[str, str]]], fields: Sequence[Field]) -> str:
        """Return a query for groups of Parquet files, each with expressions for the columns that aren't in its files."""
        if not groups:
            return no_rows(fields, DIALECT)
        with self._client.running() as spark:
            frames = [_frame(spark, paths, fields, given) for paths, given in groups]
            while len(frames) > 1:  # In pairs, since a long chain of unions overflows a server's stack.
                frames = [
                    reduce(lambda one, other: one.union(other), frames[at : at + 2]) for at in range(0, len(frames), 2)
                ]
            frames[0].createTempView(view := f"_refresh_{next(self._numbers)}")
        return f"SELECT * FROM {view}"

    def _define(self, view: str, sql: str) -> None:
        with self._client.running() as spark:
            spark.sql(sql).createOrReplaceTempView(view)

    def _get_ready(self, sql: str) -> None:
        for view in _VIEW.findall(sql):
            if view in self._unread:
                self._get_ready(query := self._unread[view]())
                self._define(view, query)
                del self._unread[view]
                self._undefined.pop(view, None)


def _frame(spark: Any, paths: Sequence[str], fields: Sequence[Field], given: Mapping[str, str]) -> Any:
    values = {**{it.name: "NULL" for it in fields if it.type == "VOID"}, **given}
    schema = ", ".join(f"{name(it.name)} {it.type}" for it in fields if it.name not in values) or "_row INT"
    outputs = [
        f"CAST({values[it.name]} AS {it.type}) AS {name(it.name)}" if it.name in values else name(it.name)
        for it in fields
    ]
    patterns = [re.sub(r"[*?\[\]{}\\]", r"\\\g<0>", for_spark(path)) for path in paths]
    return spark.read.schema(schema).parquet(*patterns).selectExpr(*outputs)


def _type_of(found: Any) -> types.Type:
    """Read a type from Spark's JSON."""
    if isinstance(found, str):
        is_text = found.startswith(("char", "varchar"))
        return types.STRING if is_text else types.Type(_KINDS.get(found, found))
    if found["type"] == "struct":
        return types.struct((field["name"], _type_of(field["type"])) for field in found["fields"])
    parts = (_type_of(found[part]) for part in ("elementType", "keyType", "valueType") if part in found)
    return types.Type(found["type"], parts=tuple(parts))
