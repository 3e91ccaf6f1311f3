"""A TCP server, the merge actor's or a shard's. It lets in only those who show the token."""

from __future__ import annotations

import asyncio
import contextlib
import hmac
import logging
import resource
import ssl
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

from ..events import wire
from ..events.messages import Credentials, Refusal
from ..events.wire import Kind, Packet, WireError
from .connection import Connection, Reading
from .settings import BusSettings

log = logging.getLogger("smdebug_stream")

HELLO_BYTES = 16 << 10
HELLO_SECONDS = 5.0
MOST_STRANGERS = 8192
"""Connections that have not yet shown the token. Past this, the oldest is closed."""
BACKLOG = 4096

Serve = Callable[[Connection, str, Packet], Awaitable[None]]
"""Gets a connection, its role and its hello. A `ValueError` is told to the peer."""


class Door:
    def __init__(self, settings: BusSettings, serve: Serve, tick: Callable[[], None]) -> None:
        """`tick` is called once a second while it is open."""
        self._settings = settings
        self._serve = serve
        self._tick = tick
        self._strangers: dict[Connection, None] = {}
        """A set that keeps its order."""
        self._tasks: set[asyncio.Task[Any]] = set()
        self._listener: asyncio.Server | None = None

    async def open(self, host: str, port: int) -> int:
        """Returns the port."""
        settings = self._settings
        with contextlib.suppress(ValueError, OSError):  # each rank takes a descriptor
            _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
            resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
        tls = tls_context(settings.tls_cert, settings.tls_key) if settings.tls_cert else None
        reading = Reading()
        self._listener = await asyncio.get_running_loop().create_server(
            lambda: Connection(HELLO_BYTES, reading, self._accept),
            host,
            port,
            backlog=BACKLOG,
            ssl=tls,
            ssl_handshake_timeout=HELLO_SECONDS if tls else None,
        )
        self._start(self._keep_time())
        return int(self._listener.sockets[0].getsockname()[1])

    def close(self) -> None:
        if self._listener:
            self._listener.close()
        for task in self._tasks:
            task.cancel()

    def _start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def _keep_time(self) -> None:
        while True:
            await asyncio.sleep(1)
            try:
                self._tick()
            except Exception:
                log.exception("smdebug_stream: an error in the bus's tick")

    def _accept(self, connection: Connection) -> None:
        if self._listener and not self._listener.is_serving():
            connection.close()
        else:
            self._start(self._attend(connection)).add_done_callback(lambda _: connection.close())

    async def _attend(self, connection: Connection) -> None:
        try:
            hello = await self._hello(connection)
            credentials: Credentials = hello.read(Credentials)
            given = credentials.token.encode(errors="replace")
            if not hmac.compare_digest(given, self._settings.token.encode()):
                raise WireError("the token is wrong")
            connection.allow(wire.MAX_FRAME_BYTES)
            await self._serve(connection, credentials.role, hello)
        except (OSError, asyncio.TimeoutError, EOFError):
            pass
        except ValueError as error:
            connection.send(Refusal(reason=str(error)).encode())
        except Exception as error:
            connection.send(Refusal(reason=f"a message can't be used: {error!r:.200}").encode())

    async def _hello(self, connection: Connection) -> Packet:
        self._strangers[connection] = None
        if len(self._strangers) > MOST_STRANGERS:
            oldest = next(iter(self._strangers))
            del self._strangers[oldest]
            oldest.close()
        try:
            hello = await connection.receive_within(HELLO_SECONDS)
        finally:
            self._strangers.pop(connection, None)
        if hello.kind != Kind.HELLO:
            raise WireError("the first message must be a hello")
        return hello


def tls_context(certificate: str, key: str) -> ssl.SSLContext:
    """`key` is empty if the certificate's file holds it."""
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(certificate, key or None)
    return context
