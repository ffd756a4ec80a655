"""A probe on a daemon thread of its own.

Some drivers insist on one thread, and a call that hangs for good then holds up no pool and no shutdown.
"""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Executor, Future
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

from airflow_refresh_provider import compat
from airflow_refresh_provider.engines.environment import Environment
from airflow_refresh_provider.engines.protocols import Probe
from airflow_refresh_provider.engines.registry import open_probe
from airflow_refresh_provider.model.source import Source
from airflow_refresh_provider.watching.readings import Reading

T = TypeVar("T")


class ProbeThread(Executor):
    def __init__(self, environment: Environment) -> None:
        self.interval: float = 1
        self._environment = environment
        self._probe: Probe | None = None
        self._calls: SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = SimpleQueue()
        threading.Thread(target=self._serve, name="refresh-probe", daemon=True).start()

    def read(self, sources: list[Source], exact: list[Source]) -> asyncio.Future[dict[str, Reading]]:
        return compat.on_thread(self, partial(self._read, sources, exact))

    def close(self) -> None:
        self._calls.put(None)

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        result: Future[T] = Future()
        result.set_running_or_notify_cancel()
        self._calls.put((partial(fn, *args, **kwargs), result))
        return result

    def _read(self, sources: list[Source], exact: list[Source]) -> dict[str, Reading]:
        probe = self._probe = self._probe or open_probe(self._environment, sources[0])
        readings = probe.read(sources) | (probe.read(exact, exact=True) if exact else {})
        self.interval = probe.interval
        return readings

    def _serve(self) -> None:
        for call, result in iter(self._calls.get, None):
            try:
                result.set_result(call())
            except Exception as error:
                result.set_exception(error)
        if self._probe:
            with suppress(Exception):
                self._probe.close()
