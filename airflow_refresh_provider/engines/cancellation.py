"""Stopping a refresh from outside, by a timeout or a signal."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from airflow_refresh_provider.errors import Cancelled, TimedOut
from airflow_refresh_provider.timing.durations import describe_duration

log = logging.getLogger(__name__)
_REPEAT_SECONDS = 0.2


class Cancellation:
    def __init__(self, timeout: float | None = None) -> None:
        self.timeout = timeout
        self._error: Cancelled | None = None
        self._interrupts: tuple[Callable[[], None], ...] = ()

    def cancel(self, error: Cancelled | None = None) -> None:
        """Safe to call from any thread."""
        self._error = self._error or error or Cancelled("The refresh was stopped. The target keeps its old contents.")
        for interrupt in self._interrupts:
            try:
                interrupt()
            except Exception as failure:  # The next check still ends the refresh.
                log.warning("Couldn't interrupt the running statement: %s", failure)

    def check(self) -> None:
        if self._error:
            raise self._error

    @contextmanager
    def interrupting(self, interrupt: Callable[[], None]) -> Iterator[None]:
        """Inside, cancelling calls ``interrupt``, and whatever that makes the engine raise becomes ``Cancelled``."""
        self.check()
        outer = self._interrupts
        self._interrupts = (*outer, interrupt)
        try:
            yield
        except Exception:
            if self._error:
                raise self._error from None
            raise
        finally:
            self._interrupts = outer

    @contextmanager
    def timing(self) -> Iterator[None]:
        """Inside, the timeout counts. An interrupt that falls between two statements does nothing, so it is repeated."""
        finished, began = threading.Event(), time.monotonic()

        def watch() -> None:
            while not finished.wait(_REPEAT_SECONDS):
                if self._error:
                    self.cancel()
                elif self.timeout and time.monotonic() - began >= self.timeout:
                    self.cancel(_timed_out(self.timeout))

        threading.Thread(target=watch, name="refresh-cancellation", daemon=True).start()
        try:
            yield
        finally:
            finished.set()


def _timed_out(timeout: float) -> TimedOut:
    return TimedOut(
        f"The refresh timed out after {describe_duration(timeout)}. The target keeps its old contents. "
        "Raise STATEMENT_TIMEOUT, or make the query cheaper."
    )
