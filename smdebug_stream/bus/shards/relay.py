"""Passes a publisher's messages to its shard and back, if it can't connect there by itself.

That is a rank behind a firewall or a tunnel.
"""

from __future__ import annotations

import asyncio
import ssl

from ...protocol import network, wire
from ...protocol.wire import Kind, Packet
from ..ingest.connection import Connection, ReadState
from ..settings import BusSettings

_ROOM_BYTES = 4096


async def relay(
    publisher: Connection, hello: Packet, address: tuple[str, int], settings: BusSettings
) -> None:
    host, port = address
    _, shard = await asyncio.get_running_loop().create_connection(
        lambda: Connection(wire.MAX_FRAME_BYTES, ReadState(_ROOM_BYTES), lambda _: None),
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
    """A shard shows the bus's own certificate, which doesn't name it."""
    context = ssl.create_default_context(cafile=certificate)
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    context.check_hostname = False
    return context
