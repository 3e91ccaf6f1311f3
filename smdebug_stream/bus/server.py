"""Hands each connection at the bus's address to the code for its role."""

from __future__ import annotations

from ..protocol.messages import HostRequest, PublisherHello, SubscriberHello
from ..protocol.wire import Packet, WireError
from .coordinator import Coordinator
from .fanout import serve_subscriber
from .ingest.connection import Connection
from .ingest.listener import Listener
from .ingest.publishers import Ingest
from .requests import serve_host
from .shards.relay import relay


class Server:
    def __init__(self, coordinator: Coordinator) -> None:
        self._coordinator = coordinator
        self._ingest = Ingest(coordinator.sink, coordinator.settings.capture)
        self._listener = Listener(
            coordinator.settings, self._serve, coordinator.tick, coordinator.sequencer.fault
        )

    async def start(self) -> Server:
        await self._listener.open(self._coordinator.settings.host, self._coordinator.settings.port)
        return self

    def close(self) -> None:
        self._listener.close()

    async def _serve(self, connection: Connection, role: str, hello: Packet) -> None:
        match role:
            case "publisher":
                await self._serve_publisher(connection, hello)
            case "subscriber":
                await serve_subscriber(self._coordinator, connection, hello.read(SubscriberHello))
            case "host":
                await serve_host(self._coordinator, connection, hello.read(HostRequest))
            case _:
                raise WireError("the role must be one of publisher, subscriber, host")

    async def _serve_publisher(self, connection: Connection, packet: Packet) -> None:
        coordinator = self._coordinator
        hello: PublisherHello = packet.read(PublisherHello)
        who = hello.identity
        if who.rank >= who.world:
            raise WireError(f"the rank must be below the world size, {who.world}, not {who.rank}")
        coordinator.sink.check_may_join(who)
        shard = await coordinator.shard_manager.address_for(who)
        if shard is None:
            await self._ingest.serve(connection, hello)
        elif hello.can_move:
            connection.send(coordinator.welcome(shard=shard).encode())
        else:
            await relay(connection, packet, shard, coordinator.settings)
