"""Pipelines and their sources as a graph. A pipeline and its target are one node."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from airflow_refresh_provider.assets import name_in
from airflow_refresh_provider.status.inventory import same_table
from airflow_refresh_provider.status.overview import Status

_MOST_NEIGHBOURS = 40


def whole_graph(visible: Sequence[Status]) -> dict[str, Any]:
    inputs = _inputs([status for status in visible if status.kind != "error"])
    nodes = dict.fromkeys([*inputs, *(source for sources in inputs.values() for source in sources)], 0)
    return _graph(nodes, inputs, visible)


def lineage(status: Status, visible: Sequence[Status]) -> dict[str, Any]:
    """The nearest tables and pipelines up and down from this one."""
    inputs, outputs = _inputs(visible), defaultdict(list)
    for name, sources in inputs.items():
        for source in sources:
            outputs[source].append(name)
    levels, is_cut = {status.name: 0}, False
    for neighbours, step in ((inputs, -1), (outputs, 1)):
        queue = [status.name]
        for node in queue:
            new = [neighbour for neighbour in neighbours.get(node, ()) if neighbour not in levels]
            room = _MOST_NEIGHBOURS // 2 + 1 - len(queue)
            is_cut |= len(new) > room
            levels |= dict.fromkeys(new[:room], levels[node] + step)
            queue += new[:room]
    return {**_graph(levels, inputs, visible), "is_cut": is_cut}


def _inputs(visible: Sequence[Status]) -> dict[str, list[str]]:
    writers = {same_table(uri): status.name for status in visible for uri in status.dag.outlets}
    return {
        status.name: [
            node
            for node in dict.fromkeys(writers.get(uri, uri) for uri in map(same_table, status.reads))
            if node != status.name
        ]
        for status in visible
    }


def _graph(levels: dict[str, int], inputs: Mapping[str, list[str]], visible: Sequence[Status]) -> dict[str, Any]:
    edges = [(source, name) for name in levels for source in inputs.get(name, ()) if source in levels]
    # The long way round a diamond decides how far right a node stands. Hand-written DAGs can form cycles.
    for _ in range(_MOST_NEIGHBOURS):
        if not (misplaced := [(source, name) for source, name in edges if levels[name] <= levels[source]]):
            break
        for source, name in misplaced:
            levels[name] = max(levels[name], levels[source] + 1)
    by_name = {status.name: status for status in visible}
    nodes = []
    for node, level in levels.items():
        if status := by_name.get(node):
            summary = status.summary()
            about = {key: summary[key] for key in ("state", "why", "lag_seconds", "needs_attention")}
            nodes.append({"id": node, "label": summary["target"] or node, "level": level, **about})
        else:
            nodes.append({"id": node, "label": name_in(node), "level": level, "state": None})
    return {"nodes": nodes, "edges": edges}
