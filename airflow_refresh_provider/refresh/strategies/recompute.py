"""Run the whole query, and replace the target's rows."""

from __future__ import annotations

from sqlglot.errors import SqlglotError

from airflow_refresh_provider.engines.protocols import Obstacle
from airflow_refresh_provider.incremental.aggregation import Aggregation
from airflow_refresh_provider.incremental.analysis import NotBatchable, followed_sources, is_grouped
from airflow_refresh_provider.refresh.plan import Refresh, SourceChanges, Work
from airflow_refresh_provider.refresh.shaping import bind, shape
from airflow_refresh_provider.refresh.strategies.maintain import aggregation_of, through_state
from airflow_refresh_provider.sql.parsing import parse_to_rewrite


def recompute(refresh: Refresh, changes: SourceChanges) -> Work:
    """If a later refresh could build on partial aggregates of these sources, the result is made through them."""
    pipeline = refresh.pipeline
    sql = bind(refresh.compute, pipeline.query, pipeline.dialect, refresh.all_rows)
    could_grow = [source for source, change in changes.items() if not isinstance(change.new_rows, Obstacle)]
    if set(could_grow) & set(followed_sources(pipeline)) and (aggregation := _aggregation(refresh, sql)):
        return through_state(refresh, "recompute", aggregation, aggregation.partial)
    rows = shape(refresh.compute, pipeline, sql)
    return Work("recompute", refresh.replace_with(rows), rows.violations)


def _aggregation(refresh: Refresh, sql: str) -> Aggregation | None:
    try:
        tree = parse_to_rewrite(sql, refresh.compute.dialect)
        return aggregation_of(refresh, tree) if is_grouped(tree) else None
    except (NotBatchable, SqlglotError):
        return None
