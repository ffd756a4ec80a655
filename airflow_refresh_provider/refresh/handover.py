"""Positions follow their sources from flow to flow, so that renaming, splitting or merging flows doubles no row."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import NamedTuple

from airflow_refresh_provider.model.pipeline import Flow, Pipeline
from airflow_refresh_provider.model.source import Source

RAN_ONCE = "(once)"
"""In place of the positions of a ``ONCE`` flow, with its query's fingerprint."""
Positions = dict[str, str]


class Handover(NamedTuple):
    positions: dict[str, Positions]
    """By flow. One that leaves the definition keeps those that no other takes, or its rows would come twice when it returns."""
    notes: list[str]


def hand_over(
    pipeline: Pipeline, stored: Mapping[str, Positions], recognizes: Callable[[Flow, Source, str], bool]
) -> Handover:
    def use_of(flow: Flow, key: str, position: str) -> str | None:
        """What in the flow a position is of."""
        if key == RAN_ONCE:
            return "its query" if flow.once and position == flow.query.fingerprint else None
        streams = pipeline.of_flow(flow).streams
        return next(
            (it.name for it in streams if key in (it.key, it.portable_key) or recognizes(flow, it, position)), None
        )

    flows, notes = {flow.name: flow for flow in pipeline.all_flows}, []
    positions = {name: dict(own) for name, own in stored.items()}
    for flow in flows.values() if stored.keys() - {""} or pipeline.flows else ():
        has = {None, *(use_of(flow, *it) for it in stored.get(flow.name, {}).items())}
        for name, key, position in ((name, *it) for name, own in stored.items() for it in own.items()):
            if (what := use_of(flow, key, position)) in has:
                continue
            is_left = name not in flows or not (flows[name].once or use_of(flows[name], key, position))
            if is_left and pipeline.options.moved_source != "new":
                positions[name].pop(key, None)
                positions.setdefault(flow.name, {})[key] = position
                has.add(what)
                notes.append(f"For {what}, {_called(flow.name)} goes on from where {_called(name)} was.")
            elif not pipeline.cdc:
                notes.append(
                    f"{what} is new to {_called(flow.name)}, which reads again the rows that {_called(name)} has read."
                )
    return Handover({name: own for name, own in positions.items() if own}, notes)


def _called(name: str) -> str:
    return f"the flow {name}" if name else "the query with no name"
