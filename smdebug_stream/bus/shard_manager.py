"""Assigns ranks to shards, and passes what the shards deliver through the merge into the stream."""

from __future__ import annotations

import asyncio
import math
import traceback
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable

from ..events.catalog import TensorInfo
from ..events.digest import MAX_RANKS_IN_FULL
from ..events.records import StepRecord, TensorChunk
from ..events.tensors import OFFERED
from ..protocol.frames import Frame, in_place_of
from ..protocol.messages import Identity
from ..protocol.wire import WireError
from ..store.commit_metadata import Piece
from ..store.write.shard_writer import Share
from .actors import R
from .control.evidence import Evidence
from .control.roll_back import RollBackControl
from .control.snapshots import RunningJob
from .control.stop_round import StopRound
from .error_log import ErrorLog
from .ingest.peers import Acknowledgements, PeerRegistry, ShardHandle
from .ingest.shard import Admission, Delivery, QueryFailure, ShardQuery, ShardQueryResult
from .ingest.shard_service import StepPlacement
from .merge.bundles import Bundle, MergedStep
from .merge.machine import Merge, Merged
from .merge.members import JoinRefused
from .settings import BusSettings
from .shard_handles import LOCAL, LocalShard, RemoteShard, StartedShard
from .stream import Sequencer

RANKS_PER_HOST = 8
MAX_ENTRIES = 2_000_000
MAX_PROCESSES = 1_000_000


def shard_of(who: Identity, requested: int | None) -> int:
    """The number of the shard that reads this rank. A job's only shard is the `LOCAL` one.

    Launchers number a host's ranks consecutively, so a shard gets whole hosts where it can.
    """
    shards = requested or math.ceil(who.world / MAX_RANKS_IN_FULL)
    if shards == 1:
        return LOCAL
    block = math.ceil(who.world / shards)
    if block > RANKS_PER_HOST:
        block += -block % RANKS_PER_HOST
    return who.rank // block


class ShardManager:
    """Runs the shards of one epoch, and applies their deliveries until the run has ended."""

    def __init__(
        self,
        settings: BusSettings,
        epoch: str,
        merge: Merge,
        sequencer: Sequencer,
        start_shard: Callable[[int], Awaitable[StartedShard]],
        on_lost: Callable[[str], None],
    ) -> None:
        self.local = LocalShard(settings, epoch, sequencer.stream, self._receive)
        self.peers = PeerRegistry(merge)
        self.peers.shards.append(self.local)
        self.acks = Acknowledgements(merge, self.peers, sequencer.stream.end)
        self.evidence = Evidence(sequencer, merge, self.peers)
        self.stop_round = StopRound(self.peers.tell, sequencer.event)
        self.stored_by_shards: set[int] = set()
        """The positions of records that are in the stream, but that the writer must not store."""
        self._requested = settings.shards
        self._merge = merge
        self._sequencer = sequencer
        self._run = sequencer.run
        self._start_shard = start_shard
        self._on_lost = on_lost
        self._errors = ErrorLog(sequencer.fault)
        self._remote: dict[int, RemoteShard] = {}
        self._rolls_back = settings.capture.roll_back
        self._roll_back: RollBackControl | None = None

    @property
    def roll_back(self) -> RollBackControl | None:
        """That of the latest attempt, if `--roll-back` is on and a rank has joined."""
        attempt, members = self._merge.attempt, self._merge.ranks()
        if not self._rolls_back or not members:
            return None
        if self._roll_back is None or self._roll_back.attempt != attempt:
            job = RunningJob(
                self.peers.tell,
                self.peers.tell_all,
                self.evidence.first_step_all_can_reach,
                self._is_ending,
                self._sequencer.event,
            )
            world = next(iter(members.values())).identity.world
            self._roll_back = RollBackControl(job, attempt, world)
        return self._roll_back

    def _is_ending(self) -> bool:
        members = self._merge.ranks().values()
        return self.stop_round.has_begun or any(each.ended is not None for each in members)

    def start_requested(self) -> None:
        """Start the shards that `--shards` asks for. Others start when their first rank comes."""
        for number in range(self._requested or 0) if self._requested != 1 else ():
            self._get_or_start(number)

    @property
    def all_started(self) -> bool:
        return all(shard.started.done() for shard in self._remote.values())

    @property
    def all_responsive(self) -> bool:
        return all(shard.is_responsive for shard in self._remote.values())

    @property
    def is_buffer_full(self) -> bool:
        remote = (shard.status.is_buffer_full for shard in self._remote.values())
        return self.local.is_buffer_full or any(remote)

    @property
    def frames_from_spools(self) -> int:
        remote = (shard.status.frames_from_spools for shard in self._remote.values())
        return self.local.frames_from_spools + sum(remote)

    async def address_for(self, who: Identity) -> tuple[str, int] | None:
        """The address of a publisher's shard, or None for the local one. May raise `WireError`."""
        self._check_may_join(who)
        number = shard_of(who, self._requested)
        if number == LOCAL:
            return None
        started = self._get_or_start(number).started
        shard = started.result() if started.done() else await asyncio.shield(started)
        return shard.host, shard.port

    def known_address_for(self, who: Identity) -> tuple[str, int] | None:
        """Like `address_for`, but None too if the shard has yet to start."""
        self._check_may_join(who)
        remote = self._remote.get(shard_of(who, self._requested))
        if remote is None or not remote.started.done():
            return None
        shard = remote.started.result()
        return shard.host, shard.port

    def tick(self, is_reading: bool) -> None:
        self.local.tick(is_reading)
        for shard in self._remote.values():
            shard.tick(is_reading)

    def shutdown(self) -> None:
        for shard in self._remote.values():
            shard.shutdown()

    def _get_or_start(self, number: int) -> RemoteShard:
        if number not in self._remote:
            self._remote[number] = RemoteShard(
                number, self._start_shard, self._sequencer, self._receive, self._on_lost
            )
            self.peers.shards.append(self._remote[number])
        return self._remote[number]

    # From the shards to the stream

    def publish(self, merged: Iterable[Merged]) -> None:
        """Put the merge's output into the stream."""
        for each in merged:
            if isinstance(each, MergedStep):
                self._publish_step(each)
            elif isinstance(each, TensorChunk) and each.alert == OFFERED:
                self.evidence.cache(each)
            else:
                self._sequencer.publish(each)

    def _publish_step(self, step: MergedStep) -> None:
        record, position = step.record(self._sequencer.catalog), self._sequencer.stream.end
        by_shard = defaultdict(list)
        for bundle in step.bundles:
            by_shard[bundle.shard].append(bundle.number)
        if LOCAL in by_shard:  # then there is no other
            self.local.release(by_shard[LOCAL])
        else:
            missing = step.missing()
            for shard, bundles in by_shard.items():
                placement = StepPlacement(bundles, position, step.header, missing)
                self._remote[shard].unwritten.append(placement)
            if isinstance(record, StepRecord):
                self.stored_by_shards.add(position)
        self._sequencer.publish(record)

    def _receive(self, shard: ShardHandle, delivery: Delivery) -> list[ShardQueryResult]:
        for where, error in delivery.faults:
            self._sequencer.fault(where, error)
        if self._run.open:
            self._sequencer.publish(*delivery.heartbeats)
            for incarnation, step in delivery.promises:
                who = self._merge.members[incarnation].identity
                self.stop_round.promise(who.rank, step, who.role)
            for incarnation, status in delivery.snapshots:
                member, control = self._merge.members[incarnation], self.roll_back
                if control and member.is_rank and member.group == (control.attempt, ""):
                    control.hear(member.identity.rank, status)
            self._offer(delivery.before)
            if delivery.bundles:
                self._offer_bundles(delivery.bundles)
            self._offer(delivery.after)
            self.peers.drained.update(delivery.drained)
        for incarnation, is_connected in delivery.presence.items():
            self.peers.locate(incarnation, shard if is_connected else None)
        return [self._answer(shard, query) for query in delivery.queries]

    def _offer_bundles(self, bundles: list[Bundle]) -> None:
        """Offer steps to the merge, and close old ones if they fill the local shard's buffer.

        A remote shard's buffer may be full of steps that wait for the store, so that shard stops
        reading instead.
        """
        self.publish(self._merge.offer_bundles(bundles))
        while self.local.is_buffer_full and (closed := self._merge.close_oldest()):
            self.publish(closed)

    def _offer(self, frames: list[tuple[str, Frame]]) -> None:
        """Offer frames to the merge. One that fails is dropped, as it would only fail again."""
        for incarnation, frame in frames:
            try:
                self.publish(self._merge.offer(incarnation, frame))
            except Exception as error:
                self._errors.add("reading from a shard", error)
                self.publish(self._merge.offer(incarnation, in_place_of(frame.seq)))

    def _answer(self, shard: ShardHandle, query: ShardQuery) -> ShardQueryResult:
        try:
            if not isinstance(query, Identity):
                return self._indices_of(query)
            admission = self._admit(query)
        except Exception as error:  # the shard raises it, for that publisher alone
            return QueryFailure(error, traceback.format_exc())
        self.peers.locate(query.incarnation, shard)  # now, or it might miss an acknowledgement
        return admission

    def _indices_of(self, entries: list[TensorInfo]) -> list[int]:
        if not self._run.open:
            return [0] * len(entries)
        if len(self._sequencer.catalog) + len(entries) > MAX_ENTRIES:
            raise WireError(f"a run's catalog may have at most {MAX_ENTRIES} entries")
        return self._sequencer.intern(entries)

    def _admit(self, who: Identity) -> Admission:
        self._check_may_join(who)
        try:
            self.publish(self._merge.join(who, self.peers.shard_of))
        except JoinRefused as refusal:
            raise WireError(str(refusal)) from None
        member, ack = self._merge.members[who.incarnation], self.acks.of(who.incarnation)
        return member.group, member.through, set(member.beyond), member.ended, ack

    def _check_may_join(self, who: Identity) -> None:
        if who.rank >= who.world:
            raise WireError(f"the rank must be below the world size, {who.world}, not {who.rank}")
        if not self._run.open and who.incarnation not in self._merge.members:
            raise WireError("the run has finished")
        if len(self._merge.members) >= MAX_PROCESSES:
            raise WireError(f"a run may have at most {MAX_PROCESSES} processes")

    # For the writer. A shard that can't write raises `ShardWriteError`.

    def writer_stored(self, position: int) -> None:
        self.acks.writer_stored(position)
        self.stored_by_shards = {each for each in self.stored_by_shards if each >= position}
        for shard in self._remote.values():
            shard.written = [(last, piece) for last, piece in shard.written if last >= position]

    async def write_pieces(self) -> list[Piece]:
        """Have each shard write its steps that are in the stream. Returns the pieces to commit."""
        shards = self._remote.values()
        await _gather(shard.write_piece(shard.unwritten[:]) for shard in shards if shard.unwritten)
        return [piece for shard in shards for _, piece in shard.written]

    async def flush(self, shares: list[Share]) -> dict[str, str] | None:
        """Have the shards write public files. A share may be from a shard of an earlier epoch."""
        running = [shard for shard in self._remote.values() if shard.started.done()]
        if not running:
            return None
        assigned = defaultdict(list)
        for share in shares:
            shard = self._remote.get(share.shard)
            if shard not in running:
                shard = running[share.shard % len(running)]
            assigned[shard].append(share)
        results = await _gather(shard.flush(own) for shard, own in assigned.items())
        return {name: problem for lost in results for name, problem in lost.items()}


async def _gather(calls: Iterable[Awaitable[R]]) -> list[R]:
    """Like `asyncio.gather`, but an error is raised only when all calls have ended."""
    tasks = list(map(asyncio.ensure_future, calls))
    await asyncio.gather(*tasks, return_exceptions=True)
    return [task.result() for task in tasks]
