"""How a view is maintained or what stands in the way, and what its next refresh will do."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from airflow_refresh_provider.engines.abilities import AdvisesIndexes
from airflow_refresh_provider.engines.cancellation import Cancellation
from airflow_refresh_provider.engines.protocols import Engine, Workspace
from airflow_refresh_provider.errors import InvalidValue, RefreshError
from airflow_refresh_provider.incremental.rules.stage import Stage
from airflow_refresh_provider.incremental.rules.table import Table
from airflow_refresh_provider.incremental.view import View
from airflow_refresh_provider.model.pipeline import Pipeline
from airflow_refresh_provider.preview.planned import previewing
from airflow_refresh_provider.refresh.decide import decide
from airflow_refresh_provider.refresh.decide.views import reach_of
from airflow_refresh_provider.refresh.findings import ViewFindings
from airflow_refresh_provider.refresh.situation import Situation
from airflow_refresh_provider.refresh.survey import survey_view


def explain(pipeline: Pipeline, engine: Engine, cancellation: Cancellation) -> dict[str, Any]:
    if pipeline.kind != "materialized_view":
        raise InvalidValue(f"{pipeline.name} is a streaming table, which takes in only what is new to it.")
    with previewing(pipeline, engine, cancellation) as attempt:
        found, workspace = survey_view(attempt), attempt.transaction.workspace
        reaches = {source: reach_of(attempt.situation, found, source) for source in pipeline.sources}
        view = found.stages()
        return {
            "name": pipeline.name,
            "policy": pipeline.policy.upper().replace("_", " "),
            "next_refresh": _next_refresh(attempt.situation, found),
            "sources": [
                {"source": source.name, "incremental_for": reach.takes, "obstacle": reach.obstacle}
                for source, reach in reaches.items()
            ],
            "stages": list(_outline(view.result)) if isinstance(view, View) else [],
            "missing_indexes": _missing_indexes(view, workspace) if isinstance(view, View) else [],
        }


def _next_refresh(situation: Situation, found: ViewFindings) -> dict[str, str]:
    try:
        decision = decide(situation, found)
    except RefreshError as error:
        return {"method": "refused", "reason": str(error)}
    guessed = [source.name for source, change in found.changes.items() if change.is_guess]
    if guessed and decision.method != "recompute":
        return {"method": "unknown", "reason": f"only the refresh can tell whether {', '.join(guessed)} changed"}
    return {"method": decision.method, "reason": decision.why.text}


def _outline(stage: Stage, depth: int = 0) -> Iterator[str]:
    """From the result down to the sources, without the steps that only pass rows on."""
    if stage.title:
        yield f"{'  ' * depth}{stage.title}{' (stored)' * stage.is_stored}"
    for source in stage.inputs.values():
        yield from _outline(source, depth + bool(stage.title))


def _missing_indexes(view: View, workspace: Workspace) -> list[str]:
    if not isinstance(workspace, AdvisesIndexes):
        return []
    statements = []
    for looked_in, columns in (lookup for stage in view.stages for lookup in stage.lookups()):
        by_table: dict[Table, list[str]] = {}
        for origin, column in map(looked_in.origin, columns):
            if isinstance(origin, Table):
                by_table.setdefault(origin, []).append(origin.column_names[column])
        statements += [workspace.missing_index(table.source, names) for table, names in by_table.items()]
    return sorted(set(filter(None, statements)))
