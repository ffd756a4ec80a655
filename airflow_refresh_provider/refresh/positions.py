"""Finding each stream's position in a checkpoint. A position belongs to what a source is, not to its spelling or its flow."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from airflow_refresh_provider.engines.protocols import Reader, Since
from airflow_refresh_provider.errors import SourceError
from airflow_refresh_provider.model.pipeline import Flow, Pipeline
from airflow_refresh_provider.model.source import Source
from airflow_refresh_provider.refresh.checkpoint import Positions
from airflow_refresh_provider.refresh.situation import Situation

RAN_ONCE = "(once)"
"""The key of a ``ONCE`` flow's only position, which is its query's fingerprint."""


def hand_over(
    pipeline: Pipeline,
    stored: Mapping[str, Positions],
    recognizes: Callable[[Flow, Source, str], bool],
    warnings: list[str],
) -> dict[str, Positions]:
    """Move positions after their sources from flow to flow, so that renaming, splitting or merging flows doubles no row.

    A flow that leaves the definition keeps those that no other takes, or its rows would come twice when it returns.
    """

    def name_read_by(flow: Flow, key: str, position: str) -> str | None:
        """Name the stream, or the ``ONCE`` query, that a position would stand for in a flow."""
        if key == RAN_ONCE:
            return "its query" if flow.once and position == flow.query.fingerprint else None
        streams = flow.query.streams
        return next(
            (it.name for it in streams if key in (it.key, it.portable_key) or recognizes(flow, it, position)), None
        )

    positions = {name: dict(own) for name, own in stored.items() if own}
    if not pipeline.flows and stored.keys() <= {""}:
        return positions
    flows = {flow.name: flow for flow in pipeline.all_flows}
    all_stored = [(holder, key, position) for holder, own in stored.items() for key, position in own.items()]
    for flow in flows.values():
        positioned = {name_read_by(flow, *it) for it in stored.get(flow.name, {}).items()}
        for holder, key, position in all_stored:
            if (source := name_read_by(flow, key, position)) is None or source in positioned:
                continue
            is_still_used = holder in flows and (flows[holder].once or name_read_by(flows[holder], key, position))
            if not is_still_used and pipeline.options.moved_source != "new":
                positions[holder].pop(key, None)
                positions.setdefault(flow.name, {})[key] = position
                positioned.add(source)
                warnings.append(f"For {source}, {_called(flow.name)} goes on from where {_called(holder)} was.")
            elif not pipeline.cdc:
                warnings.append(
                    f"{source} is new to {_called(flow.name)}, which reads again the rows that {_called(holder)} has read."
                )
    return {name: own for name, own in positions.items() if own}


def _called(name: str) -> str:
    return f"the flow {name}" if name else "the query with no name"


def match_positions(
    situation: Situation, readers: Mapping[Source, Reader], stored: Positions, warnings: list[str]
) -> tuple[dict[Source, Since], Positions]:
    """Return each of one flow's streams with its positions, and the positions of sources that it no longer reads."""
    departed = [key for key in reversed(stored) if key not in {source.portable_key for source in readers}]
    known = {source: [key for key in stored if reader.recognizes(stored[key])] for source, reader in readers.items()}
    claimed = {key for recognized in known.values() for key in recognized}

    since = {}
    for source in readers:
        key = source.portable_key
        own = [other for other in (key, *departed) if other in known[source]]
        shared = [] if key in own else [other for other in known[source] if other not in own]
        if situation.pipeline.options.moved_source == "new" and not source.files:
            shared = []
        if not own and not shared and key in stored and key not in claimed:
            own = [key]  # Its name is all there is to go by. If another table has taken that, the reader will say so.
        since[source] = Since(tuple(stored[other] for other in own), tuple(stored[other] for other in shared))

    unclaimed = {key: stored[key] for key in reversed(departed) if key not in claimed}
    arrived = [source for source in readers if since[source].first is None]
    if arrived and unclaimed and _continues_the_last(situation, arrived, list(unclaimed), warnings):
        since[arrived[0]] = Since((unclaimed.popitem()[1],))
    return since, unclaimed


def _continues_the_last(situation: Situation, arrived: list[Source], departed: list[str], warnings: list[str]) -> bool:
    """Whether a source that is new to the query is the one that last left it, under another name."""
    pipeline, new, old = situation.pipeline, arrived[0].name, departed[-1].partition("#")[0]
    if situation.capabilities.recognizes_sources:
        warnings.append(
            f"{new} is not {old}, which {pipeline.name} read before, so all of its rows are new. "
            "If it is a copy, they now come twice: run a full refresh."
        )
        return False
    choice = pipeline.options.moved_source
    if choice is None or (choice == "same" and len(arrived) > 1):
        raise SourceError(
            f"{pipeline.name} read {old} and now reads {new}, and its system can't tell if they are one table. "
            "Rename one source at a time, and set the property 'refresh.moved_source' to 'same' to go on from where "
            "it was, or to 'new' to read it from its start."
        )
    return choice == "same"


def skip_entry(source: Source, mark: str) -> str:
    """Spell a reader's mark as the property ``refresh.skip`` does."""
    return mark if source.files else f"{source.name}@{mark}"


def marks_to_skip(situation: Situation, source: Source) -> list[str]:
    """A table's mark counts once, since a table that is created again would use it for other commits."""
    entries, used = situation.pipeline.options.skip, situation.checkpoint.skipped if situation.checkpoint else ()
    if source.files:
        return list(entries)
    named = (entry.rpartition("@") for entry in entries)
    marks = [mark for name, _, mark in named if f".{source.name}".lower().endswith(f".{name}".lower())]
    return [mark for mark in marks if skip_entry(source, mark) not in used]
