"""What to tell of a pipeline that goes from the worker to Spark, or back."""

from __future__ import annotations

from msgspec.structs import replace

from airflow_refresh_provider.engines.protocols import Compute, Replace, Target
from airflow_refresh_provider.model.pipeline import Pipeline
from airflow_refresh_provider.refresh.checkpoint import Checkpoint


def move_since(checkpoint: Checkpoint, pipeline: Pipeline) -> str | None:
    """None unless that is all that has changed."""
    compute = pipeline.options.compute
    unmoved = replace(pipeline, options=replace(pipeline.options, compute=None if compute else "any"))
    if checkpoint.is_of(pipeline) or not checkpoint.is_of(unmoved):
        return None
    return f"it moved to the Spark server '{compute}'" if compute else "it moved to the worker"


def changed_types(pipeline: Pipeline, target: Target, compute: Compute, write: Replace) -> list[str]:
    """Engines can differ in the type of an expression, and so in its digits."""
    before = dict(target.fields())
    return [
        f"The move changes the column '{name}' of {pipeline.name} from {before[name]} to {type_}. To keep its type, cast it."
        for name, type_ in compute.describe(target.as_stored(write.sql))
        if before.get(name, type_) != type_
    ]
