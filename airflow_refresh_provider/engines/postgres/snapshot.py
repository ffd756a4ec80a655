"""Beginning a refresh's transaction, and what its snapshot shows of the sources."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass

from airflow_refresh_provider.engines.postgres import tracking
from airflow_refresh_provider.engines.postgres.compute import PostgresCompute
from airflow_refresh_provider.engines.postgres.consumer import Claim, Consumer
from airflow_refresh_provider.engines.postgres.coverage import read_readers
from airflow_refresh_provider.engines.postgres.database import Database, TooSlow
from airflow_refresh_provider.engines.postgres.locks import try_lock, wait_for_lock
from airflow_refresh_provider.engines.postgres.log import log_format
from airflow_refresh_provider.engines.postgres.neighbours import check_subscribers
from airflow_refresh_provider.engines.postgres.relations import (
    LOCKABLE_KINDS,
    ResolvedSource,
    find_lockable,
    has_row_security,
    resolve,
)
from airflow_refresh_provider.engines.postgres.target_table import is_ours
from airflow_refresh_provider.engines.postgres.tracking import LogTotals
from airflow_refresh_provider.errors import Conflict, InvalidValue, QueryError, RefreshError
from airflow_refresh_provider.incremental.appends.analysis import policy_obstacle
from airflow_refresh_provider.model.pipeline import Pipeline, Reference
from airflow_refresh_provider.model.source import Source
from airflow_refresh_provider.sql.quoting import quote_name


@dataclass(frozen=True)
class SourcesInSnapshot:
    compute: PostgresCompute
    consumer: Consumer
    snapshot: str
    resolved: dict[str, ResolvedSource]
    """By ``Source.key``."""
    logs: dict[int, LogTotals]
    """By table, for those that are tracked."""
    followed: set[int]
    """The tables whose new rows are captured for this pipeline."""
    claims: dict[int, Claim]
    pipeline: Pipeline
    exported: Callable[[], str] | None = None
    """For a pipeline that runs elsewhere, a query over all that it reads here."""

    def query(self) -> str:
        """The pipeline's query over the tables themselves."""
        if self.exported:
            return self.exported()
        dialect = self.pipeline.dialect

        def relation(reference: Reference) -> str:
            source = reference.source
            return source.location or quote_name(*self.resolved[source.key].head.parts, dialect=dialect)

        queries = [query for flow in self.pipeline.all_flows if not flow.once for query in flow.queries]
        sql = [self.compute.translate(query.render(relation), dialect) for query in queries]
        return sql[0] if len(sql) == 1 else " UNION ALL ".join(f"SELECT 1 FROM ({it}) AS _flow" for it in sql)

    def move_claims(self, wanted: Collection[Source] | None) -> None:
        """To this snapshot. If it is known whose changes are ``wanted``, the other claims become idle."""
        tables = (
            None if wanted is None else [self.resolved[it.key].head.oid for it in wanted if it.key in self.resolved]
        )
        if self.followed:
            self.consumer.advance(sorted(self.followed), self.snapshot, tables)
        self.consumer.end_claims(self.claims.keys() - self.followed)

    def trim_log(self, *targets: int) -> list[str]:
        """After the commit. Gives warnings."""
        database = self.compute.database
        if not (found := self.consumer.log_format):
            return []
        try:
            sealed = {it.base for source in self.resolved.values() for it in source.relations if it.seal}
            tracking.tidy(database, {*targets, *sealed, *self.claims})
            if found == 1:
                return []
            tracking.forget_untracked(database)
            return [reader.warning for reader in read_readers(database, sealed) if reader.warning]
        except RefreshError as error:  # The next refresh tidies again.
            return [f"Couldn't trim the trigger log: {error}"]


def begin_snapshot(
    compute: PostgresCompute, pipeline: Pipeline, consumer: Consumer, sources: Iterable[Source]
) -> SourcesInSnapshot:
    """Claims must be committed before the snapshot. They nearly always are, so look first, and begin again if not."""
    database, tables = compute.database, [source for source in sources if source.kind == "table"]
    found = _take_snapshot(compute, pipeline, consumer, tables)
    # Another pipeline's target is no user's table, so a chain needs no command. Yet AUTO alone installs no log.
    may_track = pipeline.kind == "streaming_table" or pipeline.must_be_maintainable or consumer.log_format
    untracked_targets = [
        source
        for source in _wanted(pipeline, consumer, tables)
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
    resolved = _resolve_all(database, pipeline, tables)
    logs = tracking.read_logs(database, resolved.values())
    for source in _followed(database, _wanted(pipeline, consumer, tables), resolved, logs):
        consumer.register(resolved[source.key], compute.cancellation, wait=source in pipeline.streams)
    return _take_snapshot(compute, pipeline, consumer, tables)


def _take_snapshot(
    compute: PostgresCompute, pipeline: Pipeline, consumer: Consumer, tables: list[Source]
) -> SourcesInSnapshot:
    database, lockable = compute.database, find_lockable(compute.database, tables)
    while True:
        database.begin("ISOLATION LEVEL REPEATABLE READ")
        if _try_to_hold(database, lockable.values()) and try_lock(database, consumer.target):
            break
        # Waiting here would leave us with a snapshot from before the other refresh's commit.
        database.fetch("ROLLBACK")
        compute.cancellation.check()
        for table in lockable.values():
            with database.transaction():
                database.fetch(f"LOCK TABLE {table} IN ACCESS SHARE MODE")
        wait_for_lock(database, consumer.target)
    snapshot = database.value("SELECT pg_current_snapshot()::text")
    resolved = _resolve_all(database, pipeline, tables)
    if {it.head.oid for it in resolved.values() if it.head.kind in LOCKABLE_KINDS} != lockable.keys():
        raise Conflict("A source was replaced as the refresh began.")
    logs = tracking.read_logs(database, resolved.values(), is_installed=True) if consumer.log_format else {}
    followed = {
        resolved[it.key].head.oid for it in _followed(database, _wanted(pipeline, consumer, tables), resolved, logs)
    }
    return SourcesInSnapshot(
        compute, consumer, snapshot, resolved, logs, followed, consumer.claims(lock=True), pipeline
    )


def _try_to_hold(database: Database, tables: Collection[str]) -> bool:
    """Against TRUNCATE and a rename swap, which would show our snapshot an empty table.

    Waiting for one table while holding another could make a migration fail with a deadlock.
    """
    try:
        if tables:
            database.fetch(f"LOCK TABLE {', '.join(tables)} IN ACCESS SHARE MODE NOWAIT")
    except TooSlow:
        return False
    return True


def _resolve_all(database: Database, pipeline: Pipeline, tables: list[Source]) -> dict[str, ResolvedSource]:
    resolved, needed = {}, {source.key for source in pipeline.lasting_sources}
    with database.transaction(keep=False):
        database.fetch("SET LOCAL jit = off")
        found_by_key = resolve(database, tables)
    for key, found in found_by_key.items():
        if isinstance(found, ResolvedSource):
            resolved[key] = found
        elif key in needed:
            raise found
    return resolved


def _wanted(pipeline: Pipeline, consumer: Consumer, tables: list[Source]) -> list[Source]:
    """The sources whose changes the pipeline may have a use for."""
    if consumer.obstacle:
        return []
    if not pipeline.takes_deletes:
        return [source for source in pipeline.streams if source in tables]
    [flow] = pipeline.all_flows
    return [it for it in pipeline.lasting_sources if it in tables and not policy_obstacle(pipeline, flow, [it])]


def _followed(
    database: Database, wanted: list[Source], resolved: dict[str, ResolvedSource], logs: dict[int, LogTotals]
) -> list[Source]:
    """Those of them whose rows the log can capture."""
    return [
        source
        for source in wanted
        if resolved[source.key].head.oid in logs and not has_row_security(database, resolved[source.key])
    ]
