"""A TCP server that accepts only clients that have the run's token and are of the same release."""

from __future__ import annotations

import asyncio
import contextlib
import hmac
import resource
import socket
import ssl
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

from ... import __version__
from ...protocol import network, wire
from ...protocol.messages import Credentials, Refusal
from ...protocol.wire import Kind, Packet, WireError
from ..error_log import ErrorLog, ReportFault, describe
from ..settings import BusSettings
from .connection import Connection, ReadState

HELLO_BYTES = 16 << 10
HELLO_SECONDS = 5.0
MAX_UNAUTHENTICATED = 8192
"""Connections that have not yet shown the token. Past this, the oldest is closed."""
BACKLOG = 4096

Serve = Callable[[Connection, str, Packet], Awaitable[None]]
"""Serves a connection, given its role and its first message. A `WireError` refuses the peer."""
Redirect = Callable[[Packet], bytes | None]
"""Given a publisher's hello, the answer that sends it elsewhere, if that is known at once."""
MAX_REDIRECT_BYTES = 4096
"""A new socket's buffer is sure to take this much."""


class _FilteringSocket(socket.socket):
    """A listening socket whose `accept` passes over the connections that `finish` deals with."""

    finish: Callable[[socket.socket], bool]

    def accept(self) -> tuple[socket.socket, Any]:
        while True:
            peer, address = super().accept()
            if not self.finish(peer):
                return peer, address
            peer.close()


class Listener:
    """Accepts and authenticates connections, for the merge actor or a shard, and runs its timer."""

    def __init__(
        self,
        settings: BusSettings,
        serve: Serve,
        tick: Callable[[], None],
        report_fault: ReportFault = lambda where, error: None,
        redirect: Redirect | None = None,
    ) -> None:
        """`tick` is called once a second while it is open."""
        self._settings = settings
        self._serve = serve
        self._tick = tick
        self._redirect = redirect
        self._reading = ReadState()
        self._report_fault = report_fault
        self._errors = ErrorLog(report_fault)
        self._releases_reported: set[str] = set()
        self._unauthenticated: dict[Connection, None] = {}
        """A set that keeps its order."""
        self._tasks: set[asyncio.Task[Any]] = set()
        self._server: asyncio.Server | None = None

    async def open(self, host: str, port: int) -> int:
        """Start listening, and return the port."""
        settings = self._settings
        with contextlib.suppress(ValueError, OSError):  # each rank takes a descriptor
            _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
            resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
        tls = tls_context(settings.tls_cert, settings.tls_key) if settings.tls_cert else None
        where: dict[str, Any] = {"host": host, "port": port}
        if network.is_address(host):  # asyncio binds all of a name's, but on "::" refuses IPv4
            listening = _FilteringSocket(fileno=network.bind(host, port).detach())
            listening.finish = self._redirect_at_once
            where = {"sock": listening}
        self._server = await asyncio.get_running_loop().create_server(
            lambda: Connection(HELLO_BYTES, self._reading, self._accept),
            **where,
            backlog=BACKLOG,
            ssl=tls,
            ssl_handshake_timeout=HELLO_SECONDS if tls else None,
        )
        self._start(self._run_timer())
        return int(self._server.sockets[0].getsockname()[1])

    def close(self) -> None:
        if self._server:
            self._server.close()
        for task in self._tasks:
            task.cancel()

    def _start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def _run_timer(self) -> None:
        while True:
            await asyncio.sleep(1)
            try:
                self._tick()
            except Exception as error:
                self._errors.add("keeping time", error)

    def _redirect_at_once(self, peer: socket.socket) -> bool:
        """Redirect a publisher whose hello has come already, as it has when thousands connect.

        This spares it a transport and a task. Any other connection is left unread, for `_handle`.
        """
        if self._redirect is None or self._settings.tls_cert:
            return False
        try:
            message = peer.recv(HELLO_BYTES, socket.MSG_PEEK | socket.MSG_DONTWAIT)
            if wire.read_header(message).length != len(message):
                return False
            hello = wire.decode(message)
            who: Credentials = hello.read(Credentials)
            is_ours = (hello.kind, who.role, who.release) == (Kind.HELLO, "publisher", __version__)
            answer = self._redirect(hello) if is_ours and self._has_token(who) else None
        except Exception:  # `_handle` meets the same error, and answers it
            return False
        if answer is None or len(answer) > MAX_REDIRECT_BYTES:
            return False
        self._reading.batcher.note_arrival()
        with contextlib.suppress(OSError):
            peer.recv(len(message))  # closing with unread bytes would reset the connection
            peer.send(answer, socket.MSG_DONTWAIT)
        return True

    def _has_token(self, who: Credentials) -> bool:
        given = who.token.encode(errors="replace")
        return hmac.compare_digest(given, self._settings.token.encode())

    def _accept(self, connection: Connection) -> None:
        if self._server and not self._server.is_serving():
            connection.close()
        else:
            self._start(self._handle(connection)).add_done_callback(lambda _: connection.close())

    async def _handle(self, connection: Connection) -> None:
        credentials = Credentials()
        try:
            hello = await self._hello(connection)
            credentials = hello.read(Credentials)
            if not self._has_token(credentials):
                raise WireError("the token is wrong")
            if credentials.release != __version__:
                self._refuse_other_release(connection, credentials, hello)
                return
            connection.set_size_limit(wire.MAX_FRAME_BYTES)
            await self._serve(connection, credentials.role, hello)
        except (OSError, asyncio.TimeoutError, EOFError):
            pass
        except WireError as error:
            connection.send(Refusal(reason=str(error)).encode())
        except Exception as error:
            self._errors.add("serving a connection", error)
            if credentials.role != "publisher":  # a publisher is only cut off, and comes back
                connection.send(Refusal(reason=f"it had an error: {describe(error)}").encode())

    def _refuse_other_release(
        self, connection: Connection, who: Credentials, hello: Packet
    ) -> None:
        """Refuse a client. A rank or a follower is reported too, as the run then lacks it."""
        refusal = Refusal.for_releases(client=who.release, bus=__version__)
        connection.send(refusal.encode())
        is_of_the_job = who.role == "publisher" or hello.meta.get("do") == "attend"
        if is_of_the_job and who.release not in self._releases_reported:
            self._releases_reported.add(who.release)
            self._report_fault("joining", f"part of the job is not watched: {refusal.reason}")

    async def _hello(self, connection: Connection) -> Packet:
        self._unauthenticated[connection] = None
        if len(self._unauthenticated) > MAX_UNAUTHENTICATED:
            oldest = next(iter(self._unauthenticated))
            del self._unauthenticated[oldest]
            oldest.close()
        try:
            hello = await connection.receive_within(HELLO_SECONDS)
        finally:
            self._unauthenticated.pop(connection, None)
        if hello.kind != Kind.HELLO:
            raise WireError("the first message must be a hello")
        return hello


def tls_context(certificate: str, key: str) -> ssl.SSLContext:
    """The server's TLS context. `key` is empty if the certificate's file holds it."""
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(certificate, key or None)
    return context
