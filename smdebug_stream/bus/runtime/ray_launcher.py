"""Starts the shards and the archive as Ray actors, and holds the proxy for calling an actor on Ray.

They are started from inside the merge actor, so Ray ends them when that dies.
"""

from __future__ import annotations

import asyncio
import contextlib
import logging
import re
from collections.abc import Callable, Coroutine, Iterator
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ...protocol.network import is_loopback
from ..actors import A, ActorProxy, ActorUnavailable, PendingCall, R, with_remote_traceback
from ..archive import Archive
from ..ingest.shard_service import ShardService
from ..settings import BusSettings
from ..shard_handles import StartedShard
from .driver_engine import apply_environment, block_pandas, tune_for_throughput
from .socket_proxy import SocketAddress, SocketProxy, SocketServer

log = logging.getLogger("smdebug_stream")

SHARD_BYTES = 256 << 20
"""The memory that a shard asks Ray for. Ray spreads evenly only actors that ask for a resource."""
SPREAD_SECONDS = 45.0
"""How long a shard may take to start on any node, before it is started on the merge actor's."""
_COLOR = re.compile(r"\x1b\[\d+m")
"""Ray colors its tracebacks, and ours go to files."""


class ProxyTarget:
    """The base of a Ray actor that is called through a `RayProxy`."""

    _socket_server: SocketServer | None = None

    async def handle(self, request: Callable[[Any], Coroutine[Any, Any, R]]) -> R:
        return await request(self)

    async def socket_address(self) -> SocketAddress:
        self._socket_server = self._socket_server or SocketServer(self)
        return await self._socket_server.address()


class RayProxy(ActorProxy[A]):
    """A proxy for a Ray actor that derives from `ProxyTarget`.

    A request is pickled whole. That is quicker than passing its arguments to Ray, which would go
    through each list and wrap every item by itself.
    """

    def __init__(self, actor: Any) -> None:
        self._actor = actor

    def send(self, request: Callable[[A], Coroutine[Any, Any, R]]) -> PendingCall[R]:
        with _unwrapped_errors():
            return _RayCall(self._actor.handle.remote(request))

    @contextlib.contextmanager
    def direct(self) -> Iterator[ActorProxy[A]]:
        try:
            with _unwrapped_errors():
                address = ray.get(self._actor.socket_address.remote())
            proxy = SocketProxy[A](address)
        except OSError:  # the actor is on another node
            proxy = None
        with contextlib.closing(proxy) if proxy else contextlib.nullcontext(self) as chosen:
            yield chosen

    def kill(self) -> None:
        ray.kill(self._actor)


class _RayCall(PendingCall[R]):
    """A call on Ray. It holds only an object reference, so it can be sent to another actor."""

    def __init__(self, reference: Any) -> None:
        self._reference = reference

    def wait(self, timeout: float) -> bool:
        return bool(ray.wait([self._reference], timeout=timeout)[0])

    def result(self) -> R:
        with _unwrapped_errors():
            return ray.get(self._reference)

    async def result_async(self) -> R:
        with _unwrapped_errors():
            return await asyncio.wrap_future(self._reference.future())


@contextlib.contextmanager
def _unwrapped_errors() -> Iterator[None]:
    """Turn Ray's exceptions into those that a call to a local actor would raise."""
    try:
        yield
    except ray.exceptions.RayTaskError as error:
        cause = with_remote_traceback(error.cause, _COLOR.sub("", str(error)))
        raise cause from cause.__cause__
    except ray.exceptions.RayActorError as error:
        raise ActorUnavailable from error


class ShardActor(ShardService, ProxyTarget):
    """A shard in a Ray worker process."""

    def __init__(
        self, environment: dict[str, str], settings: BusSettings, number: int, epoch: str
    ) -> None:
        _set_up(environment)
        super().__init__(settings, number, epoch)

    async def open_on_this_node(self, merge_node: str) -> tuple[str, int] | None:
        """Start listening, and return the address. None if this node can't reach the run."""
        if ray.get_runtime_context().get_node_id() == merge_node:
            return "", await self.open(self.settings.host)
        host = ray.util.get_node_ip_address()
        return (host, await self.open(host)) if await self.can_reach_the_run() else None


class ArchiveActor(Archive, ProxyTarget):
    """The archive in a Ray worker process."""

    def __init__(self, environment: dict[str, str], out: str) -> None:
        _set_up(environment)
        super().__init__(out)


def _set_up(environment: dict[str, str]) -> None:
    apply_environment(environment)
    tune_for_throughput()
    block_pandas()


class RayActorLauncher:
    """Starts the shards and the archive on Ray, and chooses their nodes."""

    def __init__(self, settings: BusSettings, environment: dict[str, str]) -> None:
        self._settings = settings
        self._environment = environment
        self._node = ray.get_runtime_context().get_node_id()
        self._here = NodeAffinitySchedulingStrategy(self._node, soft=False)
        self._archive: ActorProxy[Archive] | None = None

    async def start_shard(self, number: int, epoch: str) -> StartedShard:
        """Start it on any node that ranks can reach and that can reach the run, or else here."""
        if not is_loopback(self._settings.host):
            spread = self._start_shard(
                number, epoch, scheduling_strategy="SPREAD", memory=SHARD_BYTES
            )
            try:
                if started := await asyncio.wait_for(spread, SPREAD_SECONDS):
                    return started
            except Exception:
                log.warning("smdebug_stream: shard %d can't run elsewhere", number, exc_info=True)
        started = await self._start_shard(number, epoch, scheduling_strategy=self._here)
        assert started
        return started

    def archive(self) -> ActorProxy[Archive]:
        if self._archive is None:
            options = {"scheduling_strategy": self._here, "max_restarts": -1}
            self._archive = RayProxy(self._start(ArchiveActor, options, self._settings.out))
        return self._archive

    async def _start_shard(self, number: int, epoch: str, **options: Any) -> StartedShard | None:
        actor = self._start(ShardActor, options, self._settings, number, epoch)
        proxy = RayProxy[ShardActor](actor)
        address = None
        try:
            address = await proxy.call(ShardActor.open_on_this_node, self._node)
        finally:
            if address is None:
                proxy.kill()
        return address and StartedShard(RayProxy(actor), *address)

    def _start(self, actor: type, options: dict[str, Any], *arguments: Any) -> Any:
        remote: Any = ray.remote(actor)
        return remote.options(num_cpus=0, **options).remote(self._environment, *arguments)
