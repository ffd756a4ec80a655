"""The watchers that run in this process. Nobody else writes their states, so reading one needs no request."""

from __future__ import annotations

import asyncio
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from airflow_refresh_provider.runtime.polling import wait_for_event
from airflow_refresh_provider.watching.spec import WatcherState

_owners: dict[str, object] = {}
_saved: dict[str, str] = {}
_listeners: dict[str, set[asyncio.Event]] = defaultdict(set)


@contextmanager
def running(dag_id: str) -> Iterator[None]:
    """After an edit, the new watcher may start before the old one has ended."""
    _owners[dag_id] = owner = object()
    try:
        yield
    finally:
        if _owners.get(dag_id) is owner:
            del _owners[dag_id]
            _saved.pop(dag_id, None)


def dag_ids() -> list[str]:
    return list(_saved)


def remember(state: WatcherState) -> None:
    if (dag_id := state.spec.dag_id) in _owners:
        _saved[dag_id] = state.to_json()
        for listener in _listeners.get(dag_id, ()):
            listener.set()


def recall(dag_id: str) -> WatcherState | None:
    """A copy of the state as it was last saved."""
    return WatcherState.from_json(_saved[dag_id]) if dag_id in _saved else None


async def wait_for_save(dag_id: str, timeout: float) -> None:
    _listeners[dag_id].add(event := asyncio.Event())
    try:
        await wait_for_event(event, timeout)
    finally:
        _listeners[dag_id].discard(event)
