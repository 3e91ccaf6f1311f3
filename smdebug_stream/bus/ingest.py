"""Takes publishers' messages: a rank's own, or those that its host reads from its spool.

It runs in the merge actor or, in a job with shards, in each of those.
"""

from __future__ import annotations

import asyncio
import itertools
import time
from collections.abc import Awaitable
from typing import Any, Protocol

import msgspec
import numpy as np

from ..events import wire
from ..events.capture import Capture
from ..events.catalog import MAX_TENSORS, TensorInfo, matches
from ..events.frames import (
    LEFT_OUT,
    Frame,
    StepFrame,
    TensorFrame,
    UnknownFrame,
    check_label,
    parse_frame,
)
from ..events.messages import (
    CatalogPage,
    ClockOffset,
    Heartbeat,
    Identity,
    PublisherHello,
    Reply,
    Welcome,
)
from ..events.records import Event
from ..events.rows import Array
from ..events.tensors import SAMPLES
from ..events.wire import Kind, Packet, WireError
from .connection import Connection
from .peers import Connected, Peer

CLOCK_SECONDS = 30.0
HANDOVER_SECONDS = 5.0
REMEMBERED_PAGES = 64
_OUT_OF_ORDER = f"a rank's catalog must come in order, and have at most {MAX_TENSORS} tensors"


class Intake(Protocol):
    """Where it all goes. Those that raise `ValueError` refuse the publisher."""

    connected: Connected

    def welcome(self) -> Welcome: ...

    async def join(self, who: Identity, connection: Connection) -> Peer: ...

    def leave(self, peer: Peer) -> None: ...

    async def intern(self, entries: list[TensorInfo]) -> list[int]:
        """Their indices in the run's catalog."""

    def room_for(self, peer: Peer, frame: Frame) -> Awaitable[None] | None:
        """What to wait for first, if anything."""

    def offer(self, incarnation: str, frame: Frame, from_spool: bool) -> None: ...

    def vanish(self, incarnation: str, time: float) -> None: ...

    def promise(self, rank: int, step: int) -> None: ...

    def publish(self, event: Event) -> None: ...

    def skip(self, description: str) -> None:
        """Something from a newer version."""

    def fault(self, where: str, error: str) -> None: ...


class Ingest:
    def __init__(self, intake: Intake, capture: Capture) -> None:
        self._intake = intake
        self._catalogs = _Catalogs(intake, capture)

    async def serve(self, connection: Connection, hello: PublisherHello) -> None:
        intake, who = self._intake, hello.identity
        if hello.from_spool:
            await self._wait_for_own_connection_to_end(who)
        connection.read_little()  # or a thousand catalogs would wait here for their ranks to join
        connection.send(intake.welcome().encode())
        offset: float = (await connection.receive_within(CLOCK_SECONDS)).read(ClockOffset).offset

        peer = None
        try:
            on_our_clock = msgspec.structs.replace(who, started=who.started + offset)
            peer = await intake.join(on_our_clock, connection)
            connection.read_freely()
            await _Publisher(intake, self._catalogs, hello, peer, offset).read(connection)
        except ValueError as error:
            intake.fault(f"reading from rank {who.rank}", str(error)[:500])
            raise
        finally:
            if peer:
                intake.leave(peer)

    async def _wait_for_own_connection_to_end(self, who: Identity) -> None:
        """What the process itself sent last may not have been read yet."""
        deadline = time.monotonic() + HANDOVER_SECONDS
        while who.incarnation in self._intake.connected and time.monotonic() < deadline:
            await asyncio.sleep(0.01)


class _Catalogs:
    """Most ranks send the same pages, byte for byte, so each is read once."""

    def __init__(self, intake: Intake, capture: Capture) -> None:
        self._intake = intake
        self._exclude = capture.exclude
        self._pages: dict[bytes, asyncio.Task[tuple[int, Array]]] = {}

    async def read(self, message: bytes) -> tuple[int, Array]:
        """Where the page starts, and each entry's index in the run's catalog."""
        page = self._pages.get(message)
        if page is None:
            page = self._pages[message] = asyncio.create_task(self._read_anew(message))
            if len(self._pages) > REMEMBERED_PAGES:
                del self._pages[next(iter(self._pages))]
        return page.result() if page.done() else await asyncio.shield(page)

    def is_excluded(self, name: str) -> bool:
        """A rank that began before it had heard from the bus sends what the run must not hold."""
        return matches(name.removeprefix(SAMPLES), self._exclude)

    async def _read_anew(self, message: bytes) -> tuple[int, Array]:
        page: CatalogPage = wire.decode(message).read(CatalogPage)
        if page.start + len(page.entries) > MAX_TENSORS:
            raise WireError(_OUT_OF_ORDER)
        for entry in page.entries:
            check_label(entry.replicas)
            check_label(entry.shards)
        is_kept = np.array([not self.is_excluded(entry.name) for entry in page.entries], bool)
        indices = np.full(len(is_kept), LEFT_OUT)
        kept = list(itertools.compress(page.entries, is_kept))
        indices[is_kept] = await self._intake.intern(kept)
        return page.start, indices


class _Publisher:
    """One connection's messages, after its handshake."""

    def __init__(
        self, intake: Intake, catalogs: _Catalogs, hello: PublisherHello, peer: Peer, offset: float
    ) -> None:
        self._intake = intake
        self._catalogs = catalogs
        self._who = hello.identity
        self._from_spool = hello.from_spool
        self._peer = peer
        self._clock_offset = offset
        self._entries: Any = np.empty(0)
        """For each entry of the publisher's catalog, its index in the run's."""

    async def read(self, connection: Connection) -> None:
        while True:
            message = await connection.receive_bytes()
            self._peer.ticks_unheard = 0
            if wire.kind_of(message) == Kind.CATALOG:
                self._extend_catalog(*await self._catalogs.read(message))
                continue
            packet = wire.decode(message)
            if packet.kind == Kind.HEARTBEAT:
                if event := self._peer.hear(packet.read(Heartbeat), time.time()):
                    self._intake.publish(event)
            elif packet.kind == Kind.COMMAND:
                self._reply(packet.read(Reply))
            else:
                frame = self._frame(packet)
                if waiting := self._intake.room_for(self._peer, frame):
                    await waiting
                self._intake.offer(self._who.incarnation, frame, self._from_spool)

    def _extend_catalog(self, start: int, indices: Array) -> None:
        known = len(self._entries)
        if start > known:
            raise WireError(_OUT_OF_ORDER)
        self._entries = np.append(self._entries, indices[known - start :])

    def _reply(self, reply: Reply) -> None:
        if reply.promise is not None:
            self._intake.promise(self._who.rank, reply.promise)
        elif reply.ended is not None:
            self._intake.vanish(self._who.incarnation, reply.ended + self._clock_offset)
        else:
            self._intake.skip("Replies of an unknown kind")

    def _frame(self, packet: Packet) -> Frame:
        frame = parse_frame(packet, self._who.rank, self._entries, self._clock_offset)
        if isinstance(frame, StepFrame):
            if self._who.role != "rank":
                raise WireError("only a rank may send steps")
            self._peer.idle = 0.0
        elif isinstance(frame, UnknownFrame):
            self._intake.skip(frame.description)
        elif isinstance(frame, TensorFrame) and self._catalogs.is_excluded(frame.chunk.tensor):
            return UnknownFrame(seq=frame.seq, description="")  # only its number is taken
        return frame
