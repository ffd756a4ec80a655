"""Beginning a refresh's transaction, and what its snapshot shows of the sources."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass

from airflow_refresh_provider.engines.postgres import tracking
from airflow_refresh_provider.engines.postgres.compute import PostgresCompute
from airflow_refresh_provider.engines.postgres.consumer import Claim, Consumer
from airflow_refresh_provider.engines.postgres.database import Database
from airflow_refresh_provider.engines.postgres.log import log_format
from airflow_refresh_provider.engines.postgres.neighbours import check_subscribers
from airflow_refresh_provider.engines.postgres.relations import Resolved, has_row_security, resolve
from airflow_refresh_provider.engines.postgres.target import PostgresTarget, is_ours
from airflow_refresh_provider.engines.postgres.tracking import LogTotals
from airflow_refresh_provider.errors import Conflict, InvalidValue, QueryError
from airflow_refresh_provider.incremental.analysis import followed_sources
from airflow_refresh_provider.model.pipeline import Pipeline, Reference
from airflow_refresh_provider.model.source import Source
from airflow_refresh_provider.sql.quoting import quote_name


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
    claims: dict[int, Claim]
    pipeline: Pipeline

    def query(self) -> str:
        """The pipeline's query over the tables themselves."""
        dialect = self.pipeline.dialect

        def relation(reference: Reference) -> str:
            source = reference.source
            return source.location or quote_name(*self.resolved[source.key].head.parts, dialect=dialect)

        return self.compute.translate(self.pipeline.query.render(relation), dialect)


def begin_snapshot(
    compute: PostgresCompute, pipeline: Pipeline, consumer: Consumer, target: PostgresTarget
) -> SourcesInSnapshot:
    database = compute.database
    sources = [source for source in pipeline.sources if source.kind == "table"]
    before, followed = _resolve_all(database, sources), set()
    for source in followed_sources(pipeline):
        if source.kind == "table" and _follow(compute, consumer, source, before[source.key], pipeline.streams):
            followed.add(before[source.key].head.oid)
    lockable = [found.head.sql for found in before.values() if found.head.kind in ("r", "p", "v")]
    while True:
        database.begin("ISOLATION LEVEL REPEATABLE READ")
        # TRUNCATE and a rename swap would show our snapshot an empty table, so hold them off before taking it.
        if lockable:
            database.fetch(f"LOCK TABLE {', '.join(lockable)} IN ACCESS SHARE MODE")
        if target.try_lock():
            break
        # Waiting here would leave us with a snapshot from before the other refresh's commit.
        database.fetch("ROLLBACK")
        target.wait_for_lock()
    snapshot = database.value("SELECT pg_current_snapshot()::text")
    resolved = _resolve_all(database, sources)
    if any(resolved[key].head.oid != found.head.oid for key, found in before.items()):
        raise Conflict("A source was replaced as the refresh began.")
    logs = tracking.read_logs(database, resolved.values())
    return SourcesInSnapshot(
        compute, consumer, snapshot, resolved, logs, followed, consumer.claims(lock=True), pipeline
    )


def _resolve_all(database: Database, sources: list[Source]) -> dict[str, Resolved]:
    resolved = {}
    with database.transaction(keep=False):
        database.fetch("SET LOCAL jit = off")
        found_by_key = resolve(database, sources)
    for key, found in found_by_key.items():
        if not isinstance(found, Resolved):
            raise found
        resolved[key] = found
    return resolved


def _follow(
    compute: PostgresCompute, consumer: Consumer, source: Source, resolved: Resolved, streams: list[Source]
) -> bool:
    """Have the table's new rows captured from now on, and return whether they can be."""
    database = compute.database
    if source in streams and not resolved.head.seal and is_ours(database, resolved.head.oid):
        # Another pipeline's target is no user's table, so a chain of streams needs no command.
        with suppress(QueryError, InvalidValue):
            if not log_format(database):
                check_subscribers(database)
            tracking.carry_out(database, tracking.plan_track(database, [source]))
        resolved = _resolve_all(database, [source])[source.key]
    if resolved.head.oid not in tracking.read_logs(database, [resolved]) or has_row_security(database, resolved):
        return False
    consumer.register(resolved, compute.cancellation, wait=source in streams)
    return True
