"""Hands each connection at the bus's address to the code for its role."""

from __future__ import annotations

from ..protocol.messages import HostRequest, PublisherHello, SubscriberHello
from ..protocol.wire import Packet, WireError
from .coordinator import Hub
from .fanout import serve_subscriber
from .ingest.connection import Connection
from .ingest.listener import Door
from .ingest.publishers import Ingest
from .requests import serve_host
from .shards.relay import relay


class Server:
    def __init__(self, hub: Hub) -> None:
        self._hub = hub
        self._ingest = Ingest(hub.intake, hub.settings.capture)
        self._door = Door(hub.settings, self._serve, hub.tick, hub.sequencer.fault)

    async def start(self) -> Server:
        await self._door.open(self._hub.settings.host, self._hub.settings.port)
        return self

    def close(self) -> None:
        self._door.close()

    async def _serve(self, connection: Connection, role: str, hello: Packet) -> None:
        match role:
            case "publisher":
                await self._serve_publisher(connection, hello)
            case "subscriber":
                await serve_subscriber(self._hub, connection, hello.read(SubscriberHello))
            case "host":
                await serve_host(self._hub, connection, hello.read(HostRequest))
            case _:
                raise WireError("the role must be one of publisher, subscriber, host")

    async def _serve_publisher(self, connection: Connection, packet: Packet) -> None:
        hub = self._hub
        hello: PublisherHello = packet.read(PublisherHello)
        who = hello.identity
        if who.rank >= who.world:
            raise WireError(f"the rank must be below the world size, {who.world}, not {who.rank}")
        hub.intake.check_may_join(who)
        shard = await hub.fleet.address_for(who)
        if shard is None:
            await self._ingest.serve(connection, hello)
        elif hello.can_move:
            connection.send(hub.welcome(shard=shard).encode())
        else:
            await relay(connection, packet, shard, hub.settings)
