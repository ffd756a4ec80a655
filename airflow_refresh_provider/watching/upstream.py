"""Holding a run back while pipelines upstream are about to change its sources."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping

from airflow_refresh_provider.watching.decision import decide
from airflow_refresh_provider.watching.readings import Reading
from airflow_refresh_provider.watching.spec import WatcherState, WatchSpec
from airflow_refresh_provider.watching.surroundings import Clock, Deployment

START_GRACE = 30
"""How long an upstream that is due may take to start. One that is paused never does."""
MOST_RUNS = 2
"""An upstream that is never idle is waited for through its run in progress and the next."""


class UpstreamWait:
    """One wait, from when a run falls due until it may start."""

    def __init__(self, spec: WatchSpec, deployment: Deployment, clock: Clock, longest: float) -> None:
        self._spec, self._deployment, self._clock = spec, deployment, clock
        self._since = self._last_activity = clock()
        self._deadline = self._since + longest
        self._ends_seen: dict[str, set[float | None]] = defaultdict(set)

    def next_look(self, now: float) -> float:
        """When to ask again: often at first, and less as the wait goes on."""
        return now + min(max((now - self._since) / 10, 1), 10)

    async def reason_to_wait(self) -> str | None:
        if self._clock() >= self._deadline:
            return None
        idle: dict[str, WatcherState | None] = {}
        for upstream in reversed(self._spec.upstream):
            dag_id, state = upstream.dag_id, None
            if upstream.has_watcher:
                state = await self._deployment.load_state(dag_id)
                self._ends_seen[dag_id].add(state.watch.last_end if state else None)
            is_active = await self._deployment.has_active_run(dag_id)
            if is_active:
                self._last_activity = self._clock()
            if len(self._ends_seen[dag_id]) > MOST_RUNS:
                continue
            if is_active:
                return f"waiting for {dag_id} upstream, which is running"
            if upstream.has_watcher:
                idle[dag_id] = state
        return await self._reason_among_idle(idle)

    async def _reason_among_idle(self, idle: dict[str, WatcherState | None]) -> str | None:
        # Poll after reading the states. A run that they show as done has committed, so the poll sees whatever
        # it made due further down, even if that pipeline's own watcher hasn't noticed yet.
        sources = dict(self._spec.sources)
        for known in filter(None, idle.values()):
            sources |= known.spec.sources
        readings, now = await self._deployment.poll_once(sources), self._clock()
        if now - self._last_activity > START_GRACE:
            return None
        for dag_id, state in idle.items():
            if state is None or _is_about_to_run(state, readings, now):
                return f"waiting for {dag_id} upstream, which is due"
        return None


def _is_about_to_run(state: WatcherState, readings: Mapping[str, Reading], now: float) -> bool:
    state.watch.observe({key: readings[key] for key in state.spec.sources if key in readings}, now)
    return decide(state.spec.rules, state.watch, now).state in ("due", "signalled", "running")
