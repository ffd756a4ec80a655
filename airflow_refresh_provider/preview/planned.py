"""A refresh's attempt as it would be once the pipelines upstream have run, with stand-ins for what they would write."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

from airflow_refresh_provider.engines.abilities import KeepsCharColumns, Previews, RunsOnServer
from airflow_refresh_provider.engines.cancellation import Cancellation
from airflow_refresh_provider.engines.protocols import (
    Change,
    Compute,
    Dependencies,
    Engine,
    KnownColumns,
    Name,
    Reader,
    Since,
    Workspace,
)
from airflow_refresh_provider.incremental.workbench import Workbench
from airflow_refresh_provider.model.pipeline import Pipeline
from airflow_refresh_provider.model.source import Source
from airflow_refresh_provider.refresh.attempt import Attempt, situation_in
from airflow_refresh_provider.sql.char_columns import CharColumns
from airflow_refresh_provider.sql.fields import Field
from airflow_refresh_provider.sql.quoting import quote_name
from airflow_refresh_provider.sql.spark.types import type_in

_PLACEHOLDER = re.compile(r"""(?:\bONLY\s+)?["`\[]?(_refresh_planned_\d+)["`\]]?""", re.IGNORECASE)
# PostgreSQL samples only real tables, and a sample has the same columns.
_SAMPLE = re.compile(r"\bTABLESAMPLE\s+\w+\s*\([^()]*\)(\s*REPEATABLE\s*\([^()]*\))?", re.IGNORECASE)


class PlannedTable(NamedTuple):
    """The target of a pipeline upstream, as its next refresh would leave it."""

    fields: list[Field]
    dialect: str
    """Of the fields' types."""
    exists: bool
    has_other_columns: bool
    is_rewritten: bool


@contextmanager
def previewing(pipeline: Pipeline, engine: Engine, cancellation: Cancellation) -> Iterator[Attempt]:
    begin = engine.preview if isinstance(engine, Previews) else engine.transaction
    with cancellation.timing(), begin(pipeline, cancellation) as transaction:
        yield Attempt(situation_in(transaction, pipeline, engine.capabilities), transaction, is_preview=True)


class PlannedAttempt(Attempt):
    """``tables`` are by the names under which the pipeline reads them."""

    def __init__(self, real: Attempt, tables: Mapping[str, PlannedTable]) -> None:
        self._real, self._tables = real.transaction, tables
        self._compute = _ComputeWithStandIns(real.compute)
        self._stand_ins = {name: self._compute.stand_in(it) for name, it in tables.items() if it.has_other_columns}
        transaction = real.transaction._replace(workspace=Workspace(self._compute, self._rows), reader=self._reader)
        if self._stand_ins:  # A server can't examine a query over columns that it doesn't have yet.
            stored = Dependencies(real.situation.checkpoint.dependencies if real.situation.checkpoint else "")
            transaction = transaction._replace(dependencies=lambda sql: stored)
        super().__init__(real.situation, transaction, is_preview=True, can_read_rows=not self._stand_ins)

    @property
    def bench(self) -> Workbench:
        return super().bench._replace(describe=self._compute.describe)

    def _rows(self, source: Source) -> Name:
        return self._stand_ins.get(source.name) or self._real.workspace.rows(source)

    def _reader(self, source: Source) -> Reader:
        if (table := self._tables.get(source.name)) is None:
            return self._real.reader(source)
        real = self._real.reader(source) if table.exists else None
        is_rewritten = table.is_rewritten and not self.pipeline.follows_all_changes
        return _PlannedReader(real, self._stand_ins.get(source.name), is_rewritten)


@dataclass
class _PlannedReader:
    real: Reader | None
    stand_in: Name | None
    is_rewritten: bool

    def recognizes(self, position: str) -> bool:
        return self.real is not None and self.real.recognizes(position)

    def rows(self) -> Name:
        return self.stand_in or (self.real.rows() if self.real else ())

    def compare(self, since: Since) -> Change:
        if self.real is None:
            return Change("lost", None, "is yet to be made", self.rows)
        change = self.real.compare(since)
        if self.is_rewritten and since.first and change.kind != "lost":
            return change._replace(kind="rewritten", reason="is to be rebuilt, which may rewrite rows", blocking=())
        if self.stand_in and change.kind in ("none", "appended"):
            return change._replace(kind="altered", reason="is to change its columns", signed_rows=None)
        return change


class _ComputeWithStandIns:
    """A compute that describes queries over tables that don't exist yet."""

    def __init__(self, compute: Compute) -> None:
        self._compute, self._subqueries = compute, dict[str, str]()
        self._planned: dict[str, list[Field]] = {}
        self.dialect = compute.dialect
        self.char_columns = compute.char_columns if isinstance(compute, KeepsCharColumns) else CharColumns(pads=False)

    def translate(self, sql: str, dialect: str, known: KnownColumns | None = None) -> str:
        return self._compute.translate(sql, dialect, {**self._planned, **(known or {})})

    def fetch(self, sql: str) -> list[tuple[Any, ...]]:
        return self._compute.fetch(sql)

    def stage(self, sql: str) -> str:
        return self._compute.stage(sql)

    def server_version(self) -> str:
        return self._compute.server_version() if isinstance(self._compute, RunsOnServer) else ""

    def stand_in(self, table: PlannedTable) -> Name:
        fields = [it._replace(type=type_in(self.dialect, it.type, table.dialect)) for it in table.fields]
        columns = (
            f"{f'CAST(NULL AS {type_})' if type_ else 'NULL'} AS {quote_name(name, dialect=self.dialect)}"
            for name, type_ in fields
        )
        placeholder = f"_refresh_planned_{len(self._subqueries)}"
        self._subqueries[placeholder] = f"(SELECT {', '.join(columns)})"
        self._planned[placeholder] = fields
        return (placeholder,)

    def describe(self, sql: str) -> list[Field]:
        if self._subqueries:
            sql = _SAMPLE.sub("", sql)
        return self._compute.describe(_PLACEHOLDER.sub(lambda found: self._subqueries.get(found[1], found[0]), sql))
