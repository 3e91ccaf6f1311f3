"""A shard takes in what some publishers send, and collects it into deliveries for the merge.

This is the part that every job runs. `LocalShard` delivers in the merge actor's own process, and
`ShardService` from an actor of its own.
"""

from __future__ import annotations

import abc
import asyncio
import time
from collections import Counter, deque
from collections.abc import Awaitable, Sequence
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from ...events.catalog import TensorInfo
from ...events.records import Event
from ...protocol.frames import EventFrame, Frame, StepFrame
from ...protocol.messages import Identity
from ...protocol.roll_back import SnapshotStatus
from ..actors import with_remote_traceback
from ..merge.bundles import Bundle
from ..merge.members import GroupKey, Member
from ..settings import BusSettings
from ..waiters import Waiters
from .connection import Connection
from .peers import Ack, Peer, RankLiveness, liveness_of
from .step_buffer import StepBuffer

MAX_HEARTBEATS = 40_000
"""In one delivery. They are not subject to backpressure, so further ones are dropped."""
RECONNECT_TICKS = 3
"""An idle Ray actor that has been gone for this long was killed, since it was no longer needed."""

Admission = tuple[GroupKey, int, set[int], float | None, Ack]
"""A process's `group`, `through`, `beyond` and `ended`, and its acknowledgement. The shard has
the rest of its `Member`, which would take five times as long to send."""


class QueryFailure(Struct):
    """The error that the merge actor met while it answered a shard's query."""

    error: Exception
    traceback: str


ShardQuery = Identity | list[TensorInfo]
"""A process that wants to join the run, or tensors that need their indices in the run's catalog."""
ShardQueryResult = Admission | list[int] | QueryFailure


class Delivery(Struct):
    """All that a shard has received since its last delivery. Processes are named by incarnation.

    The merge actor applies the fields in this order. So a rank's steps follow its events, and
    precede its exit.
    """

    faults: list[tuple[str, str]] = []
    """What the shard was doing, and its error."""
    heartbeats: list[Event] = []
    promises: list[tuple[str, int]] = []
    """Replies to a stop request: a process, and the first step at which it can stop."""
    snapshots: list[tuple[str, SnapshotStatus]] = []
    before: list[tuple[str, Frame]] = []
    bundles: list[Bundle] = []
    after: list[tuple[str, Frame]] = []
    drained: list[str] = []
    """Processes that have ended, and whose spools have been read."""
    presence: dict[str, bool] = {}
    """Whether each process that has come or gone is connected now."""
    queries: list[ShardQuery] = []


class Shard(abc.ABC):
    """Tracks its publishers, drops repeated frames, buffers steps, and forwards everything else."""

    def __init__(
        self, settings: BusSettings, epoch: str, buffer: StepBuffer, room: Waiters
    ) -> None:
        """`room` is notified whenever a publisher that has had to wait may be able to go on."""
        self.settings = settings
        self.epoch = epoch
        self.peers: dict[str, Peer] = {}
        """The connected publishers, by incarnation."""
        self.frames_from_spools = 0
        self._buffer = buffer
        self._room = room
        self._connected_ranks: Counter[str] = Counter()
        """By role."""
        self._members: dict[str, Member] = {}
        """Copies of the merge's, in which a frame counts as taken once it has come here."""
        self._acks: dict[str, Ack] = {}
        """Each process's latest. It may arrive before the answer to that process's join query."""
        self._indices: dict[TensorInfo, int] = {}
        self._gone: dict[str, int] = {}
        """For each process that left while it `may_be_killed`, the ticks since."""
        self._next = Delivery()
        self._unanswered: deque[asyncio.Future[Any]] = deque()

    @abc.abstractmethod
    def _deliver_soon(self, is_urgent: bool = False) -> None:
        """Called when something has been added to the next delivery."""

    @abc.abstractmethod
    def _can_deliver(self, peer: Peer, frame: Frame) -> bool:
        """Whether the way to the merge has room for this frame."""

    def _take_delivery(self) -> Delivery:
        delivery, self._next = self._next, Delivery()
        delivery.bundles = self._buffer.bundle()
        return delivery

    def _take_answers(self, answers: Sequence[ShardQueryResult]) -> None:
        for answer in answers:
            if not (query := self._unanswered.popleft()).done():
                query.set_result(answer)

    # For the merge actor

    @property
    def is_buffer_full(self) -> bool:
        return self._buffer.is_full

    def liveness(self) -> dict[GroupKey, RankLiveness]:
        return liveness_of(self.peers.values())

    def tick(self, is_reading: bool) -> None:
        for peer in self.peers.values():
            peer.tick(is_reading)
        self._gone = {who: ticks + 1 for who, ticks in self._gone.items() if who not in self.peers}
        for incarnation in [who for who, ticks in self._gone.items() if ticks > RECONNECT_TICKS]:
            ended, data = time.time() - self._gone.pop(incarnation), {"how": "finished"}
            exit = EventFrame(seq=0, kind="exit", time=ended, data=data)
            self.offer(self._members[incarnation], exit)

    def send_command(self, incarnation: str, message: bytes) -> None:
        if peer := self.peers.get(incarnation):
            peer.connection.send_unless_stalled(message)

    def acknowledge(self, incarnation: str, ack: Ack) -> None:
        self._acks[incarnation] = ack
        if peer := self.peers.get(incarnation):
            peer.acknowledge(ack)

    # For the publishers' connections. A `WireError` refuses the publisher.

    async def join(self, who: Identity, connection: Connection) -> Peer:
        admission: Admission = await self._ask(who)
        (attempt, role), through, beyond, ended, ack = admission
        member = Member(replace(who, role=role), attempt, through, beyond, ended)
        member = self._members.setdefault(who.incarnation, member)
        self._connected_ranks[role] += member.is_rank and who.incarnation not in self.peers
        self._next.presence[who.incarnation] = True
        peer = Peer(connection, member, max(ack, self._acks.get(who.incarnation, ack)))
        self.peers[who.incarnation] = peer
        return peer

    def leave(self, peer: Peer) -> None:
        """Forget a connection that has closed, unless its process has made a newer one."""
        incarnation = peer.member.identity.incarnation
        if self.peers.get(incarnation) is peer:
            del self.peers[incarnation]
            self._connected_ranks[peer.member.identity.role] -= peer.member.is_rank
            if peer.may_be_killed:
                self._gone[incarnation] = 0
            self._next.presence[incarnation] = False
            self._deliver_soon()

    async def intern(self, entries: list[TensorInfo]) -> list[int]:
        """The indices of these tensors in the run's catalog."""
        if new := [entry for entry in entries if entry not in self._indices]:
            indices: list[int] = await self._ask(new)
            if self._buffer.summarizer:
                self._buffer.summarizer.learn(indices, new)
            self._indices.update(zip(new, indices, strict=True))
        return [self._indices[entry] for entry in entries]

    def room_for(self, peer: Peer, frame: Frame) -> Awaitable[None] | None:
        """Backpressure: what to await before the frame is offered, or None if there is room."""
        return None if self._has_room(peer, frame) else self._wait_for_room(peer, frame)

    def offer(self, member: Member, frame: Frame) -> None:
        forwarded = member.identity.incarnation, frame
        if isinstance(frame, EventFrame) and frame.kind == "exit":
            member.ended = frame.time
            self._next.after.append(forwarded)  # even a repeat: a restored merge waits for it
        elif member.has(frame.seq):
            return
        elif not isinstance(frame, StepFrame):
            self._next.before.append(forwarded)
        elif frame.follows:
            self._next.after.append(forwarded)
        else:
            self._buffer.add(member, frame)
        ranks = max(self._connected_ranks[member.identity.role], 1)
        self._deliver_soon(is_urgent=self._buffer.largest_group >= ranks)
        member.take(frame.seq)  # last, or after an error it would be taken for a repeat

    def end_of_spool(self, member: Member, ended: float, death: dict[str, Any]) -> None:
        """Note that a process has ended and all its frames were offered. It may lack an exit."""
        self._next.drained.append(member.identity.incarnation)
        data = death | {"how": "vanished"}
        self.offer(member, EventFrame(seq=0, kind="exit", time=ended, data=data))
        self._deliver_soon(is_urgent=True)

    def promise(self, incarnation: str, step: int) -> None:
        self._next.promises.append((incarnation, step))
        self._deliver_soon(is_urgent=True)

    def snapshots(self, incarnation: str, status: SnapshotStatus) -> None:
        self._next.snapshots.append((incarnation, status))
        self._deliver_soon(is_urgent=True)

    def heartbeat(self, event: Event) -> None:
        if len(self._next.heartbeats) < MAX_HEARTBEATS:
            self._next.heartbeats.append(event)
            self._deliver_soon()

    def fault(self, where: str, error: str) -> None:
        self._next.faults.append((where, error))
        self._deliver_soon()

    async def _ask(self, query: ShardQuery) -> Any:
        """Send a query with the next delivery, and wait for the merge actor's answer."""
        self._next.queries.append(query)
        self._unanswered.append(future := asyncio.get_running_loop().create_future())
        self._deliver_soon(is_urgent=True)
        answer = await future
        if isinstance(answer, QueryFailure):
            raise with_remote_traceback(answer.error, answer.traceback)
        return answer

    def _has_room(self, peer: Peer, frame: Frame) -> bool:
        if isinstance(frame, StepFrame) and not frame.follows:
            attempt, role = peer.member.group
            has_room = self._buffer.has_room_for(attempt, frame.step, role)
            return has_room and self._can_deliver(peer, frame)
        return self._can_deliver(peer, frame)

    async def _wait_for_room(self, peer: Peer, frame: Frame) -> None:
        while not self._has_room(peer, frame):
            peer.ticks_unheard = 0
            await self._room.wait(lambda: self._has_room(peer, frame), 5)
