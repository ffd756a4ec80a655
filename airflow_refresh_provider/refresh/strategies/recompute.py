"""Run the whole query, and replace the target's rows."""

from __future__ import annotations

from sqlglot.errors import SqlglotError

from airflow_refresh_provider.engines.protocols import Obstacle
from airflow_refresh_provider.errors import BrokenExpectation, OutOfStep, QueryError
from airflow_refresh_provider.incremental.appends.aggregation import Aggregation
from airflow_refresh_provider.incremental.appends.analysis import NotBatchable, followed_sources, is_grouped
from airflow_refresh_provider.incremental.view import View
from airflow_refresh_provider.refresh.plan import Refresh, SourceChanges, Work
from airflow_refresh_provider.refresh.shaping import Shaped, bind, shape
from airflow_refresh_provider.refresh.stages import stages_obstacle
from airflow_refresh_provider.refresh.strategies.merge import aggregation_of, through_state
from airflow_refresh_provider.sql.parsing import parse_to_rewrite


def recompute(refresh: Refresh, changes: SourceChanges) -> Work:
    """If a later refresh could build on states, the result is made through them."""
    pipeline = refresh.pipeline
    readable = [source for source, change in changes.items() if not isinstance(change.new_rows, Obstacle)]
    maintained = [source for source in readable if not stages_obstacle(pipeline, refresh.view, [source])]
    if maintained and isinstance(view := refresh.view, View):
        refresh.transaction.follow_only(maintained)
        if view.states and not refresh.choice.spares_state:
            rows = _through_stages(refresh, view)
            return Work("recompute", refresh.replace_with(rows), rows.violations)
    else:
        refresh.transaction.follow_only(merged := set(readable) & set(followed_sources(pipeline)))
        if merged and (aggregation := _aggregation(refresh, _whole_query(refresh))):
            return through_state(refresh, "recompute", aggregation, aggregation.partial)
    rows = shape(refresh.compute, refresh.pipeline, _whole_query(refresh))
    return Work("recompute", refresh.replace_with(rows), rows.violations)


def _whole_query(refresh: Refresh) -> str:
    return bind(refresh.compute, refresh.pipeline.query, refresh.pipeline.dialect, refresh.all_rows)


def _through_stages(refresh: Refresh, view: View) -> Shaped:
    run = refresh.maintenance()
    try:
        refresh.choice.built(run.build(view.result))
        return shape(refresh.compute, refresh.pipeline, view.as_written(run.rows(view.result)))
    except BrokenExpectation:
        raise
    except QueryError as error:  # The query as it is written may spare itself the value that fails.
        raise OutOfStep(f"its state can't be built ({str(error).rstrip('.')})", of_state=True) from None


def _aggregation(refresh: Refresh, sql: str) -> Aggregation | None:
    try:
        tree = parse_to_rewrite(sql, refresh.compute.dialect)
        return aggregation_of(refresh, tree) if is_grouped(tree) else None
    except (NotBatchable, SqlglotError):
        return None
