"""A streaming table with its flows, which may be written in any file."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from msgspec.structs import replace

from airflow_refresh_provider.definitions.streams import map_references
from airflow_refresh_provider.errors import InvalidValue
from airflow_refresh_provider.model.cdc import Selection
from airflow_refresh_provider.model.pipeline import Flow, Pipeline, Query, Reference
from airflow_refresh_provider.stored import digest

_MOST_FLOWS = 500


def with_flows(pipeline: Pipeline, flows: Sequence[Flow]) -> Pipeline:
    """Return the pipeline with these flows in place of its own query and flows."""
    if len(flows) > _MOST_FLOWS:  # check_flows refuses it, so spare the work.
        return replace(pipeline, flows=tuple(flows[: _MOST_FLOWS + 1]))
    queries = [query for flow in flows for query in flow.queries]
    pieces: list[str | Reference] = []
    for query in queries:
        pieces += [f"{' UNION ALL ' * bool(pieces)}SELECT 1 FROM (", *query.pieces, ") AS _flow"]
    text = ";\n\n".join(flow.query.text for flow in flows)
    fingerprint = digest(sorted((flow.name, flow.once, [it.fingerprint for it in flow.queries]) for flow in flows))
    return replace(pipeline, query=Query(text, tuple(pieces), fingerprint), flows=tuple(flows))


def map_queries(pipeline: Pipeline, change: Callable[[Query, Flow], Query]) -> Pipeline:
    flows = [
        replace(flow, query=change(flow.query, flow), version=flow.version and change(flow.version, flow))
        for flow in pipeline.all_flows
    ]
    return with_flows(pipeline, flows) if pipeline.flows else replace(pipeline, query=flows[0].query)


def map_all_references(pipeline: Pipeline, change: Callable[[Reference], Reference]) -> Pipeline:
    return map_queries(pipeline, lambda query, _: map_references(query, change))


def check_flows(pipeline: Pipeline) -> None:
    """Raise unless the pipeline has a query or a flow, and its flows can share a table."""
    if not pipeline.query.pieces:
        raise InvalidValue(
            f"{pipeline.name} has neither a query nor a flow. Add AS and a query, or a CREATE FLOW into it."
        )
    if len(pipeline.flows) > _MOST_FLOWS:
        raise InvalidValue(
            f"{pipeline.name} has more flows than the limit of {_MOST_FLOWS}. Read several sources in one."
        )
    if pipeline.flow_kind == "replace_where" and pipeline.main_flow.once:
        raise InvalidValue(f"{pipeline.name} has only flows that run ONCE. Add one that replaces rows at each refresh.")
    for index, flow in enumerate(pipeline.flows):
        for other in pipeline.flows[:index]:
            if conflict := _conflict(other, flow):
                raise InvalidValue(f"Its flows at {other.place} and {flow.place} {conflict}.")


def _conflict(one: Flow, other: Flow) -> str | None:
    if (one.cdc is None) != (other.cdc is None):
        return "can't share it, since only one of them applies changes. Give them a table each"
    if (one.kind == "totals") != (other.kind == "totals"):
        return (
            "can't share it, since only one aggregates a stream. Give them a table each, or put their rows together "
            "with UNION ALL under one aggregate"
        )
    is_a_backfill = any(flow.once and flow.kind == "append" for flow in (one, other))
    if one.kind != other.kind and not (one.cdc or is_a_backfill):
        return "can't share it, since one would replace the rows of the other. Give them a table each"
    if one.where and other.where and not (one.once or other.once):
        return "both have REPLACE WHERE, so one could undo the other. Join them with UNION ALL, or let one run ONCE"
    if one.using and other.using and one.using.shape != other.using.shape:
        return "differ in REPLACE USING or SEQUENCE BY. Make them agree"
    if one.name == other.name:
        return "have the same name, which is what keeps their positions apart. Give each its own, with CREATE FLOW"
    if one.cdc and other.cdc:
        if one.cdc.from_snapshot or other.cdc.from_snapshot:
            return "can't share it, since a snapshot deletes all the keys that it lacks. Give them a table each"
        rules = [(it.shape, _folded(it.tracked), _folded(it.ignores_nulls)) for it in (one.cdc, other.cdc)]
        if rules[0] != rules[1]:
            return "differ in KEYS, IGNORE NULL UPDATES, STORED AS, TRACK HISTORY or the parts of SEQUENCE BY. Make them agree"
    return None


def _folded(selection: Selection) -> tuple[set[str], bool]:
    return set(map(str.lower, selection.names)), selection.is_except
