"""The bus's end of a TCP connection: an asyncio protocol that splits the bytes into messages."""

from __future__ import annotations

import asyncio
import math
import time
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any, NoReturn

from ...protocol import wire

READ_BYTES = 256 << 10
LIMITED_READ_BYTES = 512
STALLED_BYTES = 1 << 20
"""A peer that has left this much unread gets no more acknowledgements or commands."""
BUSY_ARRIVALS, BUSY_SECONDS = 32, 0.05
"""An event loop counts as busy when this many reads have come within this time."""
PAUSE_SECONDS = 0.005

PendingWork = Awaitable[None] | None
MessageHandler = Callable[[bytes], PendingWork]
"""Handles a message. If it returns an awaitable, that is awaited before the next message."""


class ReadState:
    """The read buffer and the batcher that all connections of one listener share."""

    def __init__(self, size: int = READ_BYTES) -> None:
        self.buffer = memoryview(bytearray(size))
        self.batcher = ReadBatcher()


class Connection(asyncio.BufferedProtocol):
    """One connection, from which whole messages are read.

    It stops reading while bytes wait that nobody has asked for, so a peer with a backlog can't
    starve the others.
    """

    def __init__(
        self, limit: int, reading: ReadState, on_open: Callable[[Connection], None]
    ) -> None:
        self._reading = reading
        self._buffer = reading.buffer
        self._on_open = on_open
        self._splitter = wire.Splitter(limit)
        self._transport: Any = None
        self._take: MessageHandler | None = None
        self._more: asyncio.Future[PendingWork] | None = None
        self._drained: asyncio.Future[None] | None = None
        self._is_paused = False
        self._is_closed = False

    def set_size_limit(self, limit: int) -> None:
        """Accept messages of up to this many bytes from now on."""
        self._splitter.limit = limit

    def limit_reads(self) -> None:
        """Read hardly more than is asked for, and leave the rest in the socket's buffer."""
        self._buffer = self._reading.buffer[:LIMITED_READ_BYTES]

    def unlimit_reads(self) -> None:
        self._buffer = self._reading.buffer

    async def receive_bytes(self) -> bytes:
        """Read one message. Raises `EOFError` when the peer has closed."""
        while (message := self._splitter.take()) is None:
            await self._read_more()
        return message

    async def pass_to(self, take: MessageHandler) -> NoReturn:
        """Give every message to `take`. Unlike `receive_bytes`, most messages then wake no task."""
        self._take = take
        try:
            while True:
                if pending := self._pass_on(take) or await self._read_more():
                    await pending
        finally:
            self._take = None

    async def receive_within(self, seconds: float) -> wire.Packet:
        timer = asyncio.get_running_loop().call_later(seconds, self.close)
        try:
            return wire.decode(await self.receive_bytes())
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

    def _read_more(self) -> Awaitable[PendingWork]:
        if self._is_closed:
            raise EOFError
        if self._is_paused:
            self._is_paused = False
            self._transport.resume_reading()
        self._more = asyncio.get_running_loop().create_future()
        return self._more

    def _pass_on(self, take: MessageHandler) -> PendingWork:
        while (message := self._splitter.take()) is not None:
            if pending := take(message):
                return pending
        return None

    def _pass_on_for(self, waiter: asyncio.Future[PendingWork], take: MessageHandler) -> None:
        try:
            if pending := self._pass_on(take):
                waiter.set_result(pending)
        except Exception as error:
            waiter.set_exception(error)

    # What asyncio calls

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = transport
        self._reading.batcher.note_arrival()
        self._on_open(self)

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._buffer

    def buffer_updated(self, nbytes: int) -> None:
        self._reading.batcher.note_arrival()
        self._splitter.add(self._buffer[:nbytes])
        if len(self._splitter) >= len(self._buffer):
            if not self._is_paused:
                self._is_paused = True
                self._transport.pause_reading()
            _wake(self._more)
        elif self._take and self._more and not self._more.done():
            self._pass_on_for(self._more, self._take)
        else:
            _wake(self._more)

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


def _wake(waiter: asyncio.Future[Any] | None) -> None:
    if waiter and not waiter.done():
        waiter.set_result(None)


class ReadBatcher:
    """Pauses a busy event loop for a moment, so that it reads many ranks' messages at once.

    Waking a process costs more than reading a rank's message, and a thousand ranks send theirs one
    after another. So a busy loop that has read them all sleeps briefly while the next ones arrive.
    """

    def __init__(self) -> None:
        self._arrivals = deque([-math.inf], maxlen=BUSY_ARRIVALS)
        self._has_read = False
        self._is_watching = False

    def note_arrival(self) -> None:
        now = time.monotonic()
        self._arrivals.append(now)
        self._has_read = True
        if not self._is_watching and now - self._arrivals[0] < BUSY_SECONDS:
            self._is_watching = True
            asyncio.get_running_loop().call_soon(self._watch)

    def _watch(self) -> None:
        """Runs once in each iteration of the loop, and sleeps after one that has read nothing."""
        if self._has_read:
            self._has_read = False
            asyncio.get_running_loop().call_soon(self._watch)
        else:
            self._is_watching = False
            time.sleep(PAUSE_SECONDS)
