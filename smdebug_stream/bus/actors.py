"""The actors that the merge actor starts when it needs them. The engine decides where they run."""

from __future__ import annotations

import asyncio
from concurrent.futures import Future
from typing import Any, NamedTuple, Protocol

from .archive import Archive
from .settings import BusSettings
from .shards.shard import Shard


class ArchiveRequest(Protocol):
    """For what a call returns. Another actor may be given it, and fetch that by itself."""

    def future(self) -> Future[Any]: ...


class ActorHandle(Protocol):
    def submit(self, method: str, *arguments: Any) -> ArchiveRequest: ...

    def end(self) -> None: ...


class StartedShard(NamedTuple):
    actor: ActorHandle
    host: str
    """Empty for the merge actor's own."""
    port: int


class ActorLauncher(Protocol):
    async def start_shard(self, number: int, epoch: str) -> StartedShard: ...

    def archive(self) -> ActorHandle: ...


async def call(actor: ActorHandle, method: str, *arguments: Any) -> Any:
    return await asyncio.wrap_future(actor.submit(method, *arguments).future())


class LocalActorLauncher:
    """Its actors share the merge actor's loop."""

    def __init__(self, settings: BusSettings) -> None:
        self._settings = settings
        self._archive = _Local(Archive(settings.out))

    async def start_shard(self, number: int, epoch: str) -> StartedShard:
        shard = Shard(self._settings, number, epoch)
        return StartedShard(_Local(shard), "", await shard.open(self._settings.host))

    def archive(self) -> ActorHandle:
        return self._archive


class _Local:
    def __init__(self, target: Any) -> None:
        self._target = target

    def submit(self, method: str, *arguments: Any) -> ArchiveRequest:
        work = getattr(self._target, method)(*arguments)
        return _Promise(asyncio.run_coroutine_threadsafe(work, asyncio.get_running_loop()))

    def end(self) -> None:
        self._target.close()


class _Promise:
    def __init__(self, future: Future[Any]) -> None:
        self._future = future

    def future(self) -> Future[Any]:
        return self._future
