"""A sensor's wait for a change, in the triggerer or in a worker."""

from __future__ import annotations

import time
from collections.abc import AsyncIterator
from functools import partial
from typing import Any

import msgspec
from airflow.triggers.base import BaseTrigger, TriggerEvent

from airflow_refresh_provider import compat, settings
from airflow_refresh_provider.runtime.polling import Subscription
from airflow_refresh_provider.runtime.state import load, save
from airflow_refresh_provider.stored import Stored
from airflow_refresh_provider.watching.decision import decide
from airflow_refresh_provider.watching.readings import Version
from airflow_refresh_provider.watching.spec import WatchSpec
from airflow_refresh_provider.watching.watch import DEFINITION, Baseline, Runs, Signal, Watch


class Timers(Stored):
    watch: Watch


class Wait(Stored):
    spec: WatchSpec
    start: Watch
    """As the DAG's last successful run left it."""
    asset: str | None
    key: str


class Detection(Stored):
    signal: Signal
    baseline: Baseline


async def wait_for_change(
    wait: Wait, patience: float | None = None, *, fault_after: float | None = None
) -> Detection | None:
    """None once ``patience`` has run out. With 0 it takes one exact look."""
    stored = await compat.ask_airflow(partial(load, Timers, wait.asset, wait.key))
    watch = stored.watch if stored and stored.watch.accepted_at == wait.start.accepted_at else wait.start
    project = {DEFINITION: Version(wait.spec.dbt_project)} if wait.spec.dbt_project else {}
    watch.keep_only({*wait.spec.sources, *project})
    deadline = None if patience is None else time.time() + patience
    fault_after = settings.seconds("fault_after") if fault_after is None else fault_after
    saved = watch.essence()
    with Subscription(wait.spec.sources) as subscription:
        # What the loop holds may be older than the versions that the last run handled.
        await subscription.poll_now(exact=patience == 0)
        while True:
            readings, now = subscription.readings() | project, time.time()
            watch.observe(readings, now)
            if watch.essence() != saved:
                saved = watch.essence()
                await compat.ask_airflow(partial(save, Timers(watch), wait.asset, wait.key))
            verdict = decide(wait.spec.rules, watch, now, fault_after=fault_after)
            if verdict.state == "due":
                return Detection(*watch.request_run(list(verdict.triggers), verdict.fault, readings, Runs(), now))
            if deadline is not None and now >= deadline:
                return None
            wake = min((moment for moment in (verdict.until, deadline) if moment is not None), default=None)
            await subscription.changed(None if wake is None else wake - time.time())


class ChangeTrigger(BaseTrigger):
    def __init__(self, wait: str, **kwargs: Any) -> None:
        super().__init__(**kwargs)  # type: ignore[no-untyped-call]
        self.wait = wait

    def serialize(self) -> tuple[str, dict[str, Any]]:
        return f"{__name__}.{type(self).__name__}", {"wait": self.wait}

    async def run(self) -> AsyncIterator[TriggerEvent]:
        async with compat.deferred_wait():
            detection = await wait_for_change(Wait.from_json(self.wait))
        yield TriggerEvent(msgspec.json.encode(detection).decode())
