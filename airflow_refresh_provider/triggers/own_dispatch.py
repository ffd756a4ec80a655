"""The wait of a sensor or a gate that has dates or a condition. It keeps a dispatch of its own, and carries out its orders."""

from __future__ import annotations

import time
from collections.abc import AsyncIterator
from functools import partial
from math import inf
from typing import Any

from airflow.triggers.base import BaseTrigger, TriggerEvent
from msgspec import field

from airflow_refresh_provider import compat, settings
from airflow_refresh_provider.errors import SourceError
from airflow_refresh_provider.runtime.dispatching import carry_out
from airflow_refresh_provider.runtime.polling import Subscription
from airflow_refresh_provider.runtime.state import load, save
from airflow_refresh_provider.stored import Stored
from airflow_refresh_provider.triggers.waiting import Detection, Wait
from airflow_refresh_provider.watching.decision import decide
from airflow_refresh_provider.watching.dispatch.agenda import Rest
from airflow_refresh_provider.watching.dispatch.alarms import old_change_message
from airflow_refresh_provider.watching.dispatch.spec import DispatchSpec
from airflow_refresh_provider.watching.dispatch.state import Dispatch, Report, last_release_in
from airflow_refresh_provider.watching.dispatch.verdicts import verdict_on
from airflow_refresh_provider.watching.readings import Reading, Version
from airflow_refresh_provider.watching.watch import DEFINITION, Runs


class _Kept(Stored):
    """It is kept however the run ends. A release is used up only by the task's ``Delivery``."""

    dispatch: Dispatch = field(default_factory=Dispatch)
    report: Report | None = None
    old_change_told: float = 0


class OwnDispatch:
    def __init__(self, wait: Wait, spec: DispatchSpec, *, fault_after: float | None = None) -> None:
        self._wait, self._spec, self._kept = wait, spec, _Kept()
        self._fault_after = settings.seconds("fault_after") if fault_after is None else fault_after
        self._saved = b""

    @property
    def why(self) -> str:
        return verdict_on(self._spec, self._kept.dispatch, time.time()).why

    @property
    def unready(self) -> set[str]:
        """The dates that wait for the condition or a marker. Without dates, the keys of the sources that do."""
        agenda = self._kept.dispatch.agenda
        return {period for period, owed in agenda.owed.items() if owed.is_unready} | agenda.lacking.keys()

    async def unready_at_last_look(self) -> set[str]:
        await self._load()
        return self.unready

    @property
    def old_change(self) -> str | None:
        return old_change_message(self._wait.spec.dag_id, self._spec, self._kept.dispatch)

    async def look(self, patience: float) -> Detection | None:
        """In a task: carry out what falls due, until something is released or ``patience`` has run out."""
        deadline, dispatch = time.time() + patience, await self._load()
        if not patience:  # A task that is running anyway saves nothing by a rest.
            dispatch.agenda.counting_rest = dispatch.agenda.asking_rest = Rest()
            dispatch.agenda.again |= dict.fromkeys(dispatch.agenda.faults, 0.0)
        with Subscription(self._wait.spec.sources) as sources:
            sources.follow(dispatch.agenda.awaited)
            await sources.poll_now(exact=not patience)
            while True:
                readings = await self._observe(sources)
                if dispatch.due_at(self._spec, time.time()) <= time.time():
                    await self._carry_out(readings)
                    sources.follow(dispatch.agenda.awaited)
                found, next_look = self._detection(readings)
                if found:
                    return found
                await self._raise_what_must_be_told()
                if time.time() >= deadline:
                    return None
                await sources.changed(min(next_look, deadline) - time.time())

    async def wait_until_needed(self) -> None:
        """In the triggerer, which reads no rows: return when a task has something to do."""
        dispatch = await self._load()
        with Subscription(self._wait.spec.sources) as sources:
            sources.follow(dispatch.agenda.awaited)
            await sources.poll_now()
            while True:
                found, next_look = self._detection(await self._observe(sources))
                if found or next_look <= time.time():
                    return
                await sources.changed(None if next_look == inf else next_look - time.time())

    async def _load(self) -> Dispatch:
        kept = await compat.ask_airflow(partial(load, _Kept, self._wait.asset, self._wait.key))
        if kept and (kept.report is None or kept.report.shape == self._spec.shape):
            self._kept = kept
        elif not self._spec.datings and all(it.source.files for it in self._wait.spec.sources.values()):
            watch = self._kept.dispatch.watch  # The first time, only files that are there count as arrived.
            watch.seen, watch.accepted = dict.fromkeys(self._spec.keys, ""), dict.fromkeys(self._spec.keys, "")
        self._kept.dispatch.watch.keep_only(set(self._spec.keys))
        self._saved = self._kept.dispatch.watch.essence()
        return self._kept.dispatch

    async def _save(self) -> None:
        self._saved = self._kept.dispatch.watch.essence()
        await compat.ask_airflow(partial(save, self._kept, self._wait.asset, self._wait.key))

    async def _observe(self, sources: Subscription) -> dict[str, Reading]:
        self._kept.dispatch.observe(self._spec, readings := sources.readings(), time.time())
        if self._kept.dispatch.watch.essence() != self._saved:
            await self._save()
        return readings

    async def _carry_out(self, readings: dict[str, Reading]) -> None:
        kept, wait = self._kept, self._wait
        kept.dispatch.place_order(self._spec, readings, time.time())
        reader = f"dates of {wait.spec.dag_id} ({wait.key})"
        work = partial(carry_out, wait.spec, kept.dispatch, kept.report, last_release_in(wait.start.accepted), reader)
        kept.report = await compat.ask_airflow(work)
        kept.dispatch.take(kept.report, time.time())
        await self._save()

    def _detection(self, readings: dict[str, Reading]) -> tuple[Detection | None, float]:
        """Return what has been released since the last success, if that is due, or else when to look again."""
        dispatch, wait, now = self._kept.dispatch, self._wait, time.time()
        times = [dispatch.due_at(self._spec, now), *(it.since + self._fault_after for it in dispatch.outages.values())]
        if released := dispatch.released(readings):
            project = {DEFINITION: Version(wait.spec.dbt_project)} if wait.spec.dbt_project else {}
            wait.start.observe(released | project, now)
            if (verdict := decide(wait.spec.rules, wait.start, now)).state == "due":
                signal, baseline = wait.start.request_run(list(verdict.triggers), None, released, Runs(), now)
                signal.dates = dispatch.dates_since(wait.start.accepted) if self._spec.datings else None
                return Detection(signal, baseline), now
            times.append(inf if verdict.until is None else verdict.until)
        return None, min(times)

    async def _raise_what_must_be_told(self) -> None:
        """With no health DAG to tell of a change beyond the look-back, the task fails once, when it has nothing else to do."""
        kept = self._kept
        if lasting := [
            it.message for it in kept.dispatch.outages.values() if time.time() >= it.since + self._fault_after
        ]:
            raise SourceError("; ".join(dict.fromkeys(lasting)))
        if (newest := max(kept.dispatch.agenda.too_old.values(), default=0)) > kept.old_change_told:
            kept.old_change_told = newest
            await self._save()
            raise SourceError(self.old_change)


class DispatchTrigger(BaseTrigger):
    def __init__(self, wait: str, **kwargs: Any) -> None:
        super().__init__(**kwargs)  # type: ignore[no-untyped-call]
        self.wait = wait

    def serialize(self) -> tuple[str, dict[str, Any]]:
        return f"{__name__}.{type(self).__name__}", {"wait": self.wait}

    async def run(self) -> AsyncIterator[TriggerEvent]:
        wait = Wait.from_json(self.wait)
        async with compat.deferred_wait():
            if wait.spec.dispatch:
                await OwnDispatch(wait, wait.spec.dispatch).wait_until_needed()
        yield TriggerEvent("look again")
