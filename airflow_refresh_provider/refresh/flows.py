"""What each flow of a streaming table brings to one refresh. A table's own query is a flow with no name."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

from msgspec.structs import replace

from airflow_refresh_provider.engines.protocols import Since
from airflow_refresh_provider.errors import FULL_REFRESH, InvalidValue, NoFilesYet
from airflow_refresh_provider.model.pipeline import Flow
from airflow_refresh_provider.model.source import Source
from airflow_refresh_provider.refresh.checkpoint import Result
from airflow_refresh_provider.refresh.plan import (
    NOTHING_NEW,
    Plan,
    Refresh,
    SourceChanges,
    Work,
    describe_changes,
    positions_of,
)
from airflow_refresh_provider.refresh.positions import match_positions
from airflow_refresh_provider.refresh.shaping import bind
from airflow_refresh_provider.refresh.strategies.append import checked_batch
from airflow_refresh_provider.refresh.streams import compare_streams, with_skipped

RAN_ONCE = "(once)"
"""In place of the positions of a ``ONCE`` flow, with its query's fingerprint."""
Positions = dict[str, str]


class Feed(NamedTuple):
    flow: Flow
    refresh: Refresh
    """As if the flow's query were the pipeline's own."""
    sql: str
    """Gives the rows that are new."""
    written: str = ""
    """The same before its translation, unless the flow runs for the first time."""


class Intake:
    """Reads what is new to each flow."""

    def __init__(self, refresh: Refresh) -> None:
        self._refresh, previous = refresh, refresh.previous
        self._has_run = previous.positions_by_flow if previous else {}
        # A flow that leaves the definition keeps its positions, or its rows would come twice when it returns.
        self._positions = {} if refresh.starts_over else dict(self._has_run)
        self._changes: list[SourceChanges] = []
        self._reasons: list[str] = []
        self.feeds: list[Feed] = []
        waiting = None
        for flow in refresh.pipeline.all_flows:
            try:
                self._take(flow)
            except NoFilesYet as error:
                if flow.name in self._has_run or len(refresh.pipeline.of_flow(flow).sources) > 1:
                    raise
                waiting = error
        if waiting and refresh.starts_over and not self.feeds:
            raise waiting

    def plan(self, result: Result, work: Work | None, reason: str | None = None) -> Plan:
        flows = dict(self._positions)
        plan = Plan(
            result, reason or ", ".join(dict.fromkeys(self._reasons)) or NOTHING_NEW, flows.pop("", {}), flows=flows
        )
        changes = (it for changes in self._changes for it in changes.items())
        return with_skipped(self._refresh, changes, plan._replace(work=work or plan.work))

    def _take(self, flow: Flow) -> None:
        whole = self._refresh
        refresh = dataclasses.replace(whole, pipeline=whole.pipeline.of_flow(flow))
        positions = self._positions.get(flow.name) or self._inherited(refresh, flow)
        if positions is None or whole.previous is None:
            self._begin(refresh, flow)
        elif flow.once:
            self._positions[flow.name] = positions
        elif RAN_ONCE in positions:
            raise InvalidValue(
                f"The flow at {flow.place} has run ONCE, and as a stream it would bring the same rows again. "
                f"Put ONCE back. Or, if they should come again, give it another name. Or: {FULL_REFRESH.lower()}."
            )
        else:
            since, unclaimed = match_positions(refresh, replace(whole.previous, positions=positions))
            changes = self._compare(refresh, since, flow)
            if reason := describe_changes(changes):
                batch = checked_batch(refresh, changes)
                self.feeds.append(Feed(flow, refresh, batch.added_rows(), batch.written))
                self._reasons.append(reason)
            # So does a source that leaves the query.
            self._positions[flow.name] = unclaimed | positions_of(changes)

    def _begin(self, refresh: Refresh, flow: Flow) -> None:
        changes = self._compare(refresh, dict.fromkeys(refresh.readers, Since()), flow)
        if not flow.once:
            checked_batch(refresh, changes)  # Refuses a query that later batches couldn't add to.
        self.feeds.append(
            Feed(flow, refresh, bind(refresh.compute, flow.query, refresh.pipeline.dialect, refresh.all_rows))
        )
        self._reasons.append(f"the flow {flow.name or f'at {flow.place}'} is new")
        self._positions[flow.name] = {RAN_ONCE: flow.query.fingerprint} if flow.once else positions_of(changes)

    def _compare(self, refresh: Refresh, since: Mapping[Source, Since], flow: Flow) -> SourceChanges:
        self._changes.append(changes := compare_streams(refresh, since, flow.name))
        return changes

    def _inherited(self, refresh: Refresh, flow: Flow) -> Positions | None:
        """A flow that only got another name must not bring its rows again."""
        pipeline = self._refresh.pipeline
        if pipeline.options.moved_source == "new":
            return None
        for name in sorted(self._positions.keys() - {it.name for it in pipeline.all_flows}):
            positions = self._positions[name]
            tables = (reader for source, reader in refresh.readers.items() if not source.files)
            if goes_on_from(flow, positions) or any(it.recognizes(at) for it in tables for at in positions.values()):
                refresh.transaction.warnings.append(
                    f"{_called(flow.name).capitalize()} goes on from where {_called(name)} was, which is gone and read "
                    "the same."
                )
                return self._positions.pop(name)
        return None


def goes_on_from(flow: Flow, positions: Positions) -> bool:
    """Whether these were stored for the same query, or for a stream of the same name."""
    if RAN_ONCE in positions:
        return flow.once and positions[RAN_ONCE] == flow.query.fingerprint
    streams = (reference.source for reference in flow.query.references if reference.stream)
    return any(positions.keys() & {source.key, source.portable_key} for source in streams)


def _called(name: str) -> str:
    return f"the flow {name}" if name else "the query with no name"
