"""The watcher of a ``refresh_health`` DAG. A hand-written DAG has no task of ours that could report a fault.

It also passes on the runs that are wanted during a backfill, which only a task can start.
"""

from __future__ import annotations

import asyncio
import time
from collections.abc import AsyncIterator
from functools import partial
from typing import Any

from airflow.sdk import Asset, AssetWatcher
from airflow.triggers.base import BaseEventTrigger, TriggerEvent

from airflow_refresh_provider import compat, settings
from airflow_refresh_provider.assets import dag_asset_uri
from airflow_refresh_provider.runtime.state import watcher_state
from airflow_refresh_provider.watching.spec import WatcherState
from airflow_refresh_provider.watching.watch import Outage


def health_asset(health_dag_id: str, watched_dag_id: str) -> Asset:
    uri = dag_asset_uri(health_dag_id)
    return Asset(name=uri, uri=uri, watchers=[AssetWatcher(name="refresh", trigger=FaultWatcher(watched_dag_id))])


def wanted_run(state: WatcherState | None) -> str | None:
    """The id of a run to start beside a backfill."""
    return state.watch.signal.run_id if state and state.watch.signal and not state.watch.busy else None


def lasting_outages(state: WatcherState | None) -> list[Outage]:
    fault_after = settings.seconds("fault_after")
    # A watcher saves again and again during a fault, so older state is that of a paused DAG.
    if state is None or time.time() - state.saved_at > fault_after + 30:
        return []
    return [outage for outage in state.watch.outages.values() if state.saved_at - outage.since >= fault_after]


class FaultWatcher(BaseEventTrigger):
    def __init__(self, watched_dag_id: str) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.watched_dag_id = watched_dag_id

    def serialize(self) -> tuple[str, dict[str, Any]]:
        return f"{__name__}.{type(self).__name__}", {"watched_dag_id": self.watched_dag_id}

    async def run(self) -> AsyncIterator[TriggerEvent]:
        # Only in memory: after a restart it is better to report again than perhaps never.
        reported: set[float] = set()
        while True:
            await asyncio.sleep(max(settings.seconds("fault_after") / 5, 2))
            state = await compat.ask_airflow(partial(watcher_state, self.watched_dag_id))
            if run_id := wanted_run(state):
                yield TriggerEvent({"run_id": run_id})
            outages = lasting_outages(state)
            if any(outage.since not in reported for outage in outages):
                reported |= {outage.since for outage in outages}
                yield TriggerEvent({"fault": "; ".join(dict.fromkeys(outage.message for outage in outages))})
