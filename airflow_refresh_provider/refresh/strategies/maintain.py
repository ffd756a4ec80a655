"""Bring a view up to date from the rows that were appended to its sources."""

from __future__ import annotations

from sqlglot import exp

from airflow_refresh_provider.engines.protocols import Change, Obstacle
from airflow_refresh_provider.errors import HistoryLost
from airflow_refresh_provider.incremental.aggregation import Aggregation
from airflow_refresh_provider.incremental.analysis import NotBatchable, is_grouped, view_obstacle
from airflow_refresh_provider.model.pipeline import Pipeline
from airflow_refresh_provider.model.source import Source
from airflow_refresh_provider.refresh.outcome import Method
from airflow_refresh_provider.refresh.plan import Refresh, SourceChanges, Work, describe_changes
from airflow_refresh_provider.refresh.shaping import shape
from airflow_refresh_provider.refresh.strategies.append import append_rows, batch_of

MOST_GROUPS = 1_000_000


def maintain(refresh: Refresh, changes: SourceChanges) -> Work | Obstacle:
    changed = {source: change for source, change in changes.items() if change.kind != "none"}
    if why := _obstacle(refresh.pipeline, changed):
        return Obstacle(why)
    try:
        batch = batch_of(refresh, changed, lambda reference: reference.source in changed)
        if not is_grouped(tree := batch.grouped_rows()):
            return append_rows(refresh, batch)
        aggregation = aggregation_of(refresh, tree)
    except (NotBatchable, HistoryLost) as obstacle:
        return Obstacle(str(obstacle))
    if (state := refresh.target.state()) is None:
        return Obstacle(f"no partial aggregates were kept, as for more than {MOST_GROUPS:,} groups")
    if refresh.previous and refresh.previous.began_in_format_1 and not aggregation.can_merge(state):
        return Obstacle("its partial aggregates are those of an earlier release")
    return through_state(refresh, "incremental", aggregation, aggregation.merged(state))


def _obstacle(pipeline: Pipeline, changed: SourceChanges) -> str | None:
    if rewritten := {source: it for source, it in changed.items() if it.kind in ("rewritten", "altered", "unknown")}:
        return describe_changes(rewritten)
    if why := view_obstacle(pipeline, changed):
        return why
    for source, change in changed.items():
        if change.kind == "lost":
            return f"{source.name} {change.reason}"
        if why := source_obstacle(source, change):
            return why
    return None


def source_obstacle(source: Source, change: Change) -> str | None:
    return f"{source.name} {change.new_rows.why}" if isinstance(change.new_rows, Obstacle) else None


def aggregation_of(refresh: Refresh, query: exp.Expr) -> Aggregation:
    compute = refresh.compute
    return Aggregation(query, compute.dialect, compute.describe, keeps_type_sizes=refresh.capabilities.keeps_type_sizes)


def through_state(refresh: Refresh, method: Method, aggregation: Aggregation, partial_aggregates: str) -> Work:
    """Stage the partial aggregates, to store them and to make the view's rows from them."""
    compute = refresh.compute
    state = compute.stage(partial_aggregates)
    [(groups,)] = compute.fetch(f"SELECT count(*) FROM {state}")
    rows = shape(compute, refresh.pipeline, aggregation.result(state))
    return Work(method, refresh.replace_with(rows, state if groups <= MOST_GROUPS else None), rows.violations)
