"""Planning a materialized view's refresh: skip it, maintain it from changes, or recompute it."""

from __future__ import annotations

from collections.abc import Mapping

from airflow_refresh_provider.engines.protocols import Capabilities, Change, Dependencies, Obstacle, Since
from airflow_refresh_provider.errors import InvalidValue, SourceError
from airflow_refresh_provider.incremental.view import View
from airflow_refresh_provider.model.pipeline import Pipeline
from airflow_refresh_provider.model.source import Source
from airflow_refresh_provider.refresh.checkpoint import Checkpoint
from airflow_refresh_provider.refresh.plan import (
    EDITED,
    NOTHING_NEW,
    Plan,
    Refresh,
    SourceChanges,
    Work,
    describe_changes,
    positions_of,
    source_obstacle,
)
from airflow_refresh_provider.refresh.shaping import whole_definition
from airflow_refresh_provider.refresh.stages import query_obstacle
from airflow_refresh_provider.refresh.strategies.maintain import maintain
from airflow_refresh_provider.refresh.strategies.merge import merge
from airflow_refresh_provider.refresh.strategies.recompute import recompute
from airflow_refresh_provider.refresh.upgrading import corrects_view

_FUNCTION = Change("unknown", None, "has no known version", Obstacle("is a function"))


def plan_view(refresh: Refresh) -> Plan:
    dependencies = Dependencies()
    if examine := refresh.transaction.dependencies:
        dependencies = examine(whole_definition(refresh.compute, refresh.pipeline, refresh.all_rows))
    plan, previous = _plan(refresh, dependencies), refresh.previous
    server = previous.server if previous and plan.work.method == "none" else refresh.transaction.server()
    return plan._replace(dependencies=dependencies.version, server=server)


def _plan(refresh: Refresh, dependencies: Dependencies) -> Plan:
    pipeline, previous = refresh.pipeline, refresh.previous
    reason = refresh.reason_to_rebuild()
    if not reason and previous and previous.is_from_format_1 and previous.is_of(pipeline) and corrects_view(refresh):
        reason = "this release corrects its values or its columns' names"
    if reason or not (previous and previous.is_of(pipeline)):
        changes = _compare(refresh, None)
        if pipeline.must_be_maintainable:
            obstacles = {it: source_obstacle(it, change) for it, change in changes.items()}
            check_policy(pipeline, refresh.view, refresh.capabilities, obstacles, dependencies.unsteady)
        return Plan("recomputed", reason or EDITED, positions_of(changes), recompute(refresh, changes))

    changes = _compare(refresh, previous)
    positions = positions_of(changes)
    outdated = _outdated(pipeline, previous, dependencies)
    if not outdated and all(change.kind == "none" for change in changes.values()):
        return Plan("no_change", NOTHING_NEW, positions)
    maintained = outdated or _incrementally(
        refresh, previous, {it: change for it, change in changes.items() if change.kind != "none"}
    )
    if isinstance(maintained, Work):
        reason = "; ".join(filter(None, [describe_changes(changes), refresh.choice.why_incremental]))
        return Plan("incremental", reason, positions, maintained)
    if pipeline.policy == "incremental_strict":
        raise SourceError(
            f"{pipeline.name} is INCREMENTAL STRICT and would have to be recomputed: {maintained.why}. "
            "Run a full refresh, or take STRICT away."
        )
    return Plan("recomputed", maintained.why, positions, recompute(refresh, changes))


def _incrementally(refresh: Refresh, previous: Checkpoint, changed: SourceChanges) -> Work | Obstacle:
    if refresh.setback:
        return Obstacle(str(refresh.setback))
    if (server := refresh.transaction.server()) != previous.server:  # It may compute other values from the same rows.
        return Obstacle(f"its Spark server is now of version {server}, and was of {previous.server}")
    if (states := refresh.transaction.states) is None:
        return merge(refresh, changed)
    # Merging would leave the stages' states behind.
    if not states.names() and isinstance(merged := merge(refresh, changed), Work):
        return merged
    return maintain(refresh, changed)


def _outdated(pipeline: Pipeline, previous: Checkpoint, dependencies: Dependencies) -> Obstacle | None:
    """Why the stored result may be wrong even for the rows that it was made from."""
    if unsteady := pipeline.query.volatile or dependencies.unsteady:
        return Obstacle(f"the query uses {unsteady}")
    if dependencies.version != previous.dependencies and not previous.is_from_format_1:
        return Obstacle("a column, type, function, policy or setting that it depends on changed")
    return None


def _compare(refresh: Refresh, checkpoint: Checkpoint | None) -> SourceChanges:
    """A view goes by names alone: if another table takes a name, the result changes, whatever that table was before."""
    changes = {}
    for source in refresh.pipeline.sources:
        if source in refresh.readers:
            position = checkpoint.positions.get(checkpoint.key_of(source)) if checkpoint else None
            changes[source] = refresh.readers[source].compare(Since() if position is None else Since((position,)))
        elif not refresh.pipeline.options.sources:  # Naming a function's tables there vouches for its version.
            changes[source] = _FUNCTION
    refresh.journal.compared(changes)
    return changes


def check_policy(
    pipeline: Pipeline,
    view: View | Obstacle,
    capabilities: Capabilities,
    source_obstacles: Mapping[Source, str | None],
    unsteady: str | None,
) -> None:
    """A view that asks to be incremental and never could be is refused when it is built."""
    obstacles = [
        query_obstacle(pipeline, view, source, capabilities) or obstacle
        for source, obstacle in source_obstacles.items()
    ]
    if unsteady:
        obstacles = [f"the query uses {unsteady}"]
    if obstacles and all(obstacles):
        raise InvalidValue(
            f"{pipeline.name} can't be refreshed incrementally: {obstacles[0]}. Or use REFRESH POLICY AUTO."
        )
