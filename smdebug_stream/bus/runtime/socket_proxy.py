"""Calls an actor on the same host through a Unix socket, which is far cheaper than a call on Ray.

A rule worker calls the merge actor at every step, and each alert waits for two such calls. Requests
and results are pickled, as on Ray. Any process of the host can open an abstract socket, so neither
end unpickles anything until the other has shown its key. The keys travel through Ray.
"""

from __future__ import annotations

import asyncio
import contextlib
import hmac
import pickle
import secrets
import socket
import struct
import traceback
from collections.abc import Callable, Coroutine
from typing import Any, NamedTuple

from ..actors import A, ActorProxy, ActorUnavailable, PendingCall, R, with_remote_traceback

KEY_BYTES = 32
HANDSHAKE_SECONDS = 5.0
_LENGTH = struct.Struct("<Q")


class SocketAddress(NamedTuple):
    """Where an actor's socket is, and the key that each end must show."""

    name: str
    callers_key: bytes
    actors_key: bytes


class SocketServer:
    """The actor's end, which answers each connection's calls in order, on the actor's loop."""

    def __init__(self, actor: object) -> None:
        # An abstract socket has no file that a killed process would leave behind.
        name = f"\0smdebug-stream-{secrets.token_hex(16)}"
        keys = secrets.token_bytes(KEY_BYTES), secrets.token_bytes(KEY_BYTES)
        self._address = SocketAddress(name, *keys)
        self._actor = actor
        self._opening = asyncio.ensure_future(asyncio.start_unix_server(self._serve, name))

    async def address(self) -> SocketAddress:
        """Raises `OSError` on a system that has no abstract sockets."""
        await self._opening
        return self._address

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        hung_up = EOFError, OSError, asyncio.TimeoutError
        with contextlib.suppress(*hung_up), contextlib.closing(writer):
            key = await asyncio.wait_for(reader.readexactly(KEY_BYTES), HANDSHAKE_SECONDS)
            if not hmac.compare_digest(key, self._address.callers_key):
                return
            writer.write(self._address.actors_key)
            while True:
                [length] = _LENGTH.unpack(await reader.readexactly(_LENGTH.size))
                writer.write(await self._answer(await reader.readexactly(length)))

    async def _answer(self, request: bytes) -> bytes:
        try:
            return _framed(_Outcome(await pickle.loads(request)(self._actor)))
        except Exception as error:
            return _framed(_Outcome(None, error, traceback.format_exc()))


class SocketProxy(ActorProxy[A]):
    """The caller's end, for one thread. It blocks in each call, and takes only plain results."""

    def __init__(self, address: SocketAddress) -> None:
        """Raises `OSError` if the actor is not on this host."""
        with contextlib.ExitStack() as opened:
            self._socket = opened.enter_context(socket.socket(socket.AF_UNIX))
            self._reader = opened.enter_context(self._socket.makefile("rb"))
            self._socket.settimeout(HANDSHAKE_SECONDS)
            self._socket.connect(address.name)
            self._socket.sendall(address.callers_key)
            if not hmac.compare_digest(self._reader.read(KEY_BYTES), address.actors_key):
                raise ConnectionRefusedError("the other end is not the actor")
            self._socket.settimeout(None)
            self._opened = opened.pop_all()

    def send(self, request: Callable[[A], Coroutine[Any, Any, R]]) -> PendingCall[R]:
        message = _framed(request)
        try:
            self._socket.sendall(message)
            [length] = _LENGTH.unpack(self._read(_LENGTH.size))
            answer = self._read(length)
        except OSError as error:
            raise ActorUnavailable from error
        outcome: _Outcome[R] = pickle.loads(answer)
        return outcome

    def kill(self) -> None:
        raise NotImplementedError("only the proxy that started an actor can kill it")

    def close(self) -> None:
        self._opened.close()

    def _read(self, length: int) -> bytes:
        data = self._reader.read(length)
        if len(data) < length:
            raise ConnectionResetError("the actor closed the connection")
        return data


class _Outcome(PendingCall[R]):
    """A call that has ended, with its result or its error."""

    def __init__(self, value: R, error: Exception | None = None, trace: str = "") -> None:
        self._value = value
        self._error = error
        self._trace = trace

    def wait(self, timeout: float) -> bool:
        return True

    def result(self) -> R:
        if self._error:
            raise with_remote_traceback(self._error, self._trace)
        return self._value

    async def result_async(self) -> R:
        return self.result()


def _framed(value: object) -> bytes:
    data = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
    return _LENGTH.pack(len(data)) + data
