"""What goes out through Airflow's metrics. Each name ends in the DAG's id, since plain StatsD has no tags."""

from __future__ import annotations

import asyncio
import contextvars
import logging
import re
import time
from collections.abc import Mapping
from typing import Any
from weakref import WeakKeyDictionary

from airflow_refresh_provider import compat
from airflow_refresh_provider.runtime import local_watchers
from airflow_refresh_provider.runtime.deployment import AirflowDeployment
from airflow_refresh_provider.stored import digest
from airflow_refresh_provider.watching.lag import Lineage
from airflow_refresh_provider.watching.spec import WatcherState

log = logging.getLogger(__name__)

_INTERVAL = 10
_reporters: WeakKeyDictionary[asyncio.AbstractEventLoop, asyncio.Task[None]] = WeakKeyDictionary()


def _name(metric: str, dag_id: str) -> str:
    plain = re.sub(r"[^A-Za-z0-9_.-]", "_", dag_id)[:180]
    return f"refresh.{metric}.{plain if plain == dag_id else f'{plain}_{digest(dag_id, length=8)}'}"


def count_refresh(dag_id: str, report: Mapping[str, Any], seconds: float) -> None:
    stats, tags = compat.stats(in_task=True), {"dag_id": dag_id}
    stats.incr(_name(f"outcome.{report['outcome']}", dag_id), tags=tags)
    stats.timing(_name("duration", dag_id), seconds * 1000, tags=tags)
    counts = {key: report[key] for key in ("rows_inserted", "rows_deleted")}
    for metric, count in {**counts, "violations": sum(report["violations"].values())}.items():
        stats.incr(_name(metric, dag_id), count=count, tags=tags)
    if "rows" in report:
        stats.gauge(_name("rows", dag_id), report["rows"], tags=tags)


def start_reporting_lags() -> None:
    """One loop reports on all watchers in this process, for as long as it lives."""
    if (loop := asyncio.get_running_loop()) not in _reporters and compat.has_metrics():
        # In a clean context, or its log lines would go to whichever trigger came first.
        _reporters[loop] = contextvars.Context().run(loop.create_task, _report_for_ever())


async def _report_for_ever() -> None:
    while True:
        await asyncio.sleep(_INTERVAL)
        try:
            await _report(local_watchers.dag_ids())
        except Exception:
            log.exception("Couldn't report the pipelines' lags")


async def _report(here: list[str]) -> None:
    states: dict[str, WatcherState] = {}
    deployment, queue, queued = AirflowDeployment(), list(here), set(here)
    for dag_id in queue:
        if state := await deployment.load_state(dag_id):
            states[dag_id] = state
            queue += (above := {it.dag_id for it in state.spec.upstream if it.has_watcher} - queued)
            queued |= above
        await asyncio.sleep(0)  # Thousands of states would hold up the other triggers.
    lineage, now, stats = Lineage.of_watchers(states, states), time.time(), compat.stats(in_task=False)
    for dag_id in states.keys() & here:
        state, tags = states[dag_id], {"dag_id": dag_id}
        if (lag := lineage.lag(dag_id).seconds(now)) is not None:
            stats.gauge(_name("lag_seconds", dag_id), lag, tags=tags)
        stats.gauge(_name("probe_faults", dag_id), len(state.watch.outages), tags=tags)
        stats.gauge(_name("alarms", dag_id), len(state.sounding), tags=tags)
