"""A refresh in PostgreSQL: one REPEATABLE READ transaction, so positions and rows come from the same snapshot."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from airflow_refresh_provider.engines.cancellation import Cancellation
from airflow_refresh_provider.engines.environment import Environment
from airflow_refresh_provider.engines.postgres import advice
from airflow_refresh_provider.engines.postgres.compute import PostgresCompute, connect
from airflow_refresh_provider.engines.postgres.consumer import Consumer
from airflow_refresh_provider.engines.postgres.database import Database
from airflow_refresh_provider.engines.postgres.dependencies import find_dependencies
from airflow_refresh_provider.engines.postgres.reader import PostgresReader
from airflow_refresh_provider.engines.postgres.relations import resolve_one
from airflow_refresh_provider.engines.postgres.snapshot import begin_snapshot
from airflow_refresh_provider.engines.postgres.state_privacy import StatePrivacy
from airflow_refresh_provider.engines.postgres.states import PostgresStates
from airflow_refresh_provider.engines.postgres.target import PostgresTarget
from airflow_refresh_provider.engines.postgres.tracking import hide_copies
from airflow_refresh_provider.engines.postgres.workbench import workbench
from airflow_refresh_provider.engines.postgres.writer import PostgresWriter
from airflow_refresh_provider.engines.protocols import Capabilities, Transaction, Workspace
from airflow_refresh_provider.model.pipeline import Pipeline
from airflow_refresh_provider.model.source import Source


@dataclass
class _IndexedWorkspace(Workspace):
    database: Database

    def missing_index(self, source: Source, columns: list[str]) -> str | None:
        return advice.missing_index(self.database, source, columns)


class Postgres:
    capabilities = Capabilities(appends=True, recognizes_sources=True, notices_edits=True, keeps_type_sizes=False)

    def __init__(self, environment: Environment) -> None:
        self._environment = environment

    @contextmanager
    def transaction(self, pipeline: Pipeline, cancellation: Cancellation) -> Iterator[Transaction]:
        with connect(self._environment, cancellation) as database:
            compute, target = PostgresCompute(database, cancellation), PostgresTarget(database, pipeline, cancellation)
            most_bytes, warnings = self._environment.max_captured_size, hide_copies(database)
            privacy = StatePrivacy(database, pipeline, target, warnings)
            privacy.hide_stored()
            target.prepare()
            consumer = Consumer(database, target.sql, most_bytes, is_signed=pipeline.takes_deletes)
            sources = begin_snapshot(compute, pipeline, consumer, pipeline.sources)
            states = PostgresStates(compute, target)
            writer = PostgresWriter(compute, target, sources, states, privacy, warnings, workbench(compute))
            yield Transaction(
                _IndexedWorkspace(compute, lambda source: PostgresReader(sources, source).rows(), database),
                partial(PostgresReader, sources),
                writer,
                warnings,
                partial(find_dependencies, database, sources.resolved.values(), bool(pipeline.options.sources)),
            )

    @contextmanager
    def workspace(self, cancellation: Cancellation) -> Iterator[Workspace]:
        with connect(self._environment, cancellation) as database:
            database.begin("READ ONLY")
            compute = PostgresCompute(database, cancellation)
            yield Workspace(
                compute,
                lambda source: resolve_one(database, source).head.parts,
            )
