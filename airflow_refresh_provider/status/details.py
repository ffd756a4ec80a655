"""All that is known about one pipeline."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from datetime import datetime
from typing import Any

from airflow_refresh_provider.assets import TASK_ID, name_in
from airflow_refresh_provider.compat import metadata
from airflow_refresh_provider.compat.metadata import Run
from airflow_refresh_provider.engines.cancellation import Cancellation
from airflow_refresh_provider.errors import InvalidValue, RefreshError
from airflow_refresh_provider.refresh.reading import Sample, peek
from airflow_refresh_provider.runtime import connections
from airflow_refresh_provider.runtime.definition_folder import Published
from airflow_refresh_provider.status.overview import PIPELINE_KINDS, Status, iso, outcome_of
from airflow_refresh_provider.timing.schedules import describe_schedule

_PEEK_TIMEOUT = 20
_MOST_NODES = 40
_FINISHED_FIRST = "the refresh finished before the stop reached it; "


def published(status: Status) -> Published | None:
    tasks = metadata.serialized_tasks(status.name) if status.kind in PIPELINE_KINDS else []
    return next(
        (
            Published.from_json(task["doc_json"])
            for task in tasks
            if task["task_id"] == TASK_ID and task.get("doc_json")
        ),
        None,
    )


def require_pipeline(status: Status) -> Published:
    if (found := published(status)) is None:
        raise InvalidValue(f"{status.name} is not a SQL pipeline. Its definition is in its DAG file.")
    return found


def sample(definition: Published, limit: int) -> Sample:
    environment = connections.environment(definition.conn_id, threads=1)
    return peek(environment, definition.pipeline.target, limit=limit, cancellation=Cancellation(_PEEK_TIMEOUT))


def columns(definition: Published) -> tuple[list[dict[str, Any]], str | None]:
    """The target's columns, or why they can't be read from here."""
    comments = {column.name: column.comment for column in definition.pipeline.columns}
    try:
        return [
            {"name": name, "type": type_, "comment": comments.get(name)} for name, type_ in sample(definition, 0).fields
        ], None
    except RefreshError as error:
        return [], connections.describe_error(error)


def describe(status: Status, definition: Published | None) -> dict[str, Any]:
    last, success = status.last, status.last_success.report if status.last_success else {}
    description = {
        **status.summary(),
        "last_refresh_type": success.get("outcome"),
        "last_refresh_status": last.state if last else None,
        "last_refresh_reason": last.report.get("reason") if last else None,
        "rows": success.get("rows"),
        "rows_written": success.get("rows_written"),
    }
    if definition is None:
        return description
    pipeline = definition.pipeline
    # A run that found nothing new checked no rows, so its counts would hide the last real ones.
    checked: dict[str, int] = next(
        (run.report["violations"] for run in metadata.history(status.name, limit=200) if run.report.get("violations")),
        {},
    )
    return {
        **description,
        "schedule": describe_schedule(pipeline.schedule),
        "timeout_seconds": pipeline.timeout,
        "conn_id": definition.conn_id,
        "comment": pipeline.comment,
        "expectations": [
            {
                "name": rule.name,
                "condition": rule.condition,
                "action": rule.action,
                "violations": checked.get(rule.name),
            }
            for rule in pipeline.expectations
        ],
        "file": pipeline.place.file,
        "line": pipeline.place.line,
    }


def run_summary(run: Run) -> dict[str, Any]:
    return {
        "run_id": run.run_id,
        "started_by": run.kind,
        "start": iso(run.start or run.queued_at),
        "seconds": round((run.end - run.start).total_seconds(), 1) if run.start and run.end else None,
        "state": run.state,
        "outcome": outcome_of(run),
        **{key: run.report.get(key) for key in ("method", "rows_written", "rows_inserted", "rows_deleted")},
        "reason": _FINISHED_FIRST * run.finished_first + reason if (reason := run.report.get("reason")) else None,
    }


def history(status: Status, *, limit: int, since: datetime | None = None) -> list[dict[str, Any]]:
    return [run_summary(run) for run in metadata.history(status.name, limit=limit, since=since)]


def lineage(status: Status, visible: Sequence[Status]) -> dict[str, Any]:
    """The nearest tables and pipelines up and down from this one. A pipeline and its target are one node."""
    by_name = {other.name: other for other in visible}
    writers = {uri: other.name for other in visible for uri in other.dag.outlets}
    inputs = {other.name: [writers.get(uri, uri) for uri in other.reads] for other in visible}
    outputs = defaultdict(list)
    for name, sources in inputs.items():
        for source in sources:
            outputs[source].append(name)
    levels, is_cut = {status.name: 0}, False
    for neighbours, step in ((inputs, -1), (outputs, 1)):
        queue = [status.name]
        for node in queue:
            new = [neighbour for neighbour in dict.fromkeys(neighbours.get(node, ())) if neighbour not in levels]
            room = _MOST_NODES // 2 + 1 - len(queue)
            is_cut |= len(new) > room
            levels |= dict.fromkeys(new[:room], levels[node] + step)
            queue += new[:room]
    edges = [
        (source, name) for name in levels for source in inputs.get(name, ()) if source in levels and source != name
    ]
    for _ in levels:  # The long way round a diamond decides how far right a node stands.
        for source, name in edges:
            levels[name] = min(max(levels[name], levels[source] + 1), _MOST_NODES)
    nodes = [
        {
            "id": node,
            "label": node if node in by_name else name_in(node),
            "level": level,
            "state": by_name[node].answer.state if node in by_name else None,
        }
        for node, level in levels.items()
    ]
    return {"nodes": nodes, "edges": edges, "is_cut": is_cut}
