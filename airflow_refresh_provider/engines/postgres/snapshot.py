"""Beginning a refresh's transaction, and what its snapshot shows of the sources."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass

from airflow_refresh_provider.engines.postgres import tracking
from airflow_refresh_provider.engines.postgres.compute import PostgresCompute
from airflow_refresh_provider.engines.postgres.consumer import Claim, Consumer
from airflow_refresh_provider.engines.postgres.database import Database
from airflow_refresh_provider.engines.postgres.log import log_format
from airflow_refresh_provider.engines.postgres.neighbours import check_subscribers
from airflow_refresh_provider.engines.postgres.relations import (
    LOCKABLE_KINDS,
    Resolved,
    find_lockable,
    has_row_security,
    resolve,
)
from airflow_refresh_provider.engines.postgres.target import PostgresTarget
from airflow_refresh_provider.engines.postgres.target_table import is_ours
from airflow_refresh_provider.engines.postgres.tracking import LogTotals
from airflow_refresh_provider.errors import Conflict, InvalidValue, QueryError
from airflow_refresh_provider.incremental.appends.analysis import followed_sources, policy_obstacle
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
    """Claims must be committed before the snapshot. They nearly always are, so look first, and begin again if not."""
    database, found = compute.database, _take_snapshot(compute, pipeline, consumer, target)
    # Another pipeline's target is no user's table, so a chain needs no command. Yet AUTO alone installs no log.
    may_track = pipeline.streams or pipeline.must_be_maintainable or consumer.log_format
    untracked_targets = [
        source
        for source in _wanted(pipeline, consumer)
        if may_track and (it := found.resolved.get(source.key)) and not it.head.seal and is_ours(database, it.head.oid)
    ]
    if not untracked_targets and consumer.is_registered(found.followed):
        return found
    database.fetch("ROLLBACK")
    for source in untracked_targets:
        with suppress(QueryError, InvalidValue):
            if not log_format(database):
                check_subscribers(database)
            tracking.carry_out(database, tracking.plan_track(database, [source]))
    resolved = _resolve_all(database, _tables(pipeline.sources))
    for source in _followed(
        database, _wanted(pipeline, consumer), resolved, tracking.read_logs(database, resolved.values())
    ):
        consumer.register(resolved[source.key], compute.cancellation, wait=source in pipeline.streams)
    return _take_snapshot(compute, pipeline, consumer, target)


def _take_snapshot(
    compute: PostgresCompute, pipeline: Pipeline, consumer: Consumer, target: PostgresTarget
) -> SourcesInSnapshot:
    database, sources = compute.database, _tables(pipeline.sources)
    lockable = find_lockable(database, sources)
    while True:
        database.begin("ISOLATION LEVEL REPEATABLE READ")
        # TRUNCATE and a rename swap would show our snapshot an empty table, so hold them off before taking it.
        if lockable:
            database.fetch(f"LOCK TABLE {', '.join(lockable.values())} IN ACCESS SHARE MODE")
        if target.try_lock():
            break
        # Waiting here would leave us with a snapshot from before the other refresh's commit.
        database.fetch("ROLLBACK")
        target.wait_for_lock()
    snapshot = database.value("SELECT pg_current_snapshot()::text")
    resolved = _resolve_all(database, sources)
    if {it.head.oid for it in resolved.values() if it.head.kind in LOCKABLE_KINDS} != lockable.keys():
        raise Conflict("A source was replaced as the refresh began.")
    logs = tracking.read_logs(database, resolved.values(), is_installed=True) if consumer.log_format else {}
    followed = {
        resolved[source.key].head.oid for source in _followed(database, _wanted(pipeline, consumer), resolved, logs)
    }
    return SourcesInSnapshot(
        compute, consumer, snapshot, resolved, logs, followed, consumer.claims(lock=True), pipeline
    )


def _tables(sources: Iterable[Source]) -> list[Source]:
    return [source for source in sources if source.kind == "table"]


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


def _wanted(pipeline: Pipeline, consumer: Consumer) -> list[Source]:
    """The sources whose changes the pipeline may have a use for."""
    if pipeline.streams or consumer.log_format == 1:
        return _tables(followed_sources(pipeline))
    return [source for source in _tables(pipeline.sources) if not policy_obstacle(pipeline, [source])]


def _followed(
    database: Database, wanted: list[Source], resolved: dict[str, Resolved], logs: dict[int, LogTotals]
) -> list[Source]:
    """Those of them whose rows the log can capture."""
    return [
        source
        for source in wanted
        if resolved[source.key].head.oid in logs and not has_row_security(database, resolved[source.key])
    ]
