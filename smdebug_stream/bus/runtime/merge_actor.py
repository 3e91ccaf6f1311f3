"""The merge actor, which runs a coordinator and its server, and replaces them for each epoch."""

from __future__ import annotations

import asyncio
import contextlib
from collections import deque
from collections.abc import Callable, Coroutine, Iterator
from typing import Any

from ...store.write.writer import Recovered
from ..actors import ActorProxy, ActorUnavailable, PendingCall, R
from ..coordinator import ActorLauncher, Coordinator
from ..ingest.listener import Listener
from ..server import start_server
from ..settings import BusSettings
from ..shard_handles import EpochEnded

START_SECONDS = 2.0
"""How long one call waits for the writer to start an epoch."""


class MergeService:
    """The merge actor's code, which is the same on Ray and on threads.

    It has no coordinator until the writer hands it the state from the store. It is back in that
    condition after a crash, its own or a shard's.
    """

    def __init__(self, settings: BusSettings, launcher: ActorLauncher) -> None:
        self._settings = settings
        self._launcher = launcher
        self._coordinator: Coordinator | None = None
        self._server: Listener | None = None
        self._last_losses: deque[str] = deque(maxlen=2)
        """Why the last epochs ended."""

    async def epoch(self, wait: float = 0.0) -> str | None:
        """The current epoch's id. None if none has started within `wait` seconds."""
        deadline = asyncio.get_running_loop().time() + wait
        while self._coordinator is None and asyncio.get_running_loop().time() < deadline:
            await asyncio.sleep(0.02)
        return self._coordinator.epoch if self._coordinator else None

    async def start(self, recovered: Recovered) -> str:
        """Start an epoch, unless one is running. Returns its id."""
        if self._coordinator is None:
            coordinator = Coordinator(self._settings, recovered, self._launcher, self.end_epoch)
            if recovered.position > coordinator.run.origin:
                coordinator.sequencer.event("recovered", {})
            if len(self._last_losses) == 2 and len(set(self._last_losses)) == 1:
                coordinator.sequencer.fault("running a shard", f"again, {self._last_losses[0]}")
            self._server = await start_server(coordinator)
            self._coordinator = coordinator
            if coordinator.run.open:
                coordinator.shards.start_requested()
        return self._coordinator.epoch

    async def in_epoch(
        self, epoch: str, request: Callable[[Coordinator], Coroutine[Any, Any, R]]
    ) -> R:
        """Pass a call to the coordinator, or raise `EpochEnded` if that has been replaced."""
        if self._coordinator is None or self._coordinator.epoch != epoch:
            raise EpochEnded
        return await request(self._coordinator)

    def end_epoch(self, why: str = "") -> None:
        if why:
            self._last_losses.append(why)
        if self._coordinator and self._server:
            self._server.close()
            self._coordinator.shards.shutdown()
        self._coordinator = self._server = None


class CoordinatorProxy(ActorProxy[Coordinator]):
    """A proxy for the coordinator of one epoch. Its calls fail once that epoch has ended."""

    def __init__(self, merge: ActorProxy[MergeService], epoch: str) -> None:
        self._merge = merge
        self._epoch = epoch

    @classmethod
    def start(
        cls, merge: ActorProxy[MergeService], recover: Callable[[], Recovered]
    ) -> CoordinatorProxy:
        """Connect to the current epoch, or start one from what `recover` returns."""
        epoch = merge.call_blocking(MergeService.epoch)
        return cls(merge, epoch or merge.call_blocking(MergeService.start, recover()))

    @classmethod
    def connect(cls, merge: ActorProxy[MergeService]) -> CoordinatorProxy:
        """Connect to the current epoch. Raises `ActorUnavailable` if the writer starts none."""
        epoch = merge.call_blocking(MergeService.epoch, START_SECONDS)
        if epoch is None:
            raise ActorUnavailable
        return cls(merge, epoch)

    @contextlib.contextmanager
    def direct(self) -> Iterator[CoordinatorProxy]:
        with self._merge.direct() as merge:
            yield CoordinatorProxy(merge, self._epoch)

    def send(self, request: Callable[[Coordinator], Coroutine[Any, Any, R]]) -> PendingCall[R]:
        return self._merge.submit(MergeService.in_epoch, self._epoch, request)

    def kill(self) -> None:
        self._merge.kill()
