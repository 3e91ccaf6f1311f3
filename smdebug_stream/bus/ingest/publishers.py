"""Reads a publisher's connection: a rank's own, or one on which its host sends the rank's spool.

An error of ours closes the publisher's connection, so it comes back and sends all that is not yet
stored. A frame that keeps failing, or that is malformed, is dropped and counted. A publisher is
refused only if it breaks a limit, or can't be served at all.
"""

from __future__ import annotations

import asyncio
import dataclasses
import itertools
import time
from collections import Counter, deque
from collections.abc import Awaitable
from typing import Any, NamedTuple

import msgspec
import numpy as np

from ...events.catalog import MAX_TENSORS, matches
from ...events.records import json_safe
from ...events.rows import Array
from ...events.tensors import SAMPLES
from ...protocol import wire
from ...protocol.frames import (
    LEFT_OUT,
    ExcludedFrame,
    Frame,
    StepFrame,
    TensorFrame,
    check_label,
    in_place_of,
    parse_frame,
)
from ...protocol.messages import (
    CatalogPage,
    ClockOffset,
    Heartbeat,
    Identity,
    PublisherHello,
    Reply,
)
from ...protocol.wire import Kind, Packet, WireError
from ..error_log import ErrorLog, describe
from .connection import Connection, PendingWork
from .peers import Peer
from .shard import Shard

CLOCK_SECONDS = 30.0
HANDOVER_SECONDS = 5.0
REMEMBERED_PAGES = 64
FRAME_TRIES, CONNECTION_TRIES = 5, 40
"""A publisher connects again about four times a second."""
_OUT_OF_ORDER = f"a rank's catalog must come in order, and have at most {MAX_TENSORS} tensors"


class Ingest:
    """Does the handshake with each publisher, and then passes its messages to a shard."""

    def __init__(self, shard: Shard) -> None:
        self.shard = shard
        self.catalogs = _Catalogs(shard)
        self.failures = _Failures(shard)

    async def serve(self, connection: Connection, hello: PublisherHello) -> None:
        shard, who = self.shard, hello.identity
        if hello.from_spool:
            await self._wait_for_own_connection_to_end(who)
        connection.limit_reads()  # or a thousand catalogs would wait here for their ranks to join
        connection.send(shard.settings.welcome(shard.epoch).encode())
        offset: float = (await connection.receive_within(CLOCK_SECONDS)).read(ClockOffset).offset

        peer = None
        try:
            on_our_clock = msgspec.structs.replace(who, started=who.started + offset)
            peer = await shard.join(on_our_clock, connection)
            connection.unlimit_reads()
            await connection.pass_to(_PublisherSession(self, hello, peer, offset).take)
        except (EOFError, _SendAgain):
            pass
        except WireError as error:
            shard.fault(f"reading from rank {who.rank}", str(error)[:500])
            raise
        except Exception as error:
            if not self.failures.may_connect_again(who, error):
                raise WireError(f"it keeps having an error: {describe(error)}") from None
        finally:
            if peer:
                shard.leave(peer)

    async def _wait_for_own_connection_to_end(self, who: Identity) -> None:
        """Hold back a spool until all that its process sent itself has been read."""
        deadline = time.monotonic() + HANDOVER_SECONDS
        while who.incarnation in self.shard.peers and time.monotonic() < deadline:
            await asyncio.sleep(0.01)


class _SendAgain(Exception):
    """Ends a connection, so that its publisher sends a frame again."""


class _Failures:
    """Reports errors in serving publishers, and counts them across each one's connections."""

    def __init__(self, shard: Shard) -> None:
        self._errors = ErrorLog(shard.fault)
        self._of_connections: Counter[str] = Counter()
        self._of_frames: dict[str, tuple[int, int]] = {}
        """By incarnation, the number of the frame that failed last, and how often it did."""

    def report(self, who: Identity, error: Exception) -> None:
        self._errors.add(f"reading from rank {who.rank}", error)

    def may_connect_again(self, who: Identity, error: Exception) -> bool:
        self.report(who, error)
        self._of_connections[who.incarnation] += 1
        return self._of_connections[who.incarnation] < CONNECTION_TRIES

    def may_send_again(self, who: Identity, seq: int, error: Exception) -> bool:
        """Whether to retry a frame. Once one has used up its tries, later ones get none."""
        self.report(who, error)
        if isinstance(error, WireError):
            return False
        last, tries = self._of_frames.get(who.incarnation, (seq, 0))
        tries = tries + 1 if seq == last or tries >= FRAME_TRIES else 1
        self._of_frames[who.incarnation] = seq, tries
        return tries < FRAME_TRIES


class _MappedEntries(NamedTuple):
    """A run of entries in a rank's catalog of tensors, mapped to the run's catalog."""

    start: int
    indices: Array
    """For each of its entries, the index in the run's catalog."""


class _Catalogs:
    """Maps ranks' tensor catalogs to the run's. Most ranks send the same bytes, so it caches."""

    def __init__(self, shard: Shard) -> None:
        self._shard = shard
        self._exclude = shard.settings.capture.exclude
        self._pages: deque[tuple[str, bytes, asyncio.Task[_MappedEntries]]] = deque(
            maxlen=REMEMBERED_PAGES
        )
        """Recent catalog messages. Comparing a message with all is quicker than hashing it."""

    def read(self, role: str, message: bytes) -> asyncio.Task[_MappedEntries]:
        for its_role, known, page in self._pages:
            if (its_role, known) == (role, message) and not (page.done() and page.exception()):
                return page
        page = asyncio.create_task(self._read_anew(role, message))
        self._pages.appendleft((role, message, page))
        return page

    def is_excluded(self, name: str) -> bool:
        """Whether the run must not hold this tensor. A rank sends it until it has our settings."""
        return matches(name.removeprefix(SAMPLES), self._exclude)

    async def _read_anew(self, role: str, message: bytes) -> _MappedEntries:
        page: CatalogPage = wire.decode(message).read(CatalogPage)
        if page.start + len(page.entries) > MAX_TENSORS:
            raise WireError(_OUT_OF_ORDER)
        for entry in page.entries:
            check_label(entry.replicas)
            check_label(entry.shards)
        is_kept = np.array([not self.is_excluded(entry.name) for entry in page.entries], bool)
        indices = np.full(len(is_kept), LEFT_OUT)
        kept = list(itertools.compress(page.entries, is_kept))
        if role:
            kept = [dataclasses.replace(entry, role=role) for entry in kept]
        indices[is_kept] = await self._shard.intern(kept)
        return _MappedEntries(page.start, indices)


class _PublisherSession:
    """Handles one connection's messages, after its handshake."""

    def __init__(self, ingest: Ingest, hello: PublisherHello, peer: Peer, offset: float) -> None:
        self._shard = ingest.shard
        self._catalogs = ingest.catalogs
        self._failures = ingest.failures
        self._who = peer.member.identity
        self._from_spool = hello.from_spool
        self._peer = peer
        self._clock_offset = offset
        self._entries: Any = np.empty(0)
        """For each entry of the publisher's catalog, its index in the run's."""

    def take(self, message: bytes) -> PendingWork:
        self._peer.ticks_unheard = 0
        if wire.kind_of(message) == Kind.CATALOG:
            page = self._catalogs.read(self._who.role, message)
            if not page.done():
                return self._extend_catalog_once_read(page)
            self._extend_catalog(page.result())
            return None
        packet = wire.decode(message)
        if packet.kind == Kind.HEARTBEAT:
            self._heartbeat(packet)
        elif packet.kind == Kind.COMMAND:
            self._reply(packet.read(Reply))
        else:
            try:
                frame = self._frame(packet)
                if room := self._shard.room_for(self._peer, frame):
                    return self._offer_after(room, frame)
                self._offer(frame)
            except Exception as error:
                self._retry_or_drop(packet.seq, error)
        return None

    def _heartbeat(self, packet: Packet) -> None:
        try:
            if event := self._peer.on_heartbeat(packet.read(Heartbeat), time.time()):
                self._shard.heartbeat(event)
        except Exception as error:  # another comes in a second
            self._failures.report(self._who, error)

    def _offer(self, frame: Frame) -> None:
        self._shard.frames_from_spools += self._from_spool
        self._shard.offer(self._peer.member, frame)

    async def _offer_after(self, room: Awaitable[None], frame: Frame) -> None:
        try:
            await room
            self._offer(frame)
        except Exception as error:
            self._retry_or_drop(frame.seq, error)

    def _retry_or_drop(self, seq: int, error: Exception) -> None:
        if self._failures.may_send_again(self._who, seq, error):
            raise _SendAgain
        self._offer(in_place_of(seq))

    async def _extend_catalog_once_read(self, page: asyncio.Task[_MappedEntries]) -> None:
        self._extend_catalog(await asyncio.shield(page))

    def _extend_catalog(self, page: _MappedEntries) -> None:
        known = len(self._entries)
        if page.start > known:
            raise WireError(_OUT_OF_ORDER)
        new = page.indices[known - page.start :]
        self._entries = np.append(self._entries, new) if known else new

    def _reply(self, reply: Reply) -> None:
        if reply.promise is not None:
            self._shard.promise(self._who.incarnation, reply.promise)
        elif reply.snapshots is not None:
            self._shard.snapshots(self._who.incarnation, reply.snapshots)
        elif reply.may_be_killed is not None:
            self._peer.may_be_killed = reply.may_be_killed
        elif reply.ended is not None:
            ended = reply.ended + self._clock_offset
            self._shard.end_of_spool(self._peer.member, ended, json_safe(reply.death))

    def _frame(self, packet: Packet) -> Frame:
        frame = parse_frame(packet, self._who.rank, self._entries, self._clock_offset)
        if isinstance(frame, StepFrame):
            if self._who.kind != "rank" and not frame.follows:
                raise WireError("only a rank may send steps")
            self._peer.idle, self._peer.between_tasks = 0.0, False
        elif isinstance(frame, TensorFrame) and self._catalogs.is_excluded(frame.chunk.tensor):
            return ExcludedFrame(seq=frame.seq)
        return frame
