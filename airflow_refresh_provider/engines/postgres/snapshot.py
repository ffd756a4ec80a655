"""Beginning a refresh's transaction, and what its snapshot shows of the sources."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass

from airflow_refresh_provider.engines.postgres import tracking
from airflow_refresh_provider.engines.postgres.capture import Consumer
from airflow_refresh_provider.engines.postgres.compute import PostgresCompute
from airflow_refresh_provider.engines.postgres.database import Database
from airflow_refresh_provider.engines.postgres.log import log_format
from airflow_refresh_provider.engines.postgres.relations import Resolved, has_row_security, resolve, unsteady_function
from airflow_refresh_provider.engines.postgres.target import is_ours
from airflow_refresh_provider.engines.postgres.tracking import LogTotals
from airflow_refresh_provider.errors import Conflict, InvalidValue, QueryError
from airflow_refresh_provider.incremental.analysis import followed_sources
from airflow_refresh_provider.model.pipeline import Pipeline
from airflow_refresh_provider.model.source import Source


@dataclass(frozen=True)
class SourcesInSnapshot:
    compute: PostgresCompute
    consumer: Consumer
    snapshot: str
    resolved: dict[str, Resolved]
    """By ``Source.key``."""
    logs: dict[int, LogTotals]
    """By table, for those that are tracked."""
    followed: set[int]
    """The tables whose new rows are captured for this pipeline."""
    read_up_to: dict[int, str | None]
    """The snapshot from which the log has kept each table's rows for this pipeline."""
    unsteady_function: str | None
    """One that a view calls, and that may give another result over the same sources."""
    streams: list[Source]


def begin_snapshot(compute: PostgresCompute, pipeline: Pipeline, consumer: Consumer) -> SourcesInSnapshot:
    database = compute.database
    sources = [source for source in pipeline.sources if source.kind == "table"]
    before, followed = _resolve_all(database, sources), set()
    for source in followed_sources(pipeline):
        if source.kind == "table" and _follow(compute, consumer, source, before[source.key], pipeline.streams):
            followed.add(before[source.key].head.oid)
    database.fetch("BEGIN ISOLATION LEVEL REPEATABLE READ")
    # TRUNCATE and a rename swap would show our snapshot an empty table, so hold them off before taking it.
    if lockable := [found.head.sql for found in before.values() if found.head.kind in ("r", "p", "v")]:
        database.fetch(f"LOCK TABLE {', '.join(lockable)} IN ACCESS SHARE MODE")
    snapshot = database.value("SELECT pg_current_snapshot()::text")
    resolved = _resolve_all(database, sources)
    if any(resolved[key].head.oid != found.head.oid for key, found in before.items()):
        raise Conflict("A source was replaced as the refresh began.")
    return SourcesInSnapshot(
        compute,
        consumer,
        snapshot,
        resolved,
        tracking.read_logs(database, resolved.values()),
        followed,
        consumer.positions() if log_format(database) else {},
        None if pipeline.streams else unsteady_function(database, pipeline),
        pipeline.streams,
    )


def _resolve_all(database: Database, sources: list[Source]) -> dict[str, Resolved]:
    resolved = {}
    database.fetch("SET jit = off")
    for key, found in resolve(database, sources).items():
        if not isinstance(found, Resolved):
            raise found
        resolved[key] = found
    database.fetch("RESET jit")
    return resolved


def _follow(
    compute: PostgresCompute, consumer: Consumer, source: Source, resolved: Resolved, streams: list[Source]
) -> bool:
    """Have the table's new rows captured from now on, and return whether they can be."""
    database = compute.database
    if source in streams and not resolved.head.seal and is_ours(database, resolved.head.oid):
        # Another pipeline's target is no user's table, so a chain of streams needs no command.
        with suppress(QueryError, InvalidValue):
            tracking.carry_out(database, tracking.plan_track(database, [source]))
        resolved = _resolve_all(database, [source])[source.key]
    if resolved.head.oid not in tracking.read_logs(database, [resolved]) or has_row_security(database, resolved):
        return False
    consumer.register(resolved, compute.cancellation, wait=source in streams)
    return True
