"""Runs the bus's actors as threads of this process, without Ray.

It is used by the `import` command, by tests, and by the driver process when Ray can't be started.
"""

from __future__ import annotations

import asyncio
import sys
import threading
from collections.abc import Callable
from functools import partial

from ..actors import ActorProxy, LocalProxy
from ..archive import Archive
from ..ingest.shard_service import ShardService
from ..settings import BusSettings
from ..shard_handles import StartedShard
from .driver_engine import DriverConfig, apply_environment
from .merge_actor import MergeService
from .rule_actor import run_rule_worker
from .writer_actor import WriterLoop

STOPPING_SECONDS = 10.0


class LocalActorLauncher:
    """Starts the shards and the archive on the merge actor's own event loop."""

    def __init__(self, settings: BusSettings, loop: asyncio.AbstractEventLoop) -> None:
        self._settings = settings
        self._loop = loop
        self._archive = LocalProxy(Archive(settings.out), loop)

    async def start_shard(self, number: int, epoch: str) -> StartedShard:
        shard = ShardService(self._settings, number, epoch)
        proxy = LocalProxy(shard, self._loop, on_kill=shard.close)
        return StartedShard(proxy, "", await shard.open(self._settings.host))

    def archive(self) -> ActorProxy[Archive]:
        return self._archive


class ThreadEngine:
    """Runs the merge actor's event loop, the writer and each rule worker in a thread of its own."""

    def __init__(self, settings: BusSettings, logs_to_terminal: bool) -> None:
        self._loop = asyncio.new_event_loop()
        self._service = MergeService(settings, LocalActorLauncher(settings, self._loop))
        self._merge = LocalProxy(self._service, self._loop)
        self._stop = threading.Event()
        _start("merge", self._run_loop)
        writer = WriterLoop(settings, self._merge, self._stop, logs_to_terminal)
        self._writer = _start("writer", writer.run)
        for name in settings.rule_workers:
            _start(name, partial(run_rule_worker, settings, name, self._merge, self._stop))

    def alive(self) -> bool:
        return not self._stop.is_set()

    def exit_reason(self) -> str:
        return "it was stopped"

    def stop(self) -> None:
        if self._stop.is_set():
            return
        self._stop.set()
        self._merge.kill()
        self._writer.join(STOPPING_SECONDS)
        asyncio.run_coroutine_threadsafe(self._shutdown(), self._loop).result(STOPPING_SECONDS)
        self._loop.call_soon_threadsafe(self._loop.stop)

    def _run_loop(self) -> None:
        self._loop.run_forever()
        self._loop.close()

    async def _shutdown(self) -> None:
        self._service.end_epoch()
        for task in asyncio.all_tasks() - {asyncio.current_task()}:
            task.cancel()
        await asyncio.sleep(0.05)  # for their `finally` blocks


def _start(name: str, target: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=target, name=name, daemon=True)
    thread.start()
    return thread


def main() -> None:
    """Run as the driver process, until standard input closes."""
    config = DriverConfig.read()
    apply_environment(config.environment)
    ThreadEngine(config.settings, logs_to_terminal=False)
    sys.stdin.read()
