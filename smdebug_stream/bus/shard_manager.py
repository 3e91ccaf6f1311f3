"""Manages the shards from the merge actor: starts them, polls them, and has them write."""

from __future__ import annotations

import asyncio
import logging
import math
import traceback
from collections import defaultdict
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from ..events.catalog import TensorInfo
from ..events.records import Event
from ..events.shard_steps import MAX_RANKS_IN_FULL
from ..protocol.frames import in_place_of
from ..protocol.messages import Identity
from ..store.write.shard_writer import Share
from .actors import ActorProxy, ActorUnavailable, R
from .error_log import ErrorLog, describe
from .ingest.peers import PeerRegistry, ShardPeers
from .local_ingest import LocalSink
from .settings import BusSettings
from .shards.deliveries import (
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
from .shards.shard import Shard, ShardWriteError
from .stream.buffer import Stream
from .stream.sequencer import Sequencer

log = logging.getLogger("smdebug_stream")

RANKS_PER_HOST = 8
LATE_TICKS = 6
"""While a shard has not answered for this long, the ranks' deadlines are paused."""
LOST_TICKS = 30

_Order = TypeVar("_Order")


class EpochEnded(ActorUnavailable):
    """The coordinator that was called has been shut down, as it is when a shard is lost."""


class StartedShard(NamedTuple):
    """A running shard, and the address at which ranks connect to it."""

    actor: ActorProxy[Shard]
    host: str
    """Empty if it is on the merge actor's host."""
    port: int


@dataclass(eq=False)
class _ManagedShard:
    """What the manager knows about one shard, which may still be starting."""

    number: int
    started: asyncio.Future[StartedShard]
    peers: ShardPeers
    ticks_unheard: int = 0
    is_buffer_full: bool = False
    entries_sent: int = 0
    """How many of the catalog's entries it has been sent."""
    has_outgoing: asyncio.Event = field(default_factory=asyncio.Event)
    """Set when commands or acknowledgements wait for its ranks."""


def shard_of(who: Identity, requested: int | None) -> int | None:
    """The shard that reads this rank, or None if the merge actor reads the whole job itself.

    Launchers number a host's ranks consecutively, so a shard gets whole hosts where it can.
    """
    shards = requested or math.ceil(who.world / MAX_RANKS_IN_FULL)
    if shards == 1:
        return None
    block = math.ceil(who.world / shards)
    if block > RANKS_PER_HOST:
        block += -block % RANKS_PER_HOST
    return who.rank // block


class ShardManager:
    """Runs the shards of one epoch. If one of them fails, `on_lost` is told why."""

    def __init__(
        self,
        settings: BusSettings,
        start_shard: Callable[[int], Awaitable[StartedShard]],
        sink: LocalSink,
        peers: PeerRegistry,
        stream: Stream,
        sequencer: Sequencer,
        on_lost: Callable[[str], None],
    ) -> None:
        self.is_reading = True
        """If false, the shards don't count their ranks' silence against them."""
        self._requested = settings.shards
        self._start_shard = start_shard
        self._sink = sink
        self._errors = ErrorLog(sink.fault)
        self._peers = peers
        self._stream = stream
        self._sequencer = sequencer
        self._placements = sequencer.placements
        self._on_lost = on_lost
        self._shards: dict[int, _ManagedShard] = {}
        self._tasks: set[asyncio.Task[Any]] = set()
        self._is_shut_down = False

    def start_requested(self) -> None:
        """Start the shards that `--shards` asks for. Others start when their first rank comes."""
        for number in range(self._requested or 0) if self._requested != 1 else ():
            self._get_or_start(number)

    @property
    def all_started(self) -> bool:
        return all(shard.started.done() for shard in self._shards.values())

    @property
    def is_buffer_full(self) -> bool:
        return any(shard.is_buffer_full for shard in self._shards.values())

    @property
    def all_responsive(self) -> bool:
        """Whether every shard is reading its ranks. If not, a rank's silence may be our fault."""
        return self.all_started and not any(
            shard.ticks_unheard >= LATE_TICKS
            or (shard.is_buffer_full and shard.number in self._placements.unwritten)
            for shard in self._shards.values()
        )

    async def address_for(self, who: Identity) -> tuple[str, int] | None:
        number = shard_of(who, self._requested)
        if number is None:
            return None
        started = self._get_or_start(number).started
        shard = started.result() if started.done() else await asyncio.shield(started)
        return shard.host, shard.port

    def tick(self) -> None:
        for shard in self._shards.values():
            shard.ticks_unheard += shard.started.done()
            if shard.ticks_unheard >= LOST_TICKS:
                self._lose(shard, f"it has not answered for {LOST_TICKS} s")

    async def write_pieces(self) -> None:
        """Have each shard write its steps that are in the stream. May raise `ShardWriteError`."""
        orders = {number: own[:] for number, own in self._placements.unwritten.items()}
        writes = (self._write(self._shards[at], Shard.store, own) for at, own in orders.items())
        failure = None
        for (number, own), piece in zip(orders.items(), await asyncio.gather(*writes), strict=True):
            if isinstance(piece, ShardWriteError):
                failure = piece
            else:
                self._placements.note_written(number, len(own), piece)
        if failure:
            raise failure

    async def flush(self, shares: list[Share]) -> dict[str, str] | None:
        """Have the shards write public files, as `Writer.delegate` describes.

        A share may come from a shard of an earlier epoch. May raise `ShardWriteError`.
        """
        running = [shard for shard in self._shards.values() if shard.started.done()]
        if not running:
            return None
        assigned = defaultdict(list)
        for share in shares:
            shard = self._shards.get(share.shard)
            if shard not in running:
                shard = running[share.shard % len(running)]
            assigned[shard].append(share)
        results = await asyncio.gather(*(self._flush(*each) for each in assigned.items()))
        lost: dict[str, str] = {}
        for result in (result for own in results for result in own):
            if isinstance(result, ShardWriteError):
                raise result
            lost |= result
        return lost

    def shutdown(self) -> None:
        self._is_shut_down = True
        for task in self._tasks:
            task.cancel()
        for shard in self._shards.values():
            if shard.started.done() and not shard.started.cancelled():
                shard.started.result().actor.kill()
            shard.started.cancel()

    def _get_or_start(self, number: int) -> _ManagedShard:
        if number not in self._shards:
            started = asyncio.get_running_loop().create_future()
            shard = self._shards[number] = _ManagedShard(number, started, ShardPeers())
            shard.peers.wake = shard.has_outgoing.set
            self._peers.on_shards.append(shard.peers)
            self._spawn(shard, self._start_and_poll(shard))
            self._spawn(shard, self._send_outgoing(shard))
        return self._shards[number]

    def _spawn(self, shard: _ManagedShard, work: Coroutine[Any, Any, R]) -> asyncio.Task[R]:
        """Run a task that is cancelled at shutdown. If it fails, the shard counts as lost."""

        def when_done(task: asyncio.Task[R]) -> None:
            self._tasks.discard(task)
            if not task.cancelled() and (error := task.exception()):
                self._lose(shard, describe(error), error)

        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(when_done)
        return task

    def _lose(self, shard: _ManagedShard, why: str, error: BaseException | None = None) -> None:
        if not self._is_shut_down:
            problem = f"shard {shard.number} was lost: {why}"
            log.warning("smdebug_stream: %s", problem, exc_info=error)
            self._on_lost(problem)

    async def _flush(
        self, shard: _ManagedShard, shares: list[Share]
    ) -> list[dict[str, str] | ShardWriteError]:
        return [await self._write(shard, Shard.flush, share) for share in shares]

    async def _write(
        self,
        shard: _ManagedShard,
        method: Callable[[Shard, _Order, list[TensorInfo]], Coroutine[Any, Any, R]],
        order: _Order,
    ) -> R | ShardWriteError:
        """Call one of a shard's writing methods, with the catalog's entries that are new to it.

        A store's error is returned, since the caller must wait for the other shards before it
        raises that. The call is a task of ours, so that shutdown ends it with `EpochEnded`.
        """
        if self._is_shut_down:
            raise EpochEnded
        actor = shard.started.result().actor
        entries = self._sequencer.catalog.entries[shard.entries_sent :]
        shard.entries_sent += len(entries)

        async def write() -> R | ShardWriteError:
            try:
                return await actor.call(method, order, entries)
            except ShardWriteError as error:
                return error

        task = self._spawn(shard, write())
        await asyncio.wait([task])
        if task.cancelled() or task.exception():
            raise EpochEnded
        return task.result()

    async def _start_and_poll(self, shard: _ManagedShard) -> None:
        started = await self._start_shard(shard.number)
        shard.started.set_result(started)
        answers: list[ShardQueryResult] = []
        while True:
            take = not self._stream.congested
            delivery = await started.actor.call(Shard.collect, answers, take, self.is_reading)
            answers = self._take(shard, delivery)

    async def _send_outgoing(self, shard: _ManagedShard) -> None:
        while await shard.has_outgoing.wait():
            shard.has_outgoing.clear()
            commands, shard.peers.commands = shard.peers.commands, []
            acks, shard.peers.acks = shard.peers.acks, []
            await shard.started.result().actor.call(Shard.tell, commands, acks)

    def _take(self, shard: _ManagedShard, delivery: Delivery) -> list[ShardQueryResult]:
        """Apply a delivery. Returns the answers to its queries."""
        shard.ticks_unheard = 0
        shard.is_buffer_full = delivery.is_buffer_full
        shard.peers.liveness = delivery.liveness
        self._apply_all(delivery.before)
        self._sink.offer_bundles(delivery.bundles, delivery.frames_from_spools)
        self._apply_all(delivery.after)
        for incarnation, is_connected in delivery.presence.items():
            self._peers.locate(incarnation, shard.peers if is_connected else None)
        return [self._answer(shard, query) for query in delivery.queries]

    def _apply_all(self, messages: list[Forwarded]) -> None:
        """A frame that fails is dropped. In a new epoch it would only come and fail again."""
        for message in messages:
            try:
                self._apply(message)
            except Exception as error:
                self._errors.add("reading from a shard", error)
                if isinstance(message, ForwardedFrame):
                    self._sink.offer(message.incarnation, in_place_of(message.frame.seq), False)

    def _apply(self, message: Forwarded) -> None:
        match message:
            case ForwardedFrame():
                self._sink.offer(message.incarnation, message.frame, False)
            case ForwardedExit():
                self._sink.vanish(message.incarnation, message.time)
            case ForwardedPromise():
                self._sink.promise(message.rank, message.step)
            case ForwardedFault():
                self._sink.fault(message.where, message.error)
            case Event():
                self._sink.publish(message)

    def _answer(self, shard: _ManagedShard, query: ShardQuery) -> ShardQueryResult:
        try:
            if not isinstance(query, Identity):
                return self._sink.indices_of(query)
            admission = self._sink.admit_to_a_shard(query)
        except Exception as error:  # the shard raises it, for that publisher alone
            return QueryFailure(error, traceback.format_exc())
        self._peers.locate(query.incarnation, shard.peers)  # now, or it might miss an ack
        return admission
