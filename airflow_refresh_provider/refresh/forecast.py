"""What the next refreshes would do to each target, if these definitions were deployed."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Literal, NamedTuple

from airflow_refresh_provider.definitions.project import Project
from airflow_refresh_provider.engines.protocols import Keeper, Target
from airflow_refresh_provider.errors import NoFilesYet
from airflow_refresh_provider.model.pipeline import Pipeline
from airflow_refresh_provider.refresh.checkpoint import Checkpoint

Action = Literal["create", "rebuild", "follow", "continue", "keep", "orphan", "break"]
_REWRITES: tuple[Action, ...] = ("rebuild", "follow")


class Forecast(NamedTuple):
    action: Action
    why: str


def forecast(project: Project, keeper: Keeper, rehearsed: Mapping[str, object]) -> dict[str, Forecast]:
    found: dict[str, Forecast] = {}
    for name, pipeline in project.pipelines.items():
        parents = {key: found[parent].action for parent, key in project.parent_keys[name].items()}
        if isinstance(error := rehearsed[name], Exception) and not isinstance(error, NoFilesYet):
            found[name] = Forecast("break", str(error))
        else:
            found[name] = _forecast(pipeline, keeper.inspect(pipeline.target), parents)
            if isinstance(error, Exception):
                found[name] = found[name]._replace(why=f"{found[name].why}. Its query can't be tried yet: {error}")
    return found


def _forecast(pipeline: Pipeline, target: Target, parents: Mapping[str, Action]) -> Forecast:
    if not target.exists:
        return Forecast("create", "its target doesn't exist yet")
    if not target.ours:
        if pipeline.options.adopt:
            return Forecast("rebuild", "it adopts a table that exists, and replaces that table's rows")
        return Forecast("break", "a table of that name exists, and isn't ours. Rename one, or set 'refresh.adopt'")
    checkpoint = Checkpoint.from_json(target.checkpoint) if target.checkpoint else None
    is_stream = pipeline.kind == "streaming_table"
    if target.edited or checkpoint is None:
        if is_stream:
            return Forecast("break", "someone else changed its target, so it needs a full refresh")
        return Forecast("rebuild", "someone else changed its target")
    if checkpoint.kind != pipeline.kind:
        lost = f", and its {checkpoint.rows:,} rows are replaced with what the sources hold now"
        return Forecast("rebuild", f"it was a {checkpoint.kind.replace('_', ' ')}{lost}")
    return (_for_stream if is_stream else _for_view)(pipeline, checkpoint, parents)


def _for_view(pipeline: Pipeline, checkpoint: Checkpoint, parents: Mapping[str, Action]) -> Forecast:
    if not checkpoint.is_of(pipeline):
        return Forecast("rebuild", f"its definition changed, so its {checkpoint.rows:,} rows are computed again")
    if changing := [name for name, action in parents.items() if action in (*_REWRITES, "create")]:
        return Forecast("follow", f"it is computed again if the rows of {', '.join(changing)} come out different")
    return Forecast("keep", "its definition is unchanged")


def _for_stream(pipeline: Pipeline, checkpoint: Checkpoint, parents: Mapping[str, Action]) -> Forecast:
    for reference in (reference for reference in pipeline.query.references if reference.stream):
        name, action = reference.source.name, parents.get(reference.source.name)
        was_read = checkpoint.key_of(reference.source) in checkpoint.positions
        if was_read and action == "create":
            return Forecast("break", f"it streams from {name}, which is made anew, so it needs a full refresh")
        if action in _REWRITES and not reference.skip_change_commits:
            return Forecast(
                "break", f"it streams from {name}, whose rebuild may rewrite rows. It then needs a full refresh"
            )
        if not was_read and action == "create":
            again = f"all rows of the new {name} are appended to its {checkpoint.rows:,}"
            return Forecast("continue", f"{again}. If that is a source under a new name, use `airflow refresh rename`")
    if checkpoint.is_of(pipeline):
        return Forecast("keep", "its definition is unchanged")
    return Forecast(
        "continue", f"its {checkpoint.rows:,} rows stay as they are, and the new definition applies to new rows"
    )
