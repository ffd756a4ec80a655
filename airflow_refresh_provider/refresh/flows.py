"""What each flow of a streaming table brings to one refresh. A table's own query is a flow with no name."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from msgspec.structs import replace

from airflow_refresh_provider.engines.protocols import Since
from airflow_refresh_provider.errors import FULL_REFRESH, InvalidValue, NoFilesYet
from airflow_refresh_provider.model.pipeline import Flow
from airflow_refresh_provider.model.source import Source
from airflow_refresh_provider.refresh.checkpoint import Result
from airflow_refresh_provider.refresh.flow_shaping import judged_columns, with_nulls_for
from airflow_refresh_provider.refresh.handover import RAN_ONCE, hand_over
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
from airflow_refresh_provider.sql.fields import Field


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
        pipeline = refresh.pipeline
        self._of_flow = {
            it.name: dataclasses.replace(refresh, pipeline=pipeline.of_flow(it)) for it in pipeline.all_flows
        }
        self._positions, notes = hand_over(pipeline, {} if refresh.starts_over else self._has_run, self._recognizes)
        refresh.transaction.warnings.extend(notes)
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
        self._add_judged_columns()

    def plan(self, result: Result, work: Work | None, reason: str | None = None) -> Plan:
        flows = dict(self._positions)
        plan = Plan(
            result, reason or ", ".join(dict.fromkeys(self._reasons)) or NOTHING_NEW, flows.pop("", {}), flows=flows
        )
        changes = (it for changes in self._changes for it in changes.items())
        return with_skipped(self._refresh, changes, plan._replace(work=work or plan.work))

    def _take(self, flow: Flow) -> None:
        refresh, positions = self._of_flow[flow.name], self._positions.get(flow.name)
        if positions is None or refresh.previous is None:
            self._begin(refresh, flow)
        elif flow.once:
            self._positions[flow.name] = positions
        elif RAN_ONCE in positions:
            raise InvalidValue(
                f"The flow at {flow.place} has run ONCE, and as a stream it would bring the same rows again. "
                f"Put ONCE back. Or, if they should come again, give it another name. Or: {FULL_REFRESH.lower()}."
            )
        else:
            since, unclaimed = match_positions(refresh, replace(refresh.previous, positions=positions))
            changes = self._compare(refresh, since, flow)
            if reason := describe_changes(changes):
                batch = checked_batch(refresh, changes)
                self.feeds.append(Feed(flow, refresh, batch.added_rows(), batch.written))
                self._reasons.append(reason)
            # A source that leaves the query keeps its position, or its rows would come twice when it returns.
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

    def _recognizes(self, flow: Flow, source: Source, position: str) -> bool:
        """A reader of files takes any list of files for one that may be its own."""
        return not source.files and self._of_flow[flow.name].readers[source].recognizes(position)

    def _add_judged_columns(self) -> None:
        refresh, compute = self._refresh, self._refresh.compute

        def known() -> Iterator[Field]:
            yield from () if refresh.starts_over else refresh.target.fields()
            yield from (field for feed in self.feeds for field in compute.describe(feed.sql))

        if judged := judged_columns(refresh.pipeline, known()):
            self.feeds = [feed._replace(sql=with_nulls_for(compute, feed.sql, judged)) for feed in self.feeds]
