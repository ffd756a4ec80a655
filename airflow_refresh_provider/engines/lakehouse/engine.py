"""The lakehouse's roles, put together around one in-memory DuckDB."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache, partial

from airflow_refresh_provider.engines.cancellation import Cancellation
from airflow_refresh_provider.engines.delta.publishing import Publisher
from airflow_refresh_provider.engines.delta.reader import DeltaReader
from airflow_refresh_provider.engines.delta.snapshot import Snapshot
from airflow_refresh_provider.engines.delta.states import DeltaStates
from airflow_refresh_provider.engines.delta.target import DeltaTarget
from airflow_refresh_provider.engines.delta.writer import DeltaWriter
from airflow_refresh_provider.engines.duckdb.compute import DuckCompute
from airflow_refresh_provider.engines.duckdb.duck import Duck, open_duck
from airflow_refresh_provider.engines.duckdb.workbench import workbench
from airflow_refresh_provider.engines.environment import Environment
from airflow_refresh_provider.engines.exports.claims import release
from airflow_refresh_provider.engines.exports.tables import ForeignTables, check_types, described
from airflow_refresh_provider.engines.files.readers import FileSnapshot, FileStream
from airflow_refresh_provider.engines.protocols import (
    Capabilities,
    Name,
    Reader,
    Transaction,
    Workspace,
)
from airflow_refresh_provider.model.pipeline import Pipeline
from airflow_refresh_provider.model.source import Source


class Lakehouse:
    capabilities = Capabilities(appends=True, recognizes_sources=True, notices_edits=True)

    def __init__(self, environment: Environment) -> None:
        self._environment = environment

    @contextmanager
    def transaction(self, pipeline: Pipeline, cancellation: Cancellation) -> Iterator[Transaction]:
        with open_duck(self._environment, cancellation) as duck, ExitStack() as stack:
            foreign = ForeignTables(duck, self._environment, pipeline, stack)
            target, warnings = DeltaTarget(pipeline, self._environment), list[str]()
            claimed, target.catalogs = target.catalogs, foreign.catalogs
            snapshots = _Snapshots(duck, self._environment, warnings, target.attachment, bool(pipeline.options.compute))
            file_readers: list[FileStream | FileSnapshot] = []

            def rows(source: Source) -> Name:
                return foreign.reader(source).rows() if source.catalog else snapshots.rows(source)

            def reader(source: Source) -> Reader:
                if source.catalog:
                    return foreign.reader(source)
                if source.files is None:
                    return snapshots.of_table(source)
                if source in pipeline.streams:
                    choice = pipeline.options.moved_source
                    file_readers.append(FileStream(snapshots.of_files(source), choice))
                else:
                    file_readers.append(files := snapshots.of_files(source))
                    files.keeps_types = pipeline.cdc is not None
                return file_readers[-1]

            def ledgers() -> dict[str, bytes]:
                return {name: data for files in file_readers for name, data in files.ledgers_to_store().items()}

            compute, states = DuckCompute(duck, warnings), DeltaStates(duck, target)
            writer = DeltaWriter(
                duck,
                pipeline,
                target,
                ledgers,
                self._environment.retention,
                warnings,
                workbench(duck, compute),
                foreign.follow_only,
                partial(check_types, self._environment, pipeline),
                states,
            )
            here = Transaction(
                _RescuingWorkspace(compute, rows, snapshots.rescued),
                reader,
                writer,
                warnings,
                foreign.dependencies if foreign.catalogs else None,
            )
            publisher: Publisher = writer
            if pipeline.options.compute:
                from airflow_refresh_provider.engines.spark import engine as spark

                here, publisher = stack.enter_context(spark.transaction(here, writer, self._environment))
            yield here
            warnings += foreign.acknowledge(has_committed=publisher.has_committed)
            if publisher.has_committed:
                warnings += release(pipeline.target, set(claimed) - set(foreign.catalogs), self._environment)

    @contextmanager
    def workspace(self, cancellation: Cancellation) -> Iterator[Workspace]:
        with open_duck(self._environment, cancellation) as duck:
            warnings: list[str] = []
            yield Workspace(
                DuckCompute(duck, warnings), _Snapshots(duck, self._environment, warnings, lambda name: None).rows
            )


@dataclass
class _RescuingWorkspace(Workspace):
    rescued: Callable[[], dict[str, int]]


class _Snapshots:
    """Opens each source once, so that all of a query's references to it see the same rows."""

    def __init__(
        self,
        duck: Duck,
        environment: Environment,
        warnings: list[str],
        stored: Callable[[str], bytes | None],
        are_for_spark: bool = False,
    ) -> None:
        self.of_table = cache(lambda source: DeltaReader(duck, Snapshot(source, environment)))
        self._open_files = partial(
            FileSnapshot, duck, environment=environment, stored=stored, warnings=warnings, is_for_spark=are_for_spark
        )
        self._files: dict[Source, FileSnapshot] = {}
        self._environment, self._described = environment, cache(partial(described, duck, environment))

    def of_files(self, source: Source) -> FileSnapshot:
        if source not in self._files:
            self._files[source] = self._open_files(source)
        return self._files[source]

    def rescued(self) -> dict[str, int]:
        counts = Counter[str]()
        for source, files in self._files.items():
            if source.files and source.files.rescued_column:
                counts[source.files.rescued_column] += files.rescued
        return dict(counts)

    def rows(self, source: Source) -> Name:
        if source.catalog:
            return self._described(source, source.catalog)
        return self.of_files(source).rows() if source.files else self.of_table(source).rows()
