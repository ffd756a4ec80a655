"""The asset watcher: it asks for a run for as long as the sources differ from those of the last successful one."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import AsyncIterator
from functools import partial
from typing import Any

import msgspec
from airflow.sdk import Asset, AssetWatcher
from airflow.triggers.base import BaseEventTrigger, TriggerEvent

from airflow_refresh_provider import compat, settings
from airflow_refresh_provider.assets import dag_asset_uri
from airflow_refresh_provider.runtime.polling import Subscription
from airflow_refresh_provider.runtime.state import HALT_KEY, WATCHER_KEY, load, save
from airflow_refresh_provider.watching.decision import Decision, decide
from airflow_refresh_provider.watching.readings import Version
from airflow_refresh_provider.watching.spec import Halt, WatcherState, WatchSpec
from airflow_refresh_provider.watching.upstream import UpstreamWait
from airflow_refresh_provider.watching.watch import DEFINITION, Runs, Signal, Watch

log = logging.getLogger(__name__)

_COUNT_WHILE_WAITING = 30
"""A manual or scheduled run can deal with a change that is still waiting."""
_SAVE_SPACING = 3
_AFTER_ERROR = 5


def watched_asset(spec: WatchSpec) -> Asset:
    uri = dag_asset_uri(spec.dag_id)
    return Asset(name=uri, uri=uri, watchers=[AssetWatcher(name="refresh", trigger=UpdateWatcher(spec.to_json()))])


class UpdateWatcher(BaseEventTrigger):
    def __init__(self, spec: str) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.spec = spec

    def serialize(self) -> tuple[str, dict[str, Any]]:
        return f"{__name__}.{type(self).__name__}", {"spec": self.spec}

    async def run(self) -> AsyncIterator[TriggerEvent]:
        spec = WatchSpec.from_json(self.spec)
        with Subscription(spec.sources) as subscription:
            watcher = None
            while True:
                try:
                    watcher = watcher or await _Watcher.resume(spec, subscription)
                    signal = await watcher.next_signal()
                except Exception:  # Airflow would restart us, and what isn't saved yet would be gone.
                    log.exception("The watcher of %s hit an error, and tries again shortly", spec.dag_id)
                    await asyncio.sleep(_AFTER_ERROR)
                else:
                    yield TriggerEvent(msgspec.to_builtins(signal))


class _Watcher:
    def __init__(self, state: WatcherState, subscription: Subscription) -> None:
        self._state, self._spec, self._watch = state, state.spec, state.watch
        self._subscription = subscription
        self._asset = dag_asset_uri(state.spec.dag_id)
        self._fault_after = settings.seconds("fault_after")
        self._saved = self._essence()
        self._counted_at = self._idle_at = 0.0
        self._wait: UpstreamWait | None = None
        self._tick = self._next_tick(0)

    @classmethod
    async def resume(cls, spec: WatchSpec, subscription: Subscription) -> _Watcher:
        stored = await compat.ask_airflow(partial(load, WatcherState, dag_asset_uri(spec.dag_id), WATCHER_KEY))
        watcher = cls(WatcherState(spec, stored.watch if stored else Watch()), subscription)
        if not stored or stored.spec != spec or stored.held:
            watcher._saved = b""
        watcher._watch.keep_only({*spec.sources, *([DEFINITION] if spec.fingerprint else [])})
        return watcher

    async def next_signal(self) -> Signal:
        while True:
            if self._tick is not None and time.time() >= self._tick:
                # What this tick misses waits for the next one, so don't rely on statistics that lag.
                self._tick = self._next_tick(time.time())
                await self._subscription.poll_now(exact=True)
            decision = self._look()
            if decision.state != "due":
                self._wait = self._state.held = None
            elif await self._upstream_is_clear():
                decision = self._look()
            if (decision.state == "due" and not self._state.held) or time.time() >= self._next_count():
                readings, runs = self._subscription.readings(), await self._count_runs()
                decision = self._decide()
                if decision.state == "due" and not self._state.held and self._may_signal():
                    signal, _ = self._watch.request_run(
                        list(decision.triggers), decision.fault, readings, runs, time.time()
                    )
                    self._wait = None
                    log.info("Asking for a run of %s: %s", self._spec.dag_id, decision.why)
                    await self._save()
                    return signal
            await self._rest(decision)

    def _look(self) -> Decision:
        readings = self._subscription.readings()
        if self._spec.fingerprint:
            readings[DEFINITION] = Version(self._spec.fingerprint)
        self._watch.observe(readings, time.time())
        return self._decide()

    def _decide(self) -> Decision:
        fault_after = self._fault_after if self._spec.fingerprint else None
        return decide(self._spec.rules, self._watch, time.time(), fault_after=fault_after)

    def _may_signal(self) -> bool:
        """A run can fall due during a count, before upstream was asked."""
        return not self._spec.upstream or self._wait is not None

    async def _upstream_is_clear(self) -> bool:
        if not self._spec.upstream:
            return False
        self._wait = self._wait or UpstreamWait(self._spec, settings.seconds("upstream_wait"))
        self._state.held = await self._wait.obstacle()
        return self._state.held is None

    async def _count_runs(self) -> Runs:
        watch, dag_id = self._watch, self._spec.dag_id

        def count() -> tuple[Runs, bool]:
            if active := compat.count_runs(dag_id, "queued", "running"):
                running = active if watch.start_seen else compat.count_runs(dag_id, "running")
                return Runs(queued=max(active - running, 0), running=running), True
            runs = Runs(succeeded=compat.count_runs(dag_id, "success"), failed=compat.count_runs(dag_id, "failed"))
            return runs, not watch.shows_failure(runs) or self._may_retry()

        runs, retry = await compat.ask_airflow(count)
        self._counted_at = time.time()
        watch.count(runs, self._counted_at, retry=retry)
        if not watch.busy and not watch.signal:
            self._idle_at = self._counted_at
        return runs

    def _may_retry(self) -> bool:
        signal, baseline = self._watch.signal, self._watch.baseline
        if not signal or not baseline:
            return True
        if any(rule.name in signal.triggers and not rule.retry for rule in self._spec.rules):
            return False
        halt = load(Halt, self._asset, HALT_KEY)
        return halt is None or halt.failed_before != baseline.runs.failed

    def _next_count(self) -> float:
        if self._watch.signal or self._watch.busy:  # Often at first, and less as a run goes on.
            return self._counted_at + min(max((self._counted_at - self._idle_at) / 10, 1), 10 if self._idle_at else 2)
        return self._counted_at + _COUNT_WHILE_WAITING if self._watch.pending else float("inf")

    def _next_tick(self, now: float) -> float | None:
        ticks = (rule.at.tick_after(now) for rule in self._spec.rules if rule.at)
        return min((tick for tick in ticks if tick is not None), default=None)

    def _essence(self) -> bytes:
        return self._watch.essence() + (self._state.held or "").encode()

    async def _save(self) -> None:
        self._state.saved_at, essence = time.time(), self._essence()
        await compat.ask_airflow(partial(save, self._state, self._asset, WATCHER_KEY))
        self._saved = essence

    async def _rest(self, decision: Decision) -> None:
        times = [decision.until, self._tick, self._next_count()]
        if decision.state == "due":
            waited = time.time() - self._wait.since if self._wait else 0
            times.append(time.time() + (min(max(waited / 10, 1), 10) if self._state.held else 0))
        # A lasting fault is saved again and again, which shows its reporter that this watcher is alive.
        beat = self._state.saved_at + self._fault_after / 2 if self._watch.outages else float("inf")
        save_at = self._state.saved_at + _SAVE_SPACING if self._essence() != self._saved else beat
        # Until the first readings come there is nothing to tell, and a first load shouldn't queue behind a save.
        if save_at <= time.time() and decision.state != "starting":
            await self._save()
            times.append(time.time() + self._fault_after / 2 if self._watch.outages else None)
        elif decision.state != "starting":
            times.append(save_at)
        wake = min(moment for moment in times if moment is not None)
        await self._subscription.changed(None if wake == float("inf") else wake - time.time())
