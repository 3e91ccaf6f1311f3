"""Puts what publishers send into the merge and the stream, in the merge actor's own process.

What the shards deliver comes here too.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable

from ..events.catalog import TensorInfo
from ..events.records import Event, TensorChunk
from ..events.shard_steps import ShardStep
from ..events.tensors import OFFERED
from ..protocol.frames import Frame, TensorFrame
from ..protocol.messages import Identity, Welcome
from ..protocol.wire import WireError
from .control.evidence import Evidence
from .control.stop_round import StopRound
from .ingest.connection import Connection
from .ingest.peers import Ack, Acknowledgements, Peer, PeerRegistry
from .lifecycle import BusProgress, Lifecycle
from .merge.machine import Merge
from .merge.members import Member, RankConflict
from .shards.deliveries import Admission
from .stream.buffer import Stream
from .stream.sequencer import Sequencer

MAX_ENTRIES = 2_000_000
MAX_PROCESSES = 1_000_000
MAX_BACKLOG_FOR_TENSORS = 32 << 20
"""Large tensors wait while this much is not yet stored, so that they never hold up statistics."""


class LocalSink:
    """The merge actor's `FrameSink`. It ignores frames once the run has ended."""

    def __init__(
        self,
        *,
        run: Lifecycle,
        stream: Stream,
        merge: Merge,
        sequencer: Sequencer,
        peers: PeerRegistry,
        acks: Acknowledgements,
        evidence: Evidence,
        stop_round: StopRound,
        progress: BusProgress,
        welcome: Callable[[], Welcome],
    ) -> None:
        self.connected = peers.here
        self._run = run
        self._stream = stream
        self._merge = merge
        self._sequencer = sequencer
        self._peers = peers
        self._acks = acks
        self._evidence = evidence
        self._stop_round = stop_round
        self._progress = progress
        self._welcome = welcome

    def welcome(self) -> Welcome:
        return self._welcome()

    def check_may_join(self, who: Identity) -> None:
        members = self._merge.members
        if not self._run.open and who.incarnation not in members:
            raise WireError("the run has finished")
        if len(members) >= MAX_PROCESSES:
            raise WireError(f"a run may have at most {MAX_PROCESSES} processes")

    def admit_to_a_shard(self, who: Identity) -> Admission:
        member, ack = self._admit(who)
        return member.attempt, member.through, set(member.beyond), member.ended, ack

    async def join(self, who: Identity, connection: Connection) -> Peer:
        return self.connected.add(Peer(connection, *self._admit(who)))

    def leave(self, peer: Peer) -> None:
        self.connected.remove(peer)

    def indices_of(self, entries: list[TensorInfo]) -> list[int]:
        if not self._run.open:
            return [0] * len(entries)
        if len(self._sequencer.catalog) + len(entries) > MAX_ENTRIES:
            raise WireError(f"a run's catalog may have at most {MAX_ENTRIES} entries")
        return self._sequencer.intern(entries)

    async def intern(self, entries: list[TensorInfo]) -> list[int]:
        return self.indices_of(entries)

    def room_for(self, peer: Peer, frame: Frame) -> Awaitable[None] | None:
        stream = self._stream
        if isinstance(frame, TensorFrame) and not peer.member.is_rank:
            return self._wait(peer, lambda: stream.uncommitted_bytes <= MAX_BACKLOG_FOR_TENSORS)
        return self._wait(peer, lambda: not stream.congested) if stream.congested else None

    def offer(self, incarnation: str, frame: Frame, from_spool: bool) -> None:
        self._progress.frames_from_spools += from_spool
        for record in self._merge.offer(incarnation, frame) if self._run.open else ():
            if isinstance(record, TensorChunk) and record.alert == OFFERED:
                self._evidence.hold(record)
            else:
                self._sequencer.publish(record)

    def offer_bundles(self, bundles: list[ShardStep], frames_from_spools: int) -> None:
        self._progress.frames_from_spools += frames_from_spools
        if self._run.open:
            self._sequencer.publish(*self._merge.offer_bundles(bundles))

    def vanish(self, incarnation: str, time: float) -> None:
        if self._run.open:
            self._sequencer.publish(*self._merge.vanish(incarnation, time, {"how": "vanished"}))
            self._peers.drained.add(incarnation)

    def promise(self, rank: int, step: int) -> None:
        self._stop_round.promise(rank, step)

    def publish(self, event: Event) -> None:
        if self._run.open:
            self._sequencer.publish(event)

    def fault(self, where: str, error: str) -> None:
        self._sequencer.fault(where, error)

    def _admit(self, who: Identity) -> tuple[Member, Ack]:
        self.check_may_join(who)
        try:
            self._sequencer.publish(*self._merge.join(who, self._peers))
        except RankConflict as conflict:
            raise WireError(str(conflict)) from None
        return self._merge.members[who.incarnation], self._acks.of(who.incarnation)

    async def _wait(self, peer: Peer, has_room: Callable[[], bool]) -> None:
        while not has_room():
            peer.ticks_unheard = 0
            await self._stream.wait(has_room, 5)
