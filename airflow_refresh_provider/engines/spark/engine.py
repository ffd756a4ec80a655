"""A lakehouse's transaction and workspace, with Spark in the roles that touch rows."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from functools import cache

from airflow_refresh_provider.engines.delta.log import SIDE_FOLDER, DeltaLog
from airflow_refresh_provider.engines.delta.publishing import Publisher
from airflow_refresh_provider.engines.delta.snapshot import Snapshot
from airflow_refresh_provider.engines.delta.target import DeltaTarget
from airflow_refresh_provider.engines.delta.upkeep import SCRATCH
from airflow_refresh_provider.engines.duckdb.duck import Duck
from airflow_refresh_provider.engines.environment import Environment
from airflow_refresh_provider.engines.protocols import Name, Reader, Transaction
from airflow_refresh_provider.engines.relaying import RelayedReader
from airflow_refresh_provider.engines.spark.client import Client
from airflow_refresh_provider.engines.spark.compute import SparkCompute
from airflow_refresh_provider.engines.spark.handover import Handover
from airflow_refresh_provider.engines.spark.stars import names_metadata
from airflow_refresh_provider.engines.spark.states import SparkStates
from airflow_refresh_provider.engines.spark.tables import SparkReader
from airflow_refresh_provider.engines.spark.workbench import workbench
from airflow_refresh_provider.engines.spark.writer import SparkWriter
from airflow_refresh_provider.errors import OutOfStep, QueryError
from airflow_refresh_provider.model.pipeline import Pipeline
from airflow_refresh_provider.model.source import Source


@contextmanager
def transaction(
    here: Transaction, local: Publisher, environment: Environment
) -> Iterator[tuple[Transaction, SparkWriter]]:
    """``here`` is the worker's own, which still opens files and foreign tables."""
    duck, pipeline, target = local.duck, local.pipeline, local.target
    with _compute(duck, pipeline, environment, target.side_path(SCRATCH)) as compute:
        sources = _Sources(compute, duck, pipeline, environment, here.workspace.rows, local.warnings)
        states = SparkStates(compute, duck, target)
        writer = SparkWriter(
            duck,
            pipeline,
            target,
            local.ledgers,
            local.retention,
            local.warnings,
            workbench(compute),
            local.follow_only,
            local.check_types,
            compute,
            states,
        )

        def reader(source: Source) -> Reader:
            return (
                RelayedReader(here.reader(source), sources.handed_over)
                if _is_opened_here(source)
                else sources.of_table(source)
            )

        workspace = replace(here.workspace, compute=compute, rows=sources.rows)
        there = here._replace(workspace=workspace, reader=reader, writer=writer)
        try:
            yield there, writer
        except (QueryError, OutOfStep, FileNotFoundError):
            if writer.target.has_moved_on():  # That refresh has removed our staged files.
                raise target.lost_race() from None
            raise
        finally:
            _remove_scratch(target, of_others=writer.has_committed)


@contextmanager
def _compute(duck: Duck, pipeline: Pipeline, environment: Environment, scratch: str) -> Iterator[SparkCompute]:
    client = Client(environment.connection_of(pipeline.options.compute or ""), duck.cancellation)
    with closing(client), duck.cancellation.interrupting(client.interrupt):
        yield SparkCompute(client, DeltaLog(pipeline.target, environment).folder, scratch)


def _is_opened_here(source: Source) -> bool:
    """Spark would read files by other rules, and has no way into a foreign snapshot."""
    return bool(source.files or source.catalog)


class _Sources:
    def __init__(
        self,
        compute: SparkCompute,
        duck: Duck,
        pipeline: Pipeline,
        environment: Environment,
        rows_here: Callable[[Source], Name],
        warnings: list[str],
    ) -> None:
        self._rows_here = rows_here
        self.of_table = cache(lambda source: SparkReader(compute, duck, Snapshot(source, environment)))
        self.handed_over = cache(Handover(compute, duck, names_metadata(pipeline), warnings).view_of)

    def rows(self, source: Source) -> Name:
        return self.handed_over(self._rows_here(source)) if _is_opened_here(source) else self.of_table(source).rows()


def _remove_scratch(target: DeltaTarget, *, of_others: bool) -> None:
    """After a commit, no refresh that began earlier can commit any more, be it alive or killed."""
    folder, own = target.log.folder, target.side_path(SCRATCH)
    with suppress(OSError):  # The next commit tries again.
        for path in [f"{SIDE_FOLDER}/{it}" for it in folder.names(SIDE_FOLDER) if it.endswith(SCRATCH)]:
            if path == own or (of_others and path < own):
                folder.remove_all(path)
