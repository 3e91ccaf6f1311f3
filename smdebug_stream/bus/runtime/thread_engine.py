"""Runs the bus's actors as threads of this process.

That process is `import`, a test, or a driver that has to do without Ray.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import sys
import threading
from collections.abc import Callable
from typing import Any

from ..settings import BusSettings
from .driver_engine import DriverOrder, take_over
from .merge_actor import MergeActor, MergeAway
from .rule_actor import run_rule_worker
from .writer_actor import WriterLoop

STOPPING_SECONDS = 10.0


class ThreadEngine:
    def __init__(self, settings: BusSettings) -> None:
        self._merge = MergeActor(settings)
        self._loop = asyncio.new_event_loop()
        self._loop_lock = threading.Lock()
        """Keeps a call from being handed to the loop while it closes."""
        self._stop = threading.Event()
        _start("merge", self._run_loop)
        self._writer = _start("writer", WriterLoop(settings, self._call, self._stop).run)
        for rule_worker in settings.rule_workers:
            _start(rule_worker, run_rule_worker, settings, rule_worker, self._call, self._stop)

    def alive(self) -> bool:
        return not self._stop.is_set()

    def last_words(self) -> str:
        return "it was stopped"

    def stop(self) -> None:
        if self._stop.is_set():
            return
        self._stop.set()
        self._writer.join(STOPPING_SECONDS)
        asyncio.run_coroutine_threadsafe(self._shut(), self._loop).result(STOPPING_SECONDS)
        self._loop.call_soon_threadsafe(self._loop.stop)

    def _run_loop(self) -> None:
        self._loop.run_forever()
        with self._loop_lock:
            self._loop.close()

    def _call(self, method: str, *arguments: Any) -> Any:
        with self._loop_lock:
            if self._stop.is_set():
                raise MergeAway
            call = getattr(self._merge, method)(*arguments)
            future = asyncio.run_coroutine_threadsafe(call, self._loop)
        while not self._stop.is_set():
            if concurrent.futures.wait([future], 0.1).done and not future.cancelled():
                return future.result()
        future.cancel()
        raise MergeAway

    async def _shut(self) -> None:
        await self._merge.close()
        for task in asyncio.all_tasks() - {asyncio.current_task()}:
            task.cancel()
        await asyncio.sleep(0.05)  # for their `finally` blocks


def _start(name: str, target: Callable[..., None], *arguments: Any) -> threading.Thread:
    thread = threading.Thread(target=target, args=arguments, name=name, daemon=True)
    thread.start()
    return thread


def main() -> None:
    """As a driver, until its input closes."""
    order = DriverOrder.read()
    take_over(order.environment)
    ThreadEngine(order.settings)
    sys.stdin.read()
