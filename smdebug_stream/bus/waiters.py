"""A condition variable for asyncio, with a timeout and without a lock."""

from __future__ import annotations

import asyncio
from collections.abc import Callable

_TIMER_SLACK = 1e-3


class Waiters:
    """Lets tasks sleep until a condition holds."""

    def __init__(self) -> None:
        self._asleep: set[asyncio.Future[None]] = set()

    async def wait(self, condition: Callable[[], object], timeout: float) -> None:
        """Wait until `condition()` holds or the time is up. It is tested at each `notify`."""
        if condition():
            return
        loop = asyncio.get_running_loop()
        deadline = loop.time() + timeout - _TIMER_SLACK
        waiter: asyncio.Future[None] = loop.create_future()
        timer = loop.call_later(timeout, lambda: self._wake(waiter))
        try:
            while not condition() and loop.time() < deadline:
                waiter = loop.create_future()
                self._asleep.add(waiter)
                await waiter
        finally:
            timer.cancel()

    def notify(self) -> None:
        while self._asleep:
            self._wake(self._asleep.pop())

    def _wake(self, waiter: asyncio.Future[None]) -> None:
        self._asleep.discard(waiter)
        if not waiter.done():
            waiter.set_result(None)
