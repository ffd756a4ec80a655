"""What the next refreshes would do to each target, if these definitions were deployed."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Literal, NamedTuple

from msgspec.structs import replace

from airflow_refresh_provider.definitions.project import Project
from airflow_refresh_provider.engines.protocols import Engine, Keeper, Target
from airflow_refresh_provider.errors import NoFilesYet, RefreshError, SourceMissing
from airflow_refresh_provider.model.pipeline import RESET_ALLOWED, Flow, Pipeline, Reference
from airflow_refresh_provider.refresh.checkpoint import Checkpoint
from airflow_refresh_provider.refresh.handover import RAN_ONCE, hand_over
from airflow_refresh_provider.refresh.history import check_same_feed, is_corrected_stream
from airflow_refresh_provider.refresh.moving import move_since
from airflow_refresh_provider.refresh.rehearsal import rehearse

Action = Literal["create", "rebuild", "follow", "continue", "keep", "orphan", "break"]
_REWRITES: tuple[Action, ...] = ("rebuild", "follow")


class Forecast(NamedTuple):
    action: Action
    why: str


_KEEP = Forecast("keep", "its definition is unchanged")


def forecast(
    project: Project, engine: Engine, keeper: Keeper, timeout: float, selected: Collection[str] = ()
) -> dict[str, Forecast]:
    """Of the selected pipelines, or of all."""
    found: dict[str, Forecast] = {}
    for name, pipeline in project.pipelines.items():
        if name in selected or not selected:
            parents = {key: found[it].action for it, key in project.parent_keys[name].items() if it in found}
            try:
                found[name] = _forecast(pipeline, keeper, parents)
            except RefreshError as error:
                found[name] = Forecast("break", str(error))
    # A stream's columns change only with its next rows.
    streams = [name for name in found if project.pipelines[name].kind == "streaming_table"]
    as_built = {
        name for name in streams if found[name].action in ("keep", "continue")
    } | project.pipelines.keys() - found.keys()
    results = rehearse(project, engine, timeout, as_built)
    for name, (action, why) in found.items():
        if isinstance(result := results[name], NoFilesYet):
            found[name] = Forecast(action, f"{why}. Its query can't be tried yet: {result}")
        elif isinstance(result, Exception):
            found[name] = Forecast("break", f"{result}{_hint(name, project.parents[name], found)}")
    return found


def _hint(name: str, parents: list[str], found: Mapping[str, Forecast]) -> str:
    if any(parent not in found for parent in parents):
        return f" To take in the pipelines that it reads, select +{name}."
    if going_on := [parent for parent in parents if found[parent].action == "continue"]:
        return f" {going_on[0]} gains new columns only with its next rows, or in a full refresh."
    return ""


def _forecast(pipeline: Pipeline, keeper: Keeper, parents: Mapping[str, Action]) -> Forecast:
    target = keeper.inspect(pipeline.target)
    checkpoint = Checkpoint.from_json(target.checkpoint) if target.checkpoint else None
    streams = [it for flow in pipeline.all_flows for it in _for_flow(pipeline, flow, checkpoint, keeper, parents)]
    if (found := _from_the_start(pipeline, target, checkpoint)) or checkpoint is None:
        return found or _KEEP
    if pipeline.kind == "materialized_view":
        return _for_view(pipeline, checkpoint, parents)
    check_same_feed(pipeline, checkpoint)
    if worst := min(filter(None, streams), key=lambda it: it.action != "break", default=None):
        return worst
    if pipeline.cdc and (target.edited or not checkpoint.is_of(pipeline)):
        cause = "someone else changed its target" if target.edited else _difference(pipeline, checkpoint)
        return Forecast("follow", f"{cause}, so its rows are made again from the events that it keeps")
    if checkpoint.is_of(pipeline):
        return _KEEP
    if move := move_since(checkpoint, pipeline):
        return Forecast("continue", f"{move}, and its {checkpoint.rows:,} rows stay as they are")
    return Forecast(
        "continue", f"its {checkpoint.rows:,} rows stay as they are, and the new definition applies to new rows"
    )


def _difference(pipeline: Pipeline, checkpoint: Checkpoint) -> str:
    return move_since(checkpoint, pipeline) or "its definition changed"


def _for_flow(
    pipeline: Pipeline, flow: Flow, checkpoint: Checkpoint | None, keeper: Keeper, parents: Mapping[str, Action]
) -> list[Forecast | None]:
    is_new = False
    if checkpoint:
        positions = hand_over(pipeline, checkpoint.positions_by_flow, lambda *_: False).positions.get(flow.name)
        if positions and RAN_ONCE in positions and not flow.once:
            return [
                Forecast("break", f"its flow at {flow.place} has run ONCE, and as a stream would bring its rows again")
            ]
        is_new = positions is None and bool(pipeline.flows) and not pipeline.takes_deletes
        checkpoint = None if is_new else replace(checkpoint, positions=positions or {})
    found = [
        _for_stream(reference, checkpoint, keeper, parents.get(reference.source.name), pipeline.of_flow(flow))
        for reference in flow.query.references
        if reference.stream
    ]
    return (
        [Forecast("continue", f"its flow at {flow.place} is new, and brings all rows of its sources")]
        if is_new
        else found
    )


def _from_the_start(pipeline: Pipeline, target: Target, checkpoint: Checkpoint | None) -> Forecast | None:
    """None if there is a checkpoint to go on from."""
    if not target.exists:
        return Forecast("create", "its target doesn't exist yet")
    if not target.ours:
        if pipeline.options.adopt:
            return Forecast("rebuild", "it adopts a table that exists, and replaces that table's rows")
        return Forecast("break", "a table of that name exists, and isn't ours. Rename one, or set 'refresh.adopt'")
    if checkpoint is None or (
        target.edited and not pipeline.cdc and not is_corrected_stream(pipeline, target, checkpoint)
    ):
        if pipeline.kind == "streaming_table":
            return Forecast("break", "someone else changed its target, so it needs a full refresh")
        return Forecast("rebuild", "someone else changed its target")
    if checkpoint.kind != pipeline.kind:
        if checkpoint.kind == "streaming_table" and not pipeline.allows_reset:
            return Forecast("break", f"it was a streaming table, and '{RESET_ALLOWED}' forbids replacing its rows")
        lost = f"its {checkpoint.rows:,} rows are replaced with what the sources hold now"
        return Forecast("rebuild", f"it was a {checkpoint.kind.replace('_', ' ')}, and {lost}")
    return None


def _for_view(pipeline: Pipeline, checkpoint: Checkpoint, parents: Mapping[str, Action]) -> Forecast:
    if not checkpoint.is_of(pipeline):
        return Forecast(
            "rebuild", f"{_difference(pipeline, checkpoint)}, so its {checkpoint.rows:,} rows are computed again"
        )
    if changing := [name for name, action in parents.items() if action in (*_REWRITES, "create")]:
        return Forecast("follow", f"it is computed again if the rows of {', '.join(changing)} come out different")
    return _KEEP


def _for_stream(
    reference: Reference, checkpoint: Checkpoint | None, keeper: Keeper, parent: Action | None, pipeline: Pipeline
) -> Forecast | None:
    """What one of a streaming table's streams means for it, if anything. Raises if that can't be streamed."""
    source, positions = reference.source, checkpoint.positions if checkpoint else {}
    position = None
    if not source.files:
        try:
            position = keeper.stream_position(source, list(positions.values()))
        except SourceMissing:
            if parent is None:
                raise
    if checkpoint is None:
        return None
    has_its_name = checkpoint.key_of(source) in positions
    if source.files:
        asks = f"{source.name} is new to it. If those may be files that it has read, it stops and asks"
        return None if has_its_name else Forecast("continue", asks)
    if position:
        if parent in _REWRITES and not reference.skip_change_commits:
            return Forecast(
                "break", f"it streams from {source.name}, whose rebuild may rewrite rows. It then needs a full refresh"
            )
        return None
    if has_its_name:
        return Forecast(
            "break", f"{source.name} is not the table that it read under that name, so it needs a full refresh"
        )
    again = f"all rows of {source.name} are appended to its {checkpoint.rows:,}"
    has_left_one = positions.keys() - {checkpoint.key_of(it) for it in pipeline.streams}
    if parent == "create" and has_left_one:
        return Forecast(
            "break", f"{again}, and may come twice. If that is a new name, use `airflow refresh rename` first"
        )
    return Forecast("continue", f"{again}. If it is a copy of what it read before, they come twice")
