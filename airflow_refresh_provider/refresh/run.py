"""One refresh from start to finish. The operator and ``apply`` both come here."""

from __future__ import annotations

import random
import time
import uuid

from msgspec.structs import replace

from airflow_refresh_provider.engines.cancellation import Cancellation
from airflow_refresh_provider.engines.protocols import Capabilities, Counts, Engine, Replace, Transaction
from airflow_refresh_provider.errors import Conflict, InvalidValue, NoFilesYet, OutOfStep
from airflow_refresh_provider.model.pipeline import Pipeline
from airflow_refresh_provider.refresh.checkpoint import Checkpoint, Costs
from airflow_refresh_provider.refresh.costs import Choice
from airflow_refresh_provider.refresh.history import check_reset, dropped_rows, is_corrected_stream
from airflow_refresh_provider.refresh.journal import Journal
from airflow_refresh_provider.refresh.moving import with_any_move
from airflow_refresh_provider.refresh.outcome import Outcome
from airflow_refresh_provider.refresh.plan import Plan, Refresh
from airflow_refresh_provider.refresh.streaming_tables import plan_stream
from airflow_refresh_provider.refresh.views import plan_view

_ATTEMPTS = 12
_MOST_SKIPPED = 1000
_STALE_CHECKPOINT = 86_400
_SAME_RESULT = "the result equals the target's contents"
_PLANNERS = {"materialized_view": plan_view, "streaming_table": plan_stream}
Setbacks = dict[str | None, OutOfStep]
"""By the checkpoint that each attempt began from. If another refresh has committed since, that may have been the cause."""


def refresh(
    pipeline: Pipeline,
    engine: Engine,
    *,
    full: bool = False,
    cancellation: Cancellation | None = None,
    journal: Journal | None = None,
) -> Outcome:
    cancellation = cancellation or Cancellation(pipeline.timeout)
    journal = journal or Journal()
    setbacks: Setbacks = {}
    with cancellation.timing():
        for attempt in range(_ATTEMPTS):
            try:
                with engine.transaction(pipeline, cancellation) as transaction:
                    begun = _begin(pipeline, engine.capabilities, transaction, full, journal, setbacks)
                    outcome = _carry_out(begun)
                journal.ended(pipeline, outcome)
                return outcome
            except OutOfStep as error:
                cancellation.check()
                cause: Exception = error
                setbacks[begun.target.checkpoint] = error
                journal.say(f"Starting again, to recompute: {error}.")
            except Conflict as conflict:
                cause = conflict
                journal.say(f"Starting again: {conflict}")
                time.sleep(random.uniform(0, 0.05 * attempt))
    raise Conflict(
        f"Gave up on {pipeline.name} after {_ATTEMPTS} tries. {cause} Refresh it again once that has stopped."
    )


def _begin(
    pipeline: Pipeline,
    capabilities: Capabilities,
    transaction: Transaction,
    full: bool,
    journal: Journal,
    setbacks: Setbacks,
) -> Refresh:
    journal.begins()
    target = transaction.writer.inspect()
    if target.exists and not target.ours and not pipeline.options.adopt:
        raise InvalidValue(
            f"{pipeline.name} exists and was not created by this provider, so it is left alone. Choose another name, "
            "or set the property 'refresh.adopt' = 'true' to replace its contents."
        )
    previous = Checkpoint.from_json(target.checkpoint) if target.checkpoint else None
    is_corrected = is_corrected_stream(pipeline, target, previous)
    if is_corrected and previous and target.corrected_rows:
        rows = target.corrected_rows()
        transaction.warnings.append(
            f"Someone else has changed rows of {pipeline.name}, which had {previous.rows:,} and has {rows:,}. That stays as it is."
        )
        previous, target = replace(previous, rows=rows), target._replace(edited=False)
    if target.exists:
        check_reset(pipeline, previous, full=full)
    journal.lap("opening")
    if (setback := setbacks.get(target.checkpoint)) and setback.of_state:
        transaction.warnings.append(f"{pipeline.name} is recomputed whenever a source changes, since {setback}.")
    choice = Choice(pipeline.policy, previous.costs if previous and previous.is_of(pipeline) else Costs())
    return Refresh(pipeline, capabilities, transaction, target, previous, full, journal, choice, setback, is_corrected)


def _carry_out(refresh: Refresh) -> Outcome:
    previous, warnings = refresh.previous, refresh.transaction.warnings
    try:
        plan = _PLANNERS[refresh.pipeline.kind](refresh)
    except NoFilesYet as error:
        if previous or len(refresh.pipeline.sources) > 1:  # Rows would be left standing, or others held back.
            raise
        return Outcome("no_change", str(error), None)
    if plan.work.method != "none":
        plan = plan._replace(work=plan.work._replace(violations=refresh.transaction.rescued() | plan.work.violations))
        plan = with_any_move(refresh, plan)
    refresh.journal.computed(plan.work.method, plan.reason, refresh.transaction.workspace)
    must_be_stored = refresh.is_corrected or refresh.target.has_old_seal
    if plan.work.method == "none" and previous and not must_be_stored and not _is_outdated(previous, plan):
        return Outcome("no_change", plan.reason, previous, warnings=warnings)
    if previous and previous.kind == "streaming_table" and refresh.starts_over and plan.work.write:
        warnings.append(dropped_rows(refresh.pipeline, previous, plan.work.write.rows))
    outcomes = []

    def make_checkpoint(counts: Counts | None) -> str:
        checkpoint = _checkpoint(refresh, plan, counts)
        outcomes.append(_outcome(plan, counts, checkpoint, warnings))
        return checkpoint.to_json()

    refresh.transaction.writer.commit(plan.work.write, make_checkpoint)
    return outcomes[-1]


def _is_outdated(checkpoint: Checkpoint, plan: Plan) -> bool:
    """Whether to store a checkpoint although no source changed."""
    if plan.skipped or checkpoint.is_from_format_1 or _keys(checkpoint) != _keys(plan):
        return True
    # Compaction moves a source's log on. Follow it now and then, before cleanup takes the commits in between.
    has_moved = (checkpoint.positions, checkpoint.flows) != (plan.positions, plan.flows)
    return has_moved and time.time() - checkpoint.at > _STALE_CHECKPOINT


def _keys(stored: Checkpoint | Plan) -> dict[str, set[str]]:
    return {flow: set(positions) for flow, positions in {"": stored.positions, **stored.flows}.items()}


def _rows_written(plan: Plan, counts: Counts | None) -> int:
    return plan.work.write.rows if plan.work.write and counts else 0


def _checkpoint(refresh: Refresh, plan: Plan, counts: Counts | None) -> Checkpoint:
    previous, work, written = refresh.previous, plan.work, _rows_written(plan, counts)
    rows_before, deleted = previous.rows if previous else 0, counts.deleted if counts else 0
    return Checkpoint(
        kind=refresh.pipeline.kind,
        fingerprint=refresh.pipeline.fingerprint,
        positions=plan.positions,
        flows=plan.flows,
        events=plan.events,
        dependencies=plan.dependencies,
        server=plan.server,
        life_id=previous.life_id if previous else uuid.uuid4().hex,
        data_id=previous.data_id if previous and counts is None else uuid.uuid4().hex,
        rows=work.write.rows if isinstance(work.write, Replace) else rows_before + written - deleted,
        rows_ever_written=written + (previous.rows_ever_written if previous else 0),
        at=time.time(),
        result=plan.result if counts else "no_change",
        violations=previous.violations if previous and work.method == "none" else work.violations,
        skipped=[*(previous.skipped if previous else ()), *plan.skipped][-_MOST_SKIPPED:],
        costs=refresh.choice.costs_after(work.method),
        began_in_format_1=bool(previous and previous.began_in_format_1) and not isinstance(work.write, Replace),
    )


def _outcome(plan: Plan, counts: Counts | None, checkpoint: Checkpoint, warnings: list[str]) -> Outcome:
    work, reason = plan.work, plan.reason
    if counts is None and work.method != "none":
        is_stream = checkpoint.kind == "streaming_table"
        reason = (
            f"{_SAME_RESULT}: the query gives no new rows"
            if is_stream and not work.write
            else f"{_SAME_RESULT} ({reason})"
        )
    inserted, deleted = counts or (0, 0)
    written = _rows_written(plan, counts)
    return Outcome(
        checkpoint.result, reason, checkpoint, work.method, written, inserted, deleted, work.violations, warnings
    )
