"""How a view is maintained, or what stands in the way. Nothing is written, and no row is read."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from airflow_refresh_provider.engines.cancellation import Cancellation
from airflow_refresh_provider.engines.protocols import Engine, Workspace
from airflow_refresh_provider.errors import InvalidValue
from airflow_refresh_provider.incremental.appends.analysis import view_obstacle
from airflow_refresh_provider.incremental.rules.stage import Stage
from airflow_refresh_provider.incremental.rules.table import Table
from airflow_refresh_provider.incremental.view import View
from airflow_refresh_provider.model.pipeline import Pipeline
from airflow_refresh_provider.model.source import Source
from airflow_refresh_provider.refresh.stages import stages_obstacle, stages_of


def explain(pipeline: Pipeline, engine: Engine, cancellation: Cancellation) -> dict[str, Any]:
    if pipeline.kind != "materialized_view":
        raise InvalidValue(f"{pipeline.name} is a streaming table, which takes in only what is new to it.")
    with cancellation.timing(), engine.workspace(cancellation) as any_workspace:
        workspace = any_workspace.of(pipeline) if any_workspace.of else any_workspace
        view = stages_of(pipeline, workspace, engine.capabilities, lambda reference: workspace.rows(reference.source))

        def verdict(source: Source) -> dict[str, str | None]:
            why = stages_obstacle(pipeline, view, [source])
            takes = "all changes" if why is None else "nothing"
            if why and engine.capabilities.appends and not view_obstacle(pipeline, [source]):
                takes = "inserts"
            if takes != "nothing" and (
                own := "is a function" if source.kind == "unknown" else workspace.obstacle(source)
            ):
                takes, why = "nothing", f"{source.name} {own}"
            return {"source": source.name, "incremental_for": takes, "obstacle": why}

        return {
            "name": pipeline.name,
            "policy": pipeline.policy.upper().replace("_", " "),
            "sources": [verdict(source) for source in pipeline.sources],
            "stages": list(_outline(view.result)) if isinstance(view, View) else [],
            "missing_indexes": _missing_indexes(view, workspace) if isinstance(view, View) else [],
        }


def _outline(stage: Stage, depth: int = 0) -> Iterator[str]:
    """From the result down to the sources, without the steps that only pass rows on."""
    if stage.title:
        yield f"{'  ' * depth}{stage.title}{' (stored)' * stage.is_stored}"
    for source in stage.inputs.values():
        yield from _outline(source, depth + bool(stage.title))


def _missing_indexes(view: View, workspace: Workspace) -> list[str]:
    statements = []
    for looked_in, columns in (lookup for stage in view.stages for lookup in stage.lookups()):
        by_table: dict[Table, list[str]] = {}
        for origin, column in map(looked_in.origin, columns):
            if isinstance(origin, Table):
                by_table.setdefault(origin, []).append(origin.column_names[column])
        statements += [workspace.missing_index(table.source, names) for table, names in by_table.items()]
    return sorted(set(filter(None, statements)))
