"""The watchers that run in this process. Nobody else writes their states, so reading one needs no request."""

from __future__ import annotations

from collections import defaultdict

import msgspec

from airflow_refresh_provider.runtime.wakeup import Wakeup
from airflow_refresh_provider.watching.spec import WatcherState, WatchSpec

_NO_SPEC = WatchSpec("", [], {})
_running: dict[str, Running] = {}
_listeners: dict[str, set[Wakeup]] = defaultdict(set)


class Running:
    """Lists a watcher for as long as the ``with`` block lasts."""

    __slots__ = ("_dag_id", "saved")

    def __init__(self, dag_id: str) -> None:
        self._dag_id = dag_id
        self.saved: tuple[WatchSpec, bytes] | None = None
        """Its state as last saved. The spec never changes, so it is shared and not packed with the rest."""

    def __enter__(self) -> None:
        if earlier := _running.get(self._dag_id):  # After an edit, the new one may start before the old has ended.
            self.saved = earlier.saved
        _running[self._dag_id] = self

    def __exit__(self, *_: object) -> None:
        if _running.get(self._dag_id) is self:
            del _running[self._dag_id]


def dag_ids() -> list[str]:
    return [dag_id for dag_id, watcher in _running.items() if watcher.saved]


def remember(state: WatcherState) -> None:
    if watcher := _running.get(state.spec.dag_id):
        watcher.saved = state.spec, msgspec.msgpack.encode(msgspec.structs.replace(state, spec=_NO_SPEC))
        for listener in _listeners.get(state.spec.dag_id, ()):
            listener.set()


def recall(dag_id: str) -> WatcherState | None:
    """A copy of the state as it was last saved."""
    if not (watcher := _running.get(dag_id)) or not watcher.saved:
        return None
    spec, packed = watcher.saved
    return msgspec.structs.replace(msgspec.msgpack.decode(packed, type=WatcherState), spec=spec)


async def wait_for_save(dag_id: str, timeout: float) -> None:
    _listeners[dag_id].add(saved := Wakeup())
    try:
        await saved.wait(timeout)
    finally:
        _listeners[dag_id].discard(saved)
