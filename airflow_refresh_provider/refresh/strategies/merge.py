"""Bring a view up to date from rows that were only appended, with no stages.

That is all that a simple view needs for them. It also serves what has no stages: a system that can't tell what was
deleted, and the partial aggregates that format 1 stored, which have no counts to subtract from.
"""

from __future__ import annotations

from sqlglot import exp

from airflow_refresh_provider.engines.protocols import Obstacle
from airflow_refresh_provider.errors import HistoryLost
from airflow_refresh_provider.incremental.appends.aggregation import Aggregation
from airflow_refresh_provider.incremental.appends.analysis import NotBatchable, is_grouped, view_obstacle
from airflow_refresh_provider.refresh.outcome import Method
from airflow_refresh_provider.refresh.plan import (
    NO_STATE,
    Refresh,
    SourceChanges,
    Work,
    describe_changes,
    source_obstacle,
)
from airflow_refresh_provider.refresh.shaping import shape
from airflow_refresh_provider.refresh.strategies.append import append_rows, batch_of


def merge(refresh: Refresh, changed: SourceChanges) -> Work | Obstacle:
    if rewritten := {source: it for source, it in changed.items() if it.kind in ("rewritten", "altered", "unknown")}:
        return Obstacle(describe_changes(rewritten))
    if why := view_obstacle(refresh.pipeline, changed):
        return Obstacle(why)
    for source, change in changed.items():
        if why := f"{source.name} {change.reason}" if change.kind == "lost" else source_obstacle(source, change):
            return Obstacle(why)
    try:
        batch = batch_of(refresh, changed, lambda reference: reference.source in changed)
        if not is_grouped(tree := batch.grouped_rows()):
            return append_rows(refresh, batch)
        if (state := refresh.target.state()) is None:
            return Obstacle(NO_STATE)
        aggregation = aggregation_of(refresh, tree)
    except (NotBatchable, HistoryLost) as obstacle:
        return Obstacle(str(obstacle))
    if refresh.previous and refresh.previous.began_in_format_1 and not aggregation.can_merge(state):
        return Obstacle("its partial aggregates are those of an earlier release")
    return through_state(refresh, "incremental", aggregation, aggregation.merged(state))


def aggregation_of(refresh: Refresh, query: exp.Expr) -> Aggregation:
    compute = refresh.compute
    return Aggregation(query, compute.dialect, compute.describe, keeps_type_sizes=refresh.capabilities.keeps_type_sizes)


def through_state(refresh: Refresh, method: Method, aggregation: Aggregation, partial_aggregates: str) -> Work:
    """Stage the partial aggregates, to store them and to make the view's rows from them."""
    state = refresh.compute.stage(partial_aggregates)
    rows = shape(refresh.compute, refresh.pipeline, aggregation.result(state))
    return Work(method, refresh.replace_with(rows, state), rows.violations)
