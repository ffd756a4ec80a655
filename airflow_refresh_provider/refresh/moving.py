"""What to tell of a pipeline that goes between the worker and Spark, or between Spark servers."""

from __future__ import annotations

from msgspec.structs import replace

from airflow_refresh_provider.engines.protocols import Replace
from airflow_refresh_provider.model.pipeline import Pipeline
from airflow_refresh_provider.refresh.checkpoint import Checkpoint
from airflow_refresh_provider.refresh.plan import EDITED, Plan, Refresh


def move_since(checkpoint: Checkpoint, pipeline: Pipeline) -> str | None:
    """None unless that is all that has changed."""
    compute = pipeline.options.compute
    unmoved = replace(pipeline, options=replace(pipeline.options, compute=None if compute else "any"))
    if checkpoint.is_of(pipeline) or not checkpoint.is_of(unmoved):
        return None
    return f"it moved to the Spark server '{compute}'" if compute else "it moved to the worker"


def with_any_move(refresh: Refresh, plan: Plan) -> Plan:
    """Gives the move as a reason, and warns of what it does to the columns."""
    if (previous := refresh.previous) is None:
        return plan
    move = move_since(previous, refresh.pipeline)
    has_other_server = previous.is_of(refresh.pipeline) and previous.server != plan.server
    if (move or has_other_server) and isinstance(plan.work.write, Replace):
        refresh.transaction.warnings.extend(_changed_types(refresh, plan.work.write))
    return plan._replace(reason=move if plan.reason == EDITED else f"{move}; {plan.reason}") if move else plan


def _changed_types(refresh: Refresh, write: Replace) -> list[str]:
    """Engines can differ in the type of an expression, and so in its digits."""
    before = dict(refresh.target.fields())
    return [
        f"The column '{name}' of {refresh.pipeline.name} changes from {before[name]} to {type_}. "
        "Unless a source changed it, the new engine did: cast it to keep its type."
        for name, type_ in refresh.compute.describe(refresh.target.as_stored(write.sql))
        if before.get(name, type_) != type_
    ]
