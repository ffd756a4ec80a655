"""A view's stages in its engine, and which sources' changes it can take one way or another."""

from __future__ import annotations

from collections.abc import Callable, Collection

from airflow_refresh_provider.engines.protocols import Capabilities, Name, Obstacle, Workspace
from airflow_refresh_provider.incremental.appends.analysis import policy_obstacle, view_obstacle
from airflow_refresh_provider.incremental.rules.stage import NotMaintainable
from airflow_refresh_provider.incremental.view import View
from airflow_refresh_provider.model.pipeline import Pipeline, Reference
from airflow_refresh_provider.model.source import Source
from airflow_refresh_provider.refresh.shaping import bind


def stages_of(
    pipeline: Pipeline, workspace: Workspace, capabilities: Capabilities, rows: Callable[[Reference], Name]
) -> View | Obstacle:
    if workspace.bench is None:
        return Obstacle("its system can't tell which rows were deleted")
    if why := policy_obstacle(pipeline, ()):
        return Obstacle(why)
    sources = {}

    def noted(reference: Reference) -> Name:
        sources[name := rows(reference)] = reference.source
        return name

    sql = bind(workspace.compute, pipeline.query, pipeline.dialect, noted)
    try:
        return View(workspace.bench, sql, sources, keeps_type_sizes=capabilities.keeps_type_sizes)
    except NotMaintainable as obstacle:
        return Obstacle(str(obstacle))


def stages_obstacle(pipeline: Pipeline, view: View | Obstacle, changed: Collection[Source]) -> str | None:
    """Why the stages can't take the changes of these sources."""
    return policy_obstacle(pipeline, changed) or (view.why if isinstance(view, Obstacle) else view.obstacle(changed))


def query_obstacle(pipeline: Pipeline, view: View | Obstacle, source: Source, capabilities: Capabilities) -> str | None:
    """Why the view is recomputed whenever this source changes, even if it only gets new rows."""
    appends = view_obstacle(pipeline, [source])
    return appends and stages_obstacle(pipeline, view, [source]) if capabilities.patches else appends
