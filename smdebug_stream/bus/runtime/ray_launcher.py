"""Starts the shards and the archive on Ray, from inside the merge actor. They die with it."""

from __future__ import annotations

import asyncio
import logging
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ...protocol.network import is_loopback
from ..actors import ActorHandle, ArchiveRequest, StartedShard, call
from ..archive import Archive
from ..settings import BusSettings
from ..shards.shard import Shard
from .driver_engine import do_without_pandas, take_over, tune_for_throughput

log = logging.getLogger("smdebug_stream")

SHARD_BYTES = 256 << 20
"""What Ray is told that a shard needs. It spreads evenly only actors that need something."""
ELSEWHERE_SECONDS = 45.0


class ShardActor(Shard):
    def __init__(self, environment: dict[str, str], *arguments: Any) -> None:
        take_over(environment)
        tune_for_throughput()
        do_without_pandas()
        super().__init__(*arguments)

    async def open_on_this_node(self, home: str) -> tuple[str, int] | None:
        """None if it can't work here."""
        if ray.get_runtime_context().get_node_id() == home:
            return "", await self.open(self._settings.host)
        host = ray.util.get_node_ip_address()
        return (host, await self.open(host)) if await self.can_reach_the_run() else None


class ArchiveActor(Archive):
    def __init__(self, environment: dict[str, str], out: str) -> None:
        take_over(environment)
        tune_for_throughput()
        do_without_pandas()
        super().__init__(out)


class RayActorLauncher:
    def __init__(self, settings: BusSettings, environment: dict[str, str]) -> None:
        self._settings = settings
        self._environment = environment
        self._home = ray.get_runtime_context().get_node_id()
        self._here = NodeAffinitySchedulingStrategy(self._home, soft=False)
        self._archive: ActorHandle | None = None

    async def start_shard(self, number: int, epoch: str) -> StartedShard:
        """On any node that ranks can reach and that can reach the run, or else on this one."""
        if not is_loopback(self._settings.host):
            spread = self._start_shard(
                number, epoch, scheduling_strategy="SPREAD", memory=SHARD_BYTES
            )
            try:
                if started := await asyncio.wait_for(spread, ELSEWHERE_SECONDS):
                    return started
            except Exception as error:
                log.warning("smdebug_stream: shard %d can't run elsewhere: %r", number, error)
        started = await self._start_shard(number, epoch, scheduling_strategy=self._here)
        assert started
        return started

    def archive(self) -> ActorHandle:
        if self._archive is None:
            options = {"scheduling_strategy": self._here, "max_restarts": -1}
            self._archive = self._start(ArchiveActor, options, self._settings.out)
        return self._archive

    async def _start_shard(self, number: int, epoch: str, **options: Any) -> StartedShard | None:
        actor = self._start(ShardActor, options, self._settings, number, epoch)
        address = None
        try:
            address = await call(actor, "open_on_this_node", self._home)
        finally:
            if address is None:
                actor.end()
        return address and StartedShard(actor, *address)

    def _start(self, actor: type, options: dict[str, Any], *arguments: Any) -> ActorHandle:
        remote: Any = ray.remote(actor)
        return _OnRay(remote.options(num_cpus=0, **options).remote(self._environment, *arguments))


class _OnRay:
    def __init__(self, handle: Any) -> None:
        self._handle = handle

    def submit(self, method: str, *arguments: Any) -> ArchiveRequest:
        """Ray pickles a tuple whole. It would go through a list, and wrap each item by itself."""
        whole = (tuple(each) if type(each) is list else each for each in arguments)
        return getattr(self._handle, method).remote(*whole)

    def end(self) -> None:
        ray.kill(self._handle)
