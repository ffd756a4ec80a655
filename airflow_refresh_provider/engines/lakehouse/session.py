"""A refresh on the lakehouse. Results are staged in DuckDB, which spills to disk, and written in one Delta commit."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Literal, NamedTuple

import pyarrow as pa
import sqlglot
from sqlglot import exp

from airflow_refresh_provider.engines.base import Change, Environment, Field, Session, Target
from airflow_refresh_provider.engines.cancellation import Cancellation
from airflow_refresh_provider.engines.lakehouse import upkeep
from airflow_refresh_provider.engines.lakehouse.duck import DIALECT, Duck, name, open_duck
from airflow_refresh_provider.engines.lakehouse.file_rows import METADATA
from airflow_refresh_provider.engines.lakehouse.ingest import Ingest
from airflow_refresh_provider.engines.lakehouse.snapshot import Snapshot
from airflow_refresh_provider.engines.lakehouse.target import DeltaTarget
from airflow_refresh_provider.errors import InvalidValue, QueryError, did_you_mean
from airflow_refresh_provider.model.pipeline import Pipeline
from airflow_refresh_provider.model.source import Source
from airflow_refresh_provider.sql import spark
from airflow_refresh_provider.sql.tokens import SPARK_DIALECTS
from airflow_refresh_provider.sql.translation import translate

_STORED_AS = {
    "HUGEINT": "BIGINT",
    "UHUGEINT": "DECIMAL(38,0)",
    "UBIGINT": "DECIMAL(20,0)",
    "UINTEGER": "BIGINT",
    "USMALLINT": "INTEGER",
    "UTINYINT": "SMALLINT",
    "TIMESTAMP_S": "TIMESTAMP",
    "TIMESTAMP_MS": "TIMESTAMP",
    "TIMESTAMP_NS": "TIMESTAMP",
    "UUID": "VARCHAR",
    "JSON": "VARCHAR",
    '"NULL"': "VARCHAR",
}
_TYPE_WORD = r'(?<![\w"])({})(?=$|[\[,)])'
_STATE = "state.arrow"


class _Write(NamedTuple):
    sql: str
    mode: Literal["append", "overwrite"]
    total_rows: int


class Lakehouse:
    def __init__(self, environment: Environment) -> None:
        self._environment = environment

    @contextmanager
    def session(self, pipeline: Pipeline | None, cancellation: Cancellation) -> Iterator[Session]:
        with open_duck(self._environment, cancellation) as duck:
            yield _Session(duck, self._environment, pipeline)

    def reader(self, cancellation: Cancellation) -> AbstractContextManager[Session]:
        return self.session(None, cancellation)


class _Session:
    dialect = DIALECT

    def __init__(self, duck: Duck, environment: Environment, pipeline: Pipeline | None) -> None:
        self.warnings: list[str] = []
        self._duck, self._environment = duck, environment
        self._snapshots: dict[str, Snapshot] = {}
        self._relations: dict[tuple[str, str | None], str] = {}
        self._write: _Write | None = None
        self._ingests: dict[Source, Ingest] = {}
        self._file_views: set[str] = set()
        self._has_target = pipeline is not None
        if pipeline:
            self._pipeline, self._target = pipeline, DeltaTarget(pipeline, environment)

    def target(self) -> Target:
        return self._target.describe()

    def target_fields(self) -> list[Field]:
        snapshot = self._target.snapshot
        return self.fields(f"FROM {self._duck.register(snapshot.schema.empty_table())}") if snapshot else []

    def _snapshot(self, source: Source) -> Snapshot:
        if source.key not in self._snapshots:
            self._snapshots[source.key] = Snapshot(source, self._environment)
        return self._snapshots[source.key]

    def change(self, source: Source, since: str | None, *, stream: bool) -> Change:
        return (
            self._ingest(source).change(since, stream=stream) if source.files else self._snapshot(source).change(since)
        )

    def _ingest(self, source: Source) -> Ingest:
        if source not in self._ingests:
            stored = self._target.attachment if self._has_target else lambda _: None
            self._ingests[source] = Ingest(source, self._environment, stored, self.warnings)
        return self._ingests[source]

    def relation(self, source: Source, *, stream: bool) -> tuple[str, ...]:
        if source.files:
            view = self._ingest(source).relation(self._duck)
            self._file_views.add(view)
            return (view,)
        if (source.key, None) not in self._relations:
            self._relations[source.key, None] = self._snapshot(source).all_rows(self._duck)
        return (self._relations[source.key, None],)

    def new_rows(self, source: Source, since: str) -> tuple[str, ...]:
        if source.files:
            return self.relation(source, stream=True)
        if (source.key, since) not in self._relations:
            self._relations[source.key, since] = self._snapshot(source).new_rows(self._duck, since)
        return (self._relations[source.key, since],)

    def translate(self, sql: str, dialect: str) -> str:
        def adjust(tree: exp.Expr) -> exp.Expr:
            spark.hide_from_stars(tree, METADATA, self._file_views)
            return spark.keep_spark_meaning(tree) if dialect in SPARK_DIALECTS else tree

        if dialect == DIALECT and self._file_views:
            return adjust(sqlglot.parse_one(sql, read=DIALECT)).sql(DIALECT)
        translated = translate(sql, dialect, DIALECT, adjust)
        for macro, body in spark.MACROS.items():
            if f"{macro}(" in translated.lower():
                self._duck.fetch(f"CREATE MACRO IF NOT EXISTS {macro}{body}")
        return translated

    def fields(self, sql: str) -> list[Field]:
        return self._duck.fields(sql)

    def fetch(self, sql: str) -> list[tuple[Any, ...]]:
        # Through Arrow, since DuckDB needs pytz to hand over a timestamp itself.
        return list(zip(*(column.to_pylist() for column in self._duck.arrow(sql).columns), strict=True))

    def stage(self, sql: str) -> str:
        return self._duck.table(sql)

    def replace(self, sql: str, rows: int, *, compare: bool) -> bool:
        sql = self._storable(sql)
        if compare and self._holds(sql, rows):
            return False
        self._write = _Write(sql, "overwrite", rows)
        return True

    def append(self, sql: str, rows: int) -> None:
        snapshot, record = self._target.snapshot, self._target.record
        if snapshot and snapshot.metadata.partition_columns != self._partition_columns(sql):
            raise InvalidValue(
                f"PARTITIONED BY of {self._pipeline.name} changed. Run a full refresh to lay it out anew."
            )
        self._write = _Write(self._storable(sql), "append", rows + (record.rows if record else 0))

    def _storable(self, sql: str) -> str:
        columns = []
        for field in self.fields(sql):
            if unfit := re.search(_TYPE_WORD.format("INTERVAL|TIME|TIME WITH TIME ZONE|BIT|VARIANT"), field.type):
                raise QueryError(
                    f"Delta has no {unfit[1]} type for the column '{field.name}'. Cast it to a string or a number."
                )
            type_ = re.sub(_TYPE_WORD.format("|".join(_STORED_AS)), lambda found: _STORED_AS[found[1]], field.type)
            columns.append(
                f"CAST({name(field.name)} AS {'VARCHAR' if type_.startswith('ENUM') else type_}) AS {name(field.name)}"
            )
        return f"SELECT {', '.join(columns)} FROM ({sql})"

    def _partition_columns(self, sql: str) -> list[str]:
        if not self._pipeline.partitioned_by:
            return []
        names = {field.name.lower(): field.name for field in self.fields(sql)}
        for column in self._pipeline.partitioned_by:
            if column.lower() not in names:
                raise InvalidValue(
                    f"PARTITIONED BY names '{column}', which the query doesn't give.{did_you_mean(column, names)}"
                )
        return [names[column.lower()] for column in self._pipeline.partitioned_by]

    def _holds(self, sql: str, rows: int) -> bool:
        """Whether the target has exactly these rows. The cheapest way to say no comes first."""
        snapshot, record = self._target.snapshot, self._target.record
        if (
            not snapshot
            or not record
            or record.rows != rows
            or not self._target.has_layout(self._partition_columns(sql))
        ):
            return False
        if (fields := self.fields(sql)) != self.target_fields():
            return False
        old = snapshot.all_rows(self._duck)
        total = f"SELECT sum(hash({', '.join(name(field.name) for field in fields)})) FROM"
        if not self._duck.fetch(f"SELECT ({total} ({sql})) IS NOT DISTINCT FROM ({total} {old})")[0][0]:
            return False
        return not self._duck.fetch(f"FROM (({sql}) EXCEPT ALL FROM {old}) LIMIT 1")

    def state(self) -> str | None:
        data = self._target.attachment(_STATE)
        return self._duck.register(pa.ipc.open_stream(data).read_all()) if data else None

    def keep_state(self, staged: str | None) -> None:
        if staged is None:
            self._target.attachments.pop(_STATE, None)
            return
        rows, sink = self._duck.arrow(f"FROM {staged}"), pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, rows.schema, options=pa.ipc.IpcWriteOptions(compression="lz4")) as writer:
            writer.write_table(rows)
        self._target.attach(_STATE, sink.getvalue().to_pybytes())

    def commit(self, checkpoint: str) -> None:
        target, write = self._target, self._write
        for ingest in self._ingests.values():
            if ledger := ingest.ledger():
                target.attach(ingest.ledger_name, ledger)
        if write:
            partitions = self._partition_columns(write.sql)
            rows = self._duck.batches(write.sql)
        elif target.snapshot and target.record:  # An empty append commits the checkpoint alone.
            write, partitions = _Write("", "append", target.record.rows), target.snapshot.metadata.partition_columns
            rows = pa.RecordBatchReader.from_batches(target.snapshot.schema, [])
        else:
            raise QueryError(f"Nothing was written to {self._pipeline.name}, so it can't take a checkpoint.")
        table = target.commit(rows, write.mode, write.total_rows, checkpoint, partitions, self._duck.cancellation)
        try:
            upkeep.describe_table(table, self._pipeline)
            appended = write.mode == "append"
            upkeep.keep_up(table, target, self._environment.retention, appended=appended)
        except Exception as error:  # The refresh is committed, and the next round does the same work.
            self.warnings.append(f"Upkeep of {self._pipeline.name} failed: {error}")
