"""Waiting until the load of one run is complete, by its trigger's ``ready_when`` and its ready marker.

A dispatch says which changes are ready for the next run. In a catch-up each run also has an interval of its own, whose
load may be incomplete whatever another run has found.
"""

from __future__ import annotations

import time
from collections.abc import AsyncIterator, Mapping
from functools import partial
from math import inf
from typing import Any

from airflow.triggers.base import BaseTrigger, TriggerEvent

from airflow_refresh_provider import compat, settings
from airflow_refresh_provider.errors import SourceError
from airflow_refresh_provider.runtime.dispatching import UserSystems
from airflow_refresh_provider.runtime.polling import Subscription
from airflow_refresh_provider.runtime.state import load, save
from airflow_refresh_provider.stored import Stored
from airflow_refresh_provider.timing.periods import Period
from airflow_refresh_provider.triggers.waiting import Wait
from airflow_refresh_provider.watching.dispatch.tallies import Question
from airflow_refresh_provider.watching.readings import Fault, Reading, Version, Watched
from airflow_refresh_provider.watching.spec import WatchSpec


class IncompleteLoad(Stored):
    """Why a run waits. That holds until one of ``sources`` changes, or until ``expires_at``."""

    why: str
    sources: dict[str, Watched]
    expires_at: float | None = None
    versions: dict[str, str] = {}
    question: str = ""
    """The run and the conditions that this answers."""

    def time_left(self, readings: Mapping[str, Reading]) -> float:
        if not _versions(readings).items() <= self.versions.items():
            return 0
        return inf if self.expires_at is None else max(self.expires_at - time.time(), 0)


async def incomplete_load(wait: Wait, run_id: str, day: Period | None, patience: float) -> IncompleteLoad | None:
    """In a task: return None once the load is complete, or what it lacks when ``patience`` has run out."""
    spec, key, deadline = wait.spec, f"{wait.key}.load", time.time() + patience
    folders = {name: it for name, it in spec.sources.items() if it.source.files and it.source.files.marker}
    conditions = spec.dispatch.conditions if spec.dispatch else []
    if not folders and not conditions:
        return None
    question = f"{run_id} {spec.dispatch.fingerprint if spec.dispatch else ''}"
    kept = await compat.ask_airflow(partial(load, IncompleteLoad, wait.asset, key))
    found = kept if kept and kept.question == question else None
    with Subscription(folders) as sources:
        while True:
            sources.follow(found.sources if found else {})
            await sources.poll_now(exact=True)
            readings = sources.readings()
            if faults := [it.message for it in readings.values() if isinstance(it, Fault)]:
                raise SourceError("; ".join(faults))
            if found is None or not found.time_left(readings):
                if (found := await compat.ask_airflow(partial(_ask, spec, folders, readings, day))) is None:
                    return None
                # A condition's tables are known only once it has been asked, and their versions must be read before it is.
                if not found.sources.keys() <= readings.keys():
                    continue
                found.versions, found.question = _versions(readings), question
                await compat.ask_airflow(partial(save, found, wait.asset, key))
            if time.time() >= deadline:
                return found
            await sources.changed(min(found.time_left(readings), deadline - time.time()))


def _ask(
    spec: WatchSpec, folders: dict[str, Watched], readings: Mapping[str, Reading], day: Period | None
) -> IncompleteLoad | None:
    for key in folders:
        if day is None and isinstance(reading := readings[key], Version) and reading.waiting:
            return IncompleteLoad(reading.waiting, folders)
    if (dispatch := spec.dispatch) is None:
        return None
    systems = UserSystems(dispatch, spec.sources, reader="")
    for key in folders if day else ():
        count = systems.count(key, Question(dispatch.datings[key], dispatch.calendar, str(day)))
        if lacking := count.unready.get(str(day), None if day in count.tallies else count.if_emptied):
            settles_at = None if count.settles_in is None else time.time() + count.settles_in
            return IncompleteLoad(f"{day}: waiting for {lacking}", folders, settles_at)
    for condition in dispatch.conditions:
        tables = dict(folders)
        if not (answer := systems.ask(condition, day, tables)).is_met:
            why = f"waiting until ready_when gives a row: {' '.join(condition.sql.split())}"
            return IncompleteLoad(f"{day}: {why}" if day else why, tables, answer.holds_until)
    return None


def _versions(readings: Mapping[str, Reading]) -> dict[str, str]:
    """A marker can come with no change in the files that count, so what waits for it is part of a version."""
    return {key: f"{it.token} {it.waiting}" for key, it in readings.items() if isinstance(it, Version)}


class LoadTrigger(BaseTrigger):
    """Fires when an incomplete load is worth asking about again, which only a task can do."""

    def __init__(self, load: str, **kwargs: Any) -> None:
        super().__init__(**kwargs)  # type: ignore[no-untyped-call]
        self.load = load

    def serialize(self) -> tuple[str, dict[str, Any]]:
        return f"{__name__}.{type(self).__name__}", {"load": self.load}

    async def run(self) -> AsyncIterator[TriggerEvent]:
        async with compat.deferred_wait():
            await self._wait()
        yield TriggerEvent("look again")

    async def _wait(self) -> None:
        found, tells_fault_at = IncompleteLoad.from_json(self.load), inf
        with Subscription(found.sources) as sources:
            await sources.poll_now()
            while True:
                readings, now = sources.readings(), time.time()
                has_fault = any(isinstance(it, Fault) for it in readings.values())
                tells_fault_at = min(tells_fault_at, now + settings.seconds("fault_after")) if has_fault else inf
                if (left := min(found.time_left(readings), tells_fault_at - now)) <= 0:
                    break
                await sources.changed(None if left == inf else left)
