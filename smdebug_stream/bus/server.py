"""The bus's TCP server, which routes each connection by its role: publisher, subscriber or host."""

from __future__ import annotations

import asyncio
import ssl

from msgspec.structs import replace

from ..protocol import network, wire
from ..protocol.messages import HostRequest, PublisherHello, SubscriberHello
from ..protocol.wire import Kind, Packet, WireError
from .coordinator import Coordinator
from .fanout import serve_subscriber
from .ingest.connection import Connection, ReadState
from .ingest.listener import Listener
from .ingest.publishers import Ingest
from .settings import BusSettings

RELAY_READ_BYTES = 4096


async def start_server(coordinator: Coordinator) -> Listener:
    """Listen at the bus's address for one epoch, and drive the coordinator's timer."""
    settings = coordinator.settings
    ingest = Ingest(coordinator.shards.local)

    async def serve(connection: Connection, role: str, hello: Packet) -> None:
        match role:
            case "publisher":
                await _serve_publisher(coordinator, ingest, connection, hello)
            case "subscriber":
                await serve_subscriber(coordinator, connection, hello.read(SubscriberHello))
            case "host":
                status = await coordinator.handle_request(hello.read(HostRequest))
                connection.send(status.encode())
                await connection.flush()
            case _:
                raise WireError("the role must be one of publisher, subscriber, host")

    def redirect(packet: Packet) -> bytes | None:
        hello: PublisherHello = packet.read(PublisherHello)
        shard = coordinator.shards.known_address_for(hello.identity) if hello.can_move else None
        return shard and replace(coordinator.welcome(), shard=shard).encode()

    listener = Listener(settings, serve, coordinator.tick, coordinator.sequencer.fault, redirect)
    await listener.open(settings.host, settings.port)
    return listener


async def _serve_publisher(
    coordinator: Coordinator, ingest: Ingest, connection: Connection, packet: Packet
) -> None:
    hello: PublisherHello = packet.read(PublisherHello)
    shard = await coordinator.shards.address_for(hello.identity)
    if shard is None:
        await ingest.serve(connection, hello)
    elif hello.can_move:
        connection.send(replace(coordinator.welcome(), shard=shard).encode())
    else:
        await _relay(connection, packet, shard, coordinator.settings)


async def _relay(
    publisher: Connection, hello: Packet, address: tuple[str, int], settings: BusSettings
) -> None:
    """Proxy a publisher to its shard, if a firewall or a tunnel keeps it from connecting there."""
    host, port = address
    _, shard = await asyncio.get_running_loop().create_connection(
        lambda: Connection(wire.MAX_FRAME_BYTES, ReadState(RELAY_READ_BYTES), lambda _: None),
        host or network.reached_at(settings.host),
        port,
        ssl=_trusting(settings.tls_cert) if settings.tls_cert else None,
    )
    shard.send(wire.encode(Kind.HELLO, hello.meta))
    back = asyncio.create_task(_copy(shard, publisher))
    try:
        await _copy(publisher, shard)
    finally:
        back.cancel()
        shard.close()


async def _copy(source: Connection, target: Connection) -> None:
    try:
        while True:
            target.send(await source.receive_bytes())
            await target.flush()
    except (EOFError, OSError):
        target.close()


def _trusting(certificate: str) -> ssl.SSLContext:
    """A TLS context that skips the host name, since a shard presents the bus's certificate."""
    context = ssl.create_default_context(cafile=certificate)
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    context.check_hostname = False
    return context
