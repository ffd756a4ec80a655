"""Holding a run back while pipelines upstream are about to change its sources."""

from __future__ import annotations

import time
from collections import defaultdict
from functools import partial

from airflow_refresh_provider import compat
from airflow_refresh_provider.assets import dag_asset_uri
from airflow_refresh_provider.runtime.polling import Subscription
from airflow_refresh_provider.runtime.state import WATCHER_KEY, load
from airflow_refresh_provider.watching.decision import decide
from airflow_refresh_provider.watching.spec import WatcherState, WatchSpec

START_GRACE = 30
"""How long an upstream that is due may take to start. One that is paused never does."""
MOST_RUNS = 2
"""An upstream that is never idle is waited for through its run in progress and the next."""


class UpstreamWait:
    """One wait, from when a run falls due until it may start."""

    def __init__(self, spec: WatchSpec, longest: float) -> None:
        self._spec = spec
        self.since = self._last_activity = time.time()
        self._deadline = self.since + longest
        self._ends_seen: dict[str, set[float | None]] = defaultdict(set)

    async def obstacle(self) -> str | None:
        """Why to wait, or None. In that case the DAG's own sources have just been polled."""
        if time.time() >= self._deadline:
            return None
        idle: dict[str, WatcherState | None] = {}
        for upstream in reversed(self._spec.upstream):
            dag_id, state = upstream.dag_id, None
            if upstream.has_watcher:
                state = await compat.ask_airflow(partial(load, WatcherState, dag_asset_uri(dag_id), WATCHER_KEY))
                self._ends_seen[dag_id].add(state.watch.last_end if state else None)
            is_active = await compat.ask_airflow(partial(compat.count_runs, dag_id, "queued", "running"))
            if is_active:
                self._last_activity = time.time()
            if len(self._ends_seen[dag_id]) > MOST_RUNS:
                continue
            if is_active:
                return f"waiting for {dag_id} upstream, which is running"
            if upstream.has_watcher:
                idle[dag_id] = state
        return await self._one_that_is_due(idle)

    async def _one_that_is_due(self, idle: dict[str, WatcherState | None]) -> str | None:
        # Poll after reading the states. A run that they show as done has committed, so the poll sees whatever
        # it made due further down, even if that pipeline's own watcher hasn't noticed yet.
        sources = dict(self._spec.sources)
        for known in filter(None, idle.values()):
            sources |= known.spec.sources
        with Subscription(sources) as subscription:
            await subscription.poll_now()
            readings, now = subscription.readings(), time.time()
        if now - self._last_activity > START_GRACE:
            return None
        for dag_id, state in idle.items():
            if state:
                state.watch.observe({key: readings[key] for key in state.spec.sources if key in readings}, now)
            if not state or decide(state.spec.rules, state.watch, now).state in ("due", "signalled", "running"):
                return f"waiting for {dag_id} upstream, which is due"
        return None
