"""The bus's end of one connection."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import Any

from ..events import wire

READ_BYTES = 256 << 10
LITTLE_BYTES = 512
STALLED_BYTES = 1 << 20
"""A peer that has left this much unread gets no more receipts or commands."""


class Connection(asyncio.BufferedProtocol):
    """It stops reading while bytes wait that nobody has asked for, so a peer with a backlog can't
    starve the others."""

    def __init__(self, limit: int, room: memoryview, on_open: Callable[[Connection], None]) -> None:
        """All connections of one loop may read into the same `room`."""
        self._room = self._whole_room = room
        self._on_open = on_open
        self._splitter = wire.Splitter(limit)
        self._transport: Any = None
        self._more: asyncio.Future[None] | None = None
        self._drained: asyncio.Future[None] | None = None
        self._is_paused = False
        self._is_closed = False

    def allow(self, limit: int) -> None:
        """Take messages of up to this many bytes from now on."""
        self._splitter.limit = limit

    def read_little(self) -> None:
        """Until `read_freely`, read hardly more than is asked for."""
        self._room = self._whole_room[:LITTLE_BYTES]

    def read_freely(self) -> None:
        self._room = self._whole_room

    async def receive_bytes(self) -> bytes:
        """One message. Raises `EOFError` when the peer has closed."""
        while (message := self._splitter.take()) is None:
            if self._is_closed:
                raise EOFError
            if self._is_paused:
                self._is_paused = False
                self._transport.resume_reading()
            self._more = asyncio.get_running_loop().create_future()
            await self._more
        return message

    async def receive(self) -> wire.Packet:
        return wire.decode(await self.receive_bytes())

    async def receive_within(self, seconds: float) -> wire.Packet:
        timer = asyncio.get_running_loop().call_later(seconds, self.close)
        try:
            return await self.receive()
        finally:
            timer.cancel()

    def send(self, data: bytes) -> None:
        if not self._transport.is_closing():
            self._transport.write(data)

    def send_unless_stalled(self, data: bytes) -> None:
        if self._transport.get_write_buffer_size() < STALLED_BYTES:
            self.send(data)

    async def flush(self) -> None:
        if self._drained:
            await self._drained
        if self._is_closed:
            raise ConnectionResetError

    def close(self) -> None:
        if self._transport:
            self._transport.close()

    # What asyncio calls

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = transport
        self._on_open(self)

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._room

    def buffer_updated(self, nbytes: int) -> None:
        self._splitter.add(self._room[:nbytes])
        has_backlog = len(self._splitter) >= len(self._room)
        if not _wake(self._more) and has_backlog and not self._is_paused:
            self._is_paused = True
            self._transport.pause_reading()

    def pause_writing(self) -> None:
        self._drained = asyncio.get_running_loop().create_future()

    def resume_writing(self) -> None:
        _wake(self._drained)
        self._drained = None

    def connection_lost(self, error: Exception | None) -> None:
        self._is_closed = True
        self._is_paused = False
        _wake(self._more)
        self.resume_writing()


def _wake(waiter: asyncio.Future[None] | None) -> bool:
    if waiter is None or waiter.done():
        return False
    waiter.set_result(None)
    return True
