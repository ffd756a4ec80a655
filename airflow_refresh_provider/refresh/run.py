"""One refresh from start to finish. The operator and ``apply`` both come here."""

from __future__ import annotations

import random
import time
import uuid

import sqlglot
from sqlglot import exp
from sqlglot.errors import SqlglotError

from airflow_refresh_provider.engines.base import Change, Engine, Session
from airflow_refresh_provider.engines.cancellation import Cancellation
from airflow_refresh_provider.errors import Conflict, HistoryLost, InvalidValue, NoFilesYet, SourceError
from airflow_refresh_provider.incremental.aggregation import Aggregation
from airflow_refresh_provider.incremental.analysis import NotBatchable, followed_sources, is_grouped, refuse_stream
from airflow_refresh_provider.model.pipeline import Pipeline
from airflow_refresh_provider.model.source import Source
from airflow_refresh_provider.refresh import plan as planning
from airflow_refresh_provider.refresh.binding import Batch, over_all_rows
from airflow_refresh_provider.refresh.checkpoint import Checkpoint, Outcome, Result
from airflow_refresh_provider.refresh.shaping import Rows, fit_to_target, shape

_ATTEMPTS = 12
_STALE_CHECKPOINT = 86_400
MOST_GROUPS = 1_000_000
SAME_RESULT = "the result equals the target's contents"


def refresh(
    pipeline: Pipeline, engine: Engine, *, full: bool = False, cancellation: Cancellation | None = None
) -> Outcome:
    cancellation = cancellation or Cancellation(pipeline.timeout)
    with cancellation.timing():
        for attempt in range(_ATTEMPTS):
            try:
                with engine.session(pipeline, cancellation) as session:
                    return _Refresh(session, pipeline, full).run()
            except NoFilesYet as error:
                if len(pipeline.sources) > 1:
                    raise
                return Outcome("no_change", str(error), None)
            except Conflict as conflict:
                cause = conflict
                time.sleep(random.uniform(0, 0.05 * attempt))
    raise Conflict(
        f"Gave up on {pipeline.name} after {_ATTEMPTS} tries. {cause} Refresh it again once that has stopped."
    )


class _Refresh:
    def __init__(self, session: Session, pipeline: Pipeline, full: bool) -> None:
        self._session, self._pipeline = session, pipeline
        self._is_stream = pipeline.kind == "streaming_table"
        target = session.target()
        planning.check_ownership(pipeline, target)
        self._previous = Checkpoint.from_json(target.checkpoint) if target.checkpoint else None
        self._rebuild = planning.reason_to_rebuild(pipeline, target, self._previous, full)
        self._may_cut_off = self._previous is not None and not full and not target.edited
        self._since = (
            planning.starting_versions(pipeline, self._previous) if self._previous and not self._rebuild else {}
        )
        self._changes = {source: self._change(source) for source in planning.versioned_sources(pipeline)}

    def _change(self, source: Source) -> Change:
        if source.kind == "unknown":
            return Change("unknown", None, "has no known version", "is a function")
        return self._session.change(source, self._since.get(source.key), stream=self._is_stream)

    def run(self) -> Outcome:
        if self._is_stream:
            planning.check_streams(self._changes)
        previous = self._previous
        if self._rebuild or previous is None:
            if not self._is_stream:
                planning.check_policy(self._pipeline, self._changes)
            return self._recompute(self._rebuild or "first load")
        if self._is_stream:
            plan = planning.plan_stream(self._pipeline, self._since, self._changes)
        else:
            plan = planning.plan_view(self._pipeline, self._changes)
        if plan.action == "skip":
            return self._skip(previous, plan.reason)
        if plan.action == "append":
            return self._append("appended", plan.reason, self._stream_batch(self._since))
        reason = plan.reason
        if plan.action == "increment":
            try:
                return self._increment(reason)
            except (NotBatchable, HistoryLost) as obstacle:
                reason = str(obstacle)
        if self._pipeline.policy == "incremental_strict":
            raise SourceError(
                f"{self._pipeline.name} is INCREMENTAL STRICT and would have to be recomputed: {reason}. "
                "Run a full refresh, or take STRICT away."
            )
        return self._recompute(reason)

    def _increment(self, reason: str) -> Outcome:
        session, pipeline = self._session, self._pipeline
        grown = {source for source, change in self._changes.items() if change.kind == "appended"}
        batch = Batch(
            session, pipeline.query, pipeline.dialect, lambda reference: reference.source in grown, self._since
        )
        if not is_grouped(tree := batch.grouped_rows()):
            return self._append("incremental", reason, batch.added_rows())
        aggregation = Aggregation(session, tree)
        if (state := session.state()) is None:
            raise NotBatchable(f"no partial aggregates were kept, as for more than {MOST_GROUPS:,} groups")
        return self._replace("incremental", reason, self._from_state(aggregation, aggregation.merged(state)))

    def _from_state(self, aggregation: Aggregation, partial: str) -> Rows:
        session = self._session
        state = session.stage(partial)
        session.keep_state(state if session.fetch(f"SELECT count(*) FROM {state}")[0][0] <= MOST_GROUPS else None)
        return shape(session, self._pipeline, aggregation.result(state))

    def _aggregation_for_later(self, sql: str) -> Aggregation | None:
        """A recompute goes through partial aggregates if a later refresh could build on them."""
        if self._is_stream or all(self._changes[source].no_new_rows for source in followed_sources(self._pipeline)):
            return None
        try:
            tree = sqlglot.parse_one(sql, read=self._session.dialect)
            return Aggregation(self._session, tree) if is_grouped(tree) else None
        except (NotBatchable, SqlglotError):
            return None

    def _skip(self, previous: Checkpoint, reason: str) -> Outcome:
        # Compaction moves a source's log on. Follow it now and then, before cleanup takes the commits in between.
        if time.time() - previous.at > _STALE_CHECKPOINT and self._versions() != previous.versions:
            return self._commit("no_change", reason, Rows("", 0, previous.violations), previous.rows)
        return Outcome("no_change", reason, previous, warnings=self._session.warnings)

    def _recompute(self, reason: str) -> Outcome:
        session, pipeline = self._session, self._pipeline
        if self._is_stream:
            self._stream_batch({})
        sql = over_all_rows(session, pipeline.query, pipeline.dialect)
        if aggregation := self._aggregation_for_later(sql):
            rows = self._from_state(aggregation, aggregation.partial)
        else:
            session.keep_state(None)
            rows = shape(session, pipeline, sql)
        first_batch = self._is_stream and self._previous is None
        return self._replace("appended" if first_batch else "recomputed", reason, rows)

    def _replace(self, result: Result, reason: str, rows: Rows) -> Outcome:
        if not self._session.replace(rows.sql, rows.total, compare=self._may_cut_off):
            result, reason = "no_change", f"{SAME_RESULT} ({reason})"
        return self._commit(result, reason, rows, rows.total)

    def _stream_batch(self, since: dict[str, str]) -> str:
        session, pipeline = self._session, self._pipeline
        try:
            batch = Batch(session, pipeline.query, pipeline.dialect, lambda reference: reference.stream, since)
            sql = batch.added_rows()
            # Only the engine knows whether a function that sqlglot doesn't is an aggregate.
            if batch.parse()[0].find(exp.Anonymous) and session.fetch(batch.without_new_rows()):
                raise NotBatchable("an aggregate")
        except NotBatchable as obstacle:
            raise InvalidValue(refuse_stream(str(obstacle))) from None
        except HistoryLost as error:
            raise SourceError(f"{error}. {planning.FULL_REFRESH}.") from None
        return sql

    def _append(self, result: Result, reason: str, sql: str) -> Outcome:
        session, before = self._session, self._previous.rows if self._previous else 0
        rows = shape(session, self._pipeline, sql)
        if rows.total == 0:
            return self._commit("no_change", f"{SAME_RESULT}: the query gives no new rows", rows, before)
        session.append(fit_to_target(session, self._pipeline, rows.sql), rows.total)
        return self._commit(result, reason, rows, before + rows.total)

    def _versions(self) -> dict[str, str]:
        current = {source.key: change.version for source, change in self._changes.items() if change.version is not None}
        # A stream that leaves the query keeps its position, or its rows would come twice when it returns.
        return {**self._since, **current} if self._is_stream else current

    def _commit(self, result: Result, reason: str, rows: Rows, target_rows: int) -> Outcome:
        previous, pipeline = self._previous, self._pipeline
        written = 0 if result == "no_change" else rows.total
        checkpoint = Checkpoint(
            kind=pipeline.kind,
            fingerprint=pipeline.fingerprint,
            versions=self._versions(),
            life_id=previous.life_id if previous else uuid.uuid4().hex,
            data_id=previous.data_id if previous and result == "no_change" else uuid.uuid4().hex,
            rows=target_rows,
            rows_ever_written=written + (previous.rows_ever_written if previous else 0),
            at=time.time(),
            result=result,
            violations=rows.violations,
        )
        self._session.commit(checkpoint.to_json())
        return Outcome(result, reason, checkpoint, written, rows.violations, self._session.warnings)
