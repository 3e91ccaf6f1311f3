"""Receives what a shard's publishers send, and collects it into deliveries for the merge actor."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Sequence
from typing import Any

from ...events.catalog import TensorInfo
from ...events.records import Event
from ...protocol.frames import EventFrame, Frame, StepFrame, TensorFrame
from ...protocol.messages import Identity, Welcome
from ..actors import with_remote_traceback
from ..ingest.connection import Connection
from ..ingest.peers import Ack, Connected, Peer
from ..merge.members import Member
from ..settings import BusSettings
from ..waiters import Waiters
from .deliveries import (
    Admission,
    Delivery,
    Forwarded,
    ForwardedExit,
    ForwardedFault,
    ForwardedFrame,
    ForwardedPromise,
    QueryFailure,
    ShardQuery,
    ShardQueryResult,
)
from .step_buffer import StepBuffer

GATHERING_SECONDS = 0.5
"""What has come waits this long for the shard's other ranks, since each delivery has a cost."""
MAX_MESSAGES, MAX_BYTES = 20_000, 32 << 20
"""In one delivery. Past these, publishers wait for the next."""


class ShardSink:
    """A shard's `FrameSink`. It drops repeats, buffers steps, and forwards everything else."""

    def __init__(self, settings: BusSettings, buffer: StepBuffer, epoch: str) -> None:
        self.connected = Connected()
        self.room = Waiters()
        """Notified when buffer space has been freed."""
        self.acks: dict[str, Ack] = {}
        """Each process's latest. It may arrive before the answer to that process's join query."""
        self._settings = settings
        self._buffer = buffer
        self._epoch = epoch
        self._members: dict[str, Member] = {}
        """Copies, in which a frame counts as taken once it has come here."""
        self._indices: dict[TensorInfo, int] = {}
        self._live_ranks = 0
        self._next = Delivery()
        self._next_bytes = 0
        self._asking: list[asyncio.Future[Any]] = []
        self._asked: list[asyncio.Future[Any]] = []
        self._has_data = False
        self._is_urgent = False
        self._data_arrived = Waiters()

    async def delivery(self, timeout: float) -> Delivery:
        await self._data_arrived.wait(lambda: self._has_data, timeout)
        if self._has_data:
            await self._data_arrived.wait(lambda: self._is_urgent, GATHERING_SECONDS)
        delivery, self._next = self._next, Delivery()
        delivery.bundles = self._buffer.bundle()
        self._asked, self._asking = self._asking, []
        self._has_data = self._is_urgent = False
        self._next_bytes = 0
        self.room.notify()
        return delivery

    def take_answers(self, answers: Sequence[ShardQueryResult]) -> None:
        asked, self._asked = self._asked, []
        for question, answer in zip(asked, answers, strict=True):
            if not question.done():
                question.set_result(answer)

    # For `Ingest`

    def welcome(self) -> Welcome:
        capture, out = self._settings.capture, self._settings.out
        return Welcome(time=time.time(), epoch=self._epoch, capture=capture, out=out)

    async def join(self, who: Identity, connection: Connection) -> Peer:
        admission: Admission = await self._ask(who)
        attempt, through, beyond, ended, ack = admission
        member = Member(who, attempt, through, beyond, ended)
        member = self._members.setdefault(who.incarnation, member)
        ack = max(ack, self.acks.get(who.incarnation, ack))
        self._live_ranks += member.is_rank and who.incarnation not in self.connected
        self._next.presence[who.incarnation] = True
        return self.connected.add(Peer(connection, member, ack))

    def leave(self, peer: Peer) -> None:
        if self.connected.remove(peer):
            self._live_ranks -= peer.member.is_rank
            self._next.presence[peer.member.identity.incarnation] = False
            self._note_data()

    async def intern(self, entries: list[TensorInfo]) -> list[int]:
        if new := [entry for entry in entries if entry not in self._indices]:
            indices: list[int] = await self._ask(new)
            self._buffer.summarizer.learn(indices, new)
            self._indices.update(zip(new, indices, strict=True))
        return [self._indices[entry] for entry in entries]

    def room_for(self, peer: Peer, frame: Frame) -> Awaitable[None] | None:
        return None if self._has_room(peer, frame) else self._wait_for_room(peer, frame)

    def offer(self, incarnation: str, frame: Frame, from_spool: bool) -> None:
        member = self._members[incarnation]
        is_repeat = member.has(frame.seq)
        self._next.frames_from_spools += from_spool
        message = ForwardedFrame(incarnation, frame)
        if isinstance(frame, EventFrame) and frame.kind == "exit":  # a restored merge awaits it
            member.ended = frame.time
            self._next.after.append(message)
        elif is_repeat:
            return
        elif isinstance(frame, StepFrame) and not frame.follows:
            self._buffer.add(member, frame)
        elif isinstance(frame, StepFrame):
            self._next.after.append(message)
        else:
            self._next.before.append(message)
            self._next_bytes += len(frame.chunk.data) if isinstance(frame, TensorFrame) else 0
        member.take(frame.seq)  # last, or after an error it would be taken for a repeat
        has_whole_step = self._buffer.largest_group >= max(self._live_ranks, 1)
        self._note_data(is_urgent=has_whole_step or self._next_bytes >= MAX_BYTES)

    def vanish(self, incarnation: str, time: float) -> None:
        self._members[incarnation].ended = time
        self._next.after.append(ForwardedExit(incarnation, time))
        self._note_data(is_urgent=True)

    def promise(self, rank: int, step: int) -> None:
        self._forward(ForwardedPromise(rank, step), is_urgent=True)

    def publish(self, event: Event) -> None:
        if len(self._next.before) < 2 * MAX_MESSAGES:  # heartbeats wait for no room
            self._forward(event)

    def fault(self, where: str, error: str) -> None:
        self._forward(ForwardedFault(where, error))

    def _forward(self, message: Forwarded, is_urgent: bool = False) -> None:
        self._next.before.append(message)
        self._note_data(is_urgent)

    async def _ask(self, query: ShardQuery) -> Any:
        """Send a query with the next delivery, and wait for the merge actor's answer."""
        self._next.queries.append(query)
        self._asking.append(question := asyncio.get_running_loop().create_future())
        self._note_data(is_urgent=True)
        answer = await question
        if isinstance(answer, QueryFailure):
            raise with_remote_traceback(answer.error, answer.traceback)
        return answer

    def _note_data(self, is_urgent: bool = False) -> None:
        if not self._has_data or (is_urgent and not self._is_urgent):
            self._has_data = True
            self._is_urgent |= is_urgent
            self._data_arrived.notify()

    def _has_room(self, peer: Peer, frame: Frame) -> bool:
        if isinstance(frame, StepFrame) and not frame.follows:
            return self._buffer.has_room_for(peer.member.attempt, frame.step)
        messages = len(self._next.before) + len(self._next.after)
        return messages < MAX_MESSAGES and self._next_bytes < MAX_BYTES

    async def _wait_for_room(self, peer: Peer, frame: Frame) -> None:
        while not self._has_room(peer, frame):
            peer.ticks_unheard = 0
            await self.room.wait(lambda: self._has_room(peer, frame), 5)
