"""Flows that aggregate a stream: new rows are added to the totals that the table keeps, and its rows are made from those."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cache

from airflow_refresh_provider.engines.abilities import ReadsTarget
from airflow_refresh_provider.engines.protocols import Name
from airflow_refresh_provider.errors import FULL_REFRESH, HistoryLost, NewRowsMisfit, OutOfStep, StreamBroken
from airflow_refresh_provider.incremental.changes import Changes
from airflow_refresh_provider.incremental.rules.stage import Stage, stand_in
from airflow_refresh_provider.incremental.stream_view import StreamMaintenance, StreamView
from airflow_refresh_provider.model.pipeline import Reference
from airflow_refresh_provider.model.source import Source
from airflow_refresh_provider.refresh.attempt import Attempt
from airflow_refresh_provider.refresh.decision import Decision, Step
from airflow_refresh_provider.refresh.flows.append import appending
from airflow_refresh_provider.refresh.flows.kept_totals import TotalsStore, erase_state
from airflow_refresh_provider.refresh.flows.totals_layout import PlannedFlow, lay_out, plan_flow
from airflow_refresh_provider.refresh.flows.uniting import by_name, judged_columns, united, with_nulls_for
from airflow_refresh_provider.refresh.flows.work import Work, patching_the_difference, replacing
from airflow_refresh_provider.refresh.shaping import RowRules, Shaped, shape

_OTHER_COLUMNS = "its totals have other columns"


def carry_out(attempt: Attempt, decision: Decision) -> Work:
    flows = [_planned(attempt, step) for step in decision.steps]
    stores: dict[Stage, TotalsStore] = {
        stage: TotalsStore(attempt, stage, layout) for stage, layout in lay_out(attempt, flows).items()
    }
    if decision.method == "incremental":
        if not all(store.is_as_kept for store in stores.values()) and not _only_has_distinct_rows(flows, stores):
            raise OutOfStep(_OTHER_COLUMNS)
        if not all(flow.view.states <= attempt.patcher.cache.names() for flow in flows):
            raise OutOfStep("its cache wasn't kept")
    runs = [_take_batch(attempt, flow, stores) for flow in flows]
    totals = tuple(store.layout.wanted for store in stores.values())
    for kept in attempt.situation.continued.totals if attempt.situation.continued else ():
        if kept.state not in {it.state for it in totals}:
            erase_state(attempt, kept)
    if decision.method == "recompute":
        return _rewritten(attempt, flows, stores)._replace(totals=totals)
    return _patched(attempt, flows, runs)._replace(totals=totals)


def _planned(attempt: Attempt, step: Step) -> PlannedFlow:
    sources, is_new = attempt.sources_of(step.flow), step.reads == "all rows"

    @cache
    def new_rows(source: Source) -> Name:
        read = step.changes[source].new_rows
        assert callable(read), "The decision has refused a source that can't be streamed."
        return attempt.journal.reads(source, read(), are_new=True)

    def rows(reference: Reference) -> Name:
        is_batch = reference.stream and (reference.source.files or not is_new)
        return new_rows(reference.source) if is_batch else sources.all_rows(reference)

    try:
        return plan_flow(attempt, step.flow, rows, is_new=is_new)
    except HistoryLost as error:
        raise StreamBroken(f"{error}. {FULL_REFRESH}.") from None


def _only_has_distinct_rows(flows: Sequence[PlannedFlow], stores: Mapping[Stage, TotalsStore]) -> bool:
    """Whether the rows are the keys, and all of those stay. Then a new column or type needs no rewrite, which would stop a stream below."""
    for view in (flow.view for flow in flows):
        origins = [view.result.origin(column) for column in view.columns]
        if view.states or not all(stage in stores and column in stage.keys for stage, column in origins):
            return False
    layouts = (store.layout for store in stores.values())
    return all(kept and set(kept.columns) <= set(origins.values()) for _, kept, origins in layouts)


def _maintenance(attempt: Attempt, view: StreamView, stores: Mapping[Stage, TotalsStore]) -> StreamMaintenance:
    return StreamMaintenance(attempt.bench, attempt.patcher.cache, view, lambda stage: stores[stage].rows())


def _take_batch(attempt: Attempt, flow: PlannedFlow, stores: Mapping[Stage, TotalsStore]) -> StreamMaintenance:
    run = _maintenance(attempt, flow.view, stores)
    for stage in flow.view.totals:
        store = stores[stage]
        if store.layout.kept is None:
            store.start()
            continue
        if not store.is_as_kept:
            store.rearrange(store.layout.kept)
        store.rows()  # A state that is lost stops the refresh even if this batch has nothing for it.
        if changes := run.take_batch(stage):
            store.patch(changes)
    return run


def rows_from_totals(attempt: Attempt, flows: Sequence[PlannedFlow], stores: Mapping[Stage, TotalsStore]) -> Shaped:
    """Return all of the table's rows, and build its cache anew."""
    results = []
    for view in (flow.view for flow in flows):
        (run := _maintenance(attempt, view, stores)).build(view.result)
        results.append(view.as_written(run.rows(view.result)))
    return _shaped(attempt, flows, results)


def _rewritten(attempt: Attempt, flows: Sequence[PlannedFlow], stores: Mapping[Stage, TotalsStore]) -> Work:
    rows = rows_from_totals(attempt, flows, stores)
    if stored := _rows_to_patch(attempt, flows, new := attempt.situation.target.as_stored(rows.sql)):
        return Work(patching_the_difference(attempt.bench, new, stored), rows.violations)
    return Work(replacing(attempt.situation, rows.sql, rows.total), rows.violations)


def _rows_to_patch(attempt: Attempt, flows: Sequence[PlannedFlow], new: str) -> str | None:
    """Return a query for the target's rows, unless it takes a ``Replace``: for other columns, or to sweep the cache."""
    situation, writer, compute = attempt.situation, attempt.transaction.writer, attempt.compute
    if situation.why_rewrite or situation.setback or not situation.checkpoint or not isinstance(writer, ReadsTarget):
        return None
    has_other_caches = attempt.patcher.cache.names().difference(*(flow.view.states for flow in flows))
    if has_other_caches or compute.describe(new) != situation.target.fields():
        return None
    [(shown,)] = compute.fetch(f"SELECT count(*) FROM ({writer.stored_rows()}) AS _stored")
    return writer.stored_rows() if shown == situation.checkpoint.rows else None  # A row policy may hide some.


def _patched(attempt: Attempt, flows: Sequence[PlannedFlow], runs: Sequence[StreamMaintenance]) -> Work:
    changes = [run.advance(flow.view.result, (), lambda source: ()) for flow, run in zip(flows, runs, strict=True)]

    def rows_with(sign: int) -> Shaped:
        results = [_changed_rows(flow.view, found, sign) for flow, found in zip(flows, changes, strict=True)]
        return _shaped(attempt, flows, results)

    new, target = rows_with(1), attempt.situation.target
    if any(found and found.deleted for found in changes):
        if not set(attempt.compute.describe(target.as_stored(new.sql))) <= set(target.fields()):
            raise OutOfStep(_OTHER_COLUMNS)
        return Work(patching_the_difference(attempt.bench, new.sql, rows_with(-1).sql), new.violations)
    try:
        return appending(attempt, new)
    except NewRowsMisfit:
        raise OutOfStep(_OTHER_COLUMNS) from None


def _changed_rows(view: StreamView, changes: Changes | None, sign: int) -> str:
    nothing = f"SELECT * FROM {stand_in(view.result.types)} AS _none WHERE FALSE"
    return view.as_written(f"({changes.rows(view.columns, sign) if changes else nothing})")


def _shaped(attempt: Attempt, flows: Sequence[PlannedFlow], results: Sequence[str]) -> Shaped:
    """Return the flows' rows together, in the declared columns and past the expectations."""
    compute, rules = attempt.compute, RowRules.of(attempt.pipeline)
    judged = judged_columns(attempt.pipeline, (field for flow in flows for field in flow.view.fields))
    parts = [
        shape(compute, rules, by_name(compute, rules, it.flow, with_nulls_for(compute, sql, judged)))
        for it, sql in zip(flows, results, strict=True)
    ]
    return united(compute, rules.table, parts, attempt.situation.target.as_stored)
