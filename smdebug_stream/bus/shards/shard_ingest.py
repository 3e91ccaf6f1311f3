"""A shard's intake: it drops repeats, keeps the steps' rows, and gathers the next delivery."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Sequence
from typing import Any

from ...events.catalog import TensorInfo
from ...events.records import Event
from ...protocol.frames import EventFrame, Frame, StepFrame, TensorFrame
from ...protocol.messages import Identity, Welcome
from ..ingest.connection import Connection
from ..ingest.peers import Ack, Connected, Peer
from ..merge.members import Member
from ..settings import BusSettings
from ..waiters import Waiters
from .deliveries import Admission, Delivery
from .step_buffer import StepBuffer

GATHERING_SECONDS = 0.5
"""What has come waits this long for the shard's other ranks, since each delivery has a cost."""
MAX_CALLS, MAX_BYTES = 20_000, 32 << 20
"""In one delivery. Past these, publishers wait for the next."""


class ShardSink:
    def __init__(self, settings: BusSettings, buffer: StepBuffer, epoch: str) -> None:
        self.connected = Connected()
        self.room = Waiters()
        """Notified when some has been made."""
        self.acks: dict[str, Ack] = {}
        """The latest. One may overtake the answer to its process's joining."""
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
        self._has_news = False
        self._is_urgent = False
        self._news = Waiters()

    async def delivery(self, longest_wait: float) -> Delivery:
        await self._news.wait(lambda: self._has_news, longest_wait)
        if self._has_news:
            await self._news.wait(lambda: self._is_urgent, GATHERING_SECONDS)
        delivery, self._next = self._next, Delivery()
        delivery.bundles = self._buffer.bundle()
        self._asked, self._asking = self._asking, []
        self._has_news = self._is_urgent = False
        self._next_bytes = 0
        self.room.notify()
        return delivery

    def hear(self, answers: Sequence[Any]) -> None:
        asked, self._asked = self._asked, []
        for question, answer in zip(asked, answers, strict=True):
            if not question.done():
                question.set_result(answer)

    # For `Ingest`

    def welcome(self) -> Welcome:
        capture, out = self._settings.capture, self._settings.out
        return Welcome(time=time.time(), epoch=self._epoch, capture=capture, out=out)

    async def join(self, who: Identity, connection: Connection) -> Peer:
        admission: Admission = await self._ask("admit_to_a_shard", who)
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
            self._note_news()

    async def intern(self, entries: list[TensorInfo]) -> list[int]:
        if new := [entry for entry in entries if entry not in self._indices]:
            indices = await self._ask("indices_of", new)
            self._buffer.summarizer.learn(indices, new)
            self._indices.update(zip(new, indices, strict=True))
        return [self._indices[entry] for entry in entries]

    def room_for(self, peer: Peer, frame: Frame) -> Awaitable[None] | None:
        return None if self._has_room(peer, frame) else self._wait_for_room(peer, frame)

    def offer(self, incarnation: str, frame: Frame, from_spool: bool) -> None:
        member = self._members[incarnation]
        is_repeat = member.has(frame.seq)
        self._next.frames_from_spools += from_spool
        call = "offer", (incarnation, frame, False)
        if isinstance(frame, EventFrame) and frame.kind == "exit":  # a restored merge awaits it
            member.ended = frame.time
            self._next.after.append(call)
        elif is_repeat:
            return
        elif isinstance(frame, StepFrame) and not frame.follows:
            self._buffer.add(member, frame)
        elif isinstance(frame, StepFrame):
            self._next.after.append(call)
        else:
            self._next.before.append(call)
            self._next_bytes += len(frame.chunk.data) if isinstance(frame, TensorFrame) else 0
        member.take(frame.seq)  # last, or after an error it would be taken for a repeat
        has_whole_step = self._buffer.largest_group >= max(self._live_ranks, 1)
        self._note_news(is_urgent=has_whole_step or self._next_bytes >= MAX_BYTES)

    def vanish(self, incarnation: str, time: float) -> None:
        self._members[incarnation].ended = time
        self._next.after.append(("vanish", (incarnation, time)))
        self._note_news(is_urgent=True)

    def promise(self, rank: int, step: int) -> None:
        self._pass_on("promise", rank, step, is_urgent=True)

    def publish(self, event: Event) -> None:
        if len(self._next.before) < 2 * MAX_CALLS:  # heartbeats wait for no room
            self._pass_on("publish", event)

    def fault(self, where: str, error: str) -> None:
        self._pass_on("fault", where, error)

    def _pass_on(self, method: str, *arguments: Any, is_urgent: bool = False) -> None:
        self._next.before.append((method, arguments))
        self._note_news(is_urgent)

    async def _ask(self, method: str, argument: Any) -> Any:
        self._next.questions.append((method, (argument,)))
        self._asking.append(question := asyncio.get_running_loop().create_future())
        self._note_news(is_urgent=True)
        answer = await question
        if isinstance(answer, Exception):
            raise answer
        return answer

    def _note_news(self, is_urgent: bool = False) -> None:
        if not self._has_news or (is_urgent and not self._is_urgent):
            self._has_news = True
            self._is_urgent |= is_urgent
            self._news.notify()

    def _has_room(self, peer: Peer, frame: Frame) -> bool:
        if isinstance(frame, StepFrame) and not frame.follows:
            return self._buffer.has_room_for(peer.member.attempt, frame.step)
        calls = len(self._next.before) + len(self._next.after)
        return calls < MAX_CALLS and self._next_bytes < MAX_BYTES

    async def _wait_for_room(self, peer: Peer, frame: Frame) -> None:
        while not self._has_room(peer, frame):
            peer.ticks_unheard = 0
            await self.room.wait(lambda: self._has_room(peer, frame), 5)
