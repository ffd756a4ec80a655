"""What a coroutine sleeps on until there is news."""

from __future__ import annotations

import asyncio


class Wakeup:
    """An ``asyncio.Event`` for one waiter, at a tenth of the memory, since each of thousands of watchers has one."""

    __slots__ = ("_is_set", "_waiter")

    def __init__(self) -> None:
        self._is_set = False
        self._waiter: asyncio.Future[None] | None = None

    def set(self) -> None:
        self._is_set = True
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    async def wait(self, timeout: float | None) -> None:
        """Until it is set or the time is up. Either way it is clear afterwards."""
        loop = asyncio.get_running_loop()
        timer = None if timeout is None else loop.call_later(max(timeout, 0), self.set)
        try:
            if not self._is_set:
                self._waiter = loop.create_future()
                await self._waiter
        finally:
            self._is_set, self._waiter = False, None
            if timer:
                timer.cancel()
