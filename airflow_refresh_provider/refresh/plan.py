"""Choosing the least work that makes a target right."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Literal, NamedTuple

from airflow_refresh_provider.engines.base import Change, Target
from airflow_refresh_provider.errors import InvalidValue, SourceError
from airflow_refresh_provider.incremental.analysis import view_obstacle
from airflow_refresh_provider.model.pipeline import Pipeline
from airflow_refresh_provider.model.source import Source
from airflow_refresh_provider.refresh.checkpoint import Checkpoint

FULL_REFRESH = "Run a full refresh, which rebuilds the table from what its sources hold now"
_NOTHING_NEW = "no source changed"


class Plan(NamedTuple):
    action: Literal["skip", "recompute", "increment", "append"]
    reason: str


def versioned_sources(pipeline: Pipeline) -> list[Source]:
    """The sources that a checkpoint follows: all of a view's, and a streaming table's streams."""
    if pipeline.kind == "streaming_table":
        return list({ref.source.key: ref.source for ref in pipeline.query.references if ref.stream}.values())
    # By naming a function's tables in ``refresh.sources``, the user vouches for its version.
    return [source for source in pipeline.sources if source.kind != "unknown" or not pipeline.options.sources]


def starting_versions(pipeline: Pipeline, checkpoint: Checkpoint) -> dict[str, str]:
    """A stream of files whose pattern or options were edited goes on from where its folder was."""
    versions, sources = dict(checkpoint.versions), versioned_sources(pipeline)

    def folder(key: str) -> str:
        return re.sub(r"/[^/]*[*?\[{].*", "", key.rpartition("#")[0])

    for source in sources if pipeline.kind == "streaming_table" else ():
        retired = sorted(versions.keys() - {other.key for other in sources})
        earlier = next((key for key in retired if folder(key) == folder(source.key)), None)
        if source.files and source.key not in versions and earlier:
            versions[source.key] = versions.pop(earlier)
    return versions


def check_ownership(pipeline: Pipeline, target: Target) -> None:
    if target.exists and not target.ours and not pipeline.options.adopt:
        raise InvalidValue(
            f"{pipeline.name} exists and was not created by this provider, so it is left alone. Choose another name, "
            "or set the property 'refresh.adopt' = 'true' to replace its contents."
        )


def reason_to_rebuild(pipeline: Pipeline, target: Target, checkpoint: Checkpoint | None, full: bool) -> str | None:
    if full:
        return "a full refresh was asked for"
    if target.ours and target.edited:
        if pipeline.kind == "streaming_table":
            raise SourceError(
                f"Someone else changed {pipeline.name}, so its checkpoint no longer holds. {FULL_REFRESH}."
            )
        return "someone else changed the target"
    if checkpoint is None:
        return "first load"
    if checkpoint.kind != pipeline.kind:
        return "the definition changed"
    if pipeline.kind == "materialized_view" and checkpoint.fingerprint != pipeline.fingerprint:
        return "the definition changed"
    return None


def plan_view(pipeline: Pipeline, changes: Mapping[Source, Change]) -> Plan:
    changed = {source: change for source, change in changes.items() if change.kind != "none"}
    if not changed and not pipeline.query.volatile:
        return Plan("skip", _NOTHING_NEW)
    if rewritten := {
        source: change for source, change in changed.items() if change.kind in ("rewritten", "altered", "unknown")
    }:
        return Plan("recompute", _summary(rewritten))
    if obstacle := view_obstacle(pipeline, changed):
        return Plan("recompute", obstacle)
    for source, change in changed.items():
        if change.kind != "appended" or change.no_new_rows:
            return Plan(
                "recompute", f"{source.name} {change.no_new_rows if change.kind == 'appended' else change.reason}"
            )
    return Plan("increment", _summary(changed))


def check_policy(pipeline: Pipeline, changes: Mapping[Source, Change]) -> None:
    """A view that asks to be incremental and never could be is refused when it is built."""
    if pipeline.policy not in ("incremental", "incremental_strict"):
        return
    obstacles = [
        view_obstacle(pipeline, [source]) or (change.no_new_rows and f"{source.name} {change.no_new_rows}")
        for source, change in changes.items()
    ]
    if obstacles and all(obstacles):
        raise InvalidValue(
            f"{pipeline.name} can't be refreshed incrementally: {obstacles[0]}. Or use REFRESH POLICY AUTO."
        )


def check_streams(changes: Mapping[Source, Change]) -> None:
    for source, change in changes.items():
        if change.no_new_rows:
            raise SourceError(f"{source.name} can't be streamed: it {change.no_new_rows}.")


def plan_stream(pipeline: Pipeline, since: Mapping[str, str], changes: Mapping[Source, Change]) -> Plan:
    strict = {ref.source for ref in pipeline.query.references if ref.stream and not ref.skip_change_commits}
    for source, change in changes.items():
        if change.kind == "rewritten" and source in strict:
            raise SourceError(
                f"{source.name} {change.reason}, and a streaming table only takes appended rows. {FULL_REFRESH}, "
                "or pass over such changes with STREAM(...) WITH (SKIPCHANGECOMMITS)."
            )
        # A stream that the query didn't have before is read from its start.
        if change.kind in ("lost", "unknown") and source.key in since:
            raise SourceError(f"{source.name} {change.reason}, so its new rows can't be told apart. {FULL_REFRESH}.")
    changed = {source: change for source, change in changes.items() if change.kind != "none"}
    return Plan("append", _summary(changed)) if changed else Plan("skip", _NOTHING_NEW)


def _summary(changes: Mapping[Source, Change]) -> str:
    return ", ".join(f"{source.name} {change.reason}" for source, change in changes.items())
