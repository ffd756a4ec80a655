"""The watcher of a ``refresh_health`` DAG. A hand-written DAG has no task of ours that could report a fault."""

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
from airflow_refresh_provider.runtime.state import WATCHER_KEY, load
from airflow_refresh_provider.watching.spec import WatcherState
from airflow_refresh_provider.watching.watch import Outage


def health_asset(health_dag_id: str, watched_dag_id: str) -> Asset:
    uri = dag_asset_uri(health_dag_id)
    return Asset(name=uri, uri=uri, watchers=[AssetWatcher(name="refresh", trigger=FaultWatcher(watched_dag_id))])


def lasting_outages(dag_id: str) -> list[Outage]:
    state, now = load(WatcherState, dag_asset_uri(dag_id), WATCHER_KEY), time.time()
    fault_after = settings.seconds("fault_after")
    # A watcher saves again and again during a fault, so older state is that of a paused DAG.
    if state is None or now - state.saved_at > fault_after + 30:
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
            outages = await compat.ask_airflow(partial(lasting_outages, self.watched_dag_id))
            if any(outage.since not in reported for outage in outages):
                reported |= {outage.since for outage in outages}
                yield TriggerEvent({"fault": "; ".join(dict.fromkeys(outage.message for outage in outages))})
