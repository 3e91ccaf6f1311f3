"""The merge actor's end of each shard: the one in its own process, and those in other actors."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, NamedTuple, TypeVar

from ..events.catalog import TensorInfo
from ..protocol.frames import Frame, TensorFrame
from ..store.commit_metadata import Piece
from ..store.write.shard_writer import Share
from .actors import ActorProxy, ActorUnavailable, R
from .error_log import describe
from .ingest.peers import Ack, Peer, RankLiveness, ShardHandle
from .ingest.shard import Delivery, Shard, ShardQueryResult
from .ingest.shard_service import ShardService, ShardStatus, ShardWriteError, StepPlacement
from .ingest.step_buffer import StepBuffer
from .merge.members import GroupKey
from .settings import BusSettings
from .stream import Sequencer, Stream

log = logging.getLogger("smdebug_stream")

LOCAL = -1
"""The number of the shard in the merge actor's process."""
MAX_BACKLOG_FOR_TENSORS = 32 << 20
"""Large tensors wait while this much is not yet stored, so that they never hold up statistics."""
LATE_TICKS = 6
"""While a shard has not answered for this long, the ranks' deadlines are paused."""
LOST_TICKS = 30

Receive = Callable[[ShardHandle, Delivery], list[ShardQueryResult]]
"""Applies a shard's delivery, and returns the answers to its queries."""
_Order = TypeVar("_Order")


class LocalShard(Shard):
    """The shard in the merge actor's process. It delivers each frame by a plain call, at once."""

    def __init__(self, settings: BusSettings, epoch: str, stream: Stream, receive: Receive) -> None:
        super().__init__(settings, epoch, StepBuffer(LOCAL, None), room=stream.changed)
        self._stream = stream
        self._receive = receive

    def release(self, bundles: list[int]) -> None:
        """Free bundles that go into the stream, from which the writer stores their rows."""
        self._buffer.release(bundles)

    def _deliver_soon(self, is_urgent: bool = False) -> None:
        self._take_answers(self._receive(self, self._take_delivery()))

    def _can_deliver(self, peer: Peer, frame: Frame) -> bool:
        if isinstance(frame, TensorFrame) and not peer.member.is_rank:
            return self._stream.uncommitted_bytes <= MAX_BACKLOG_FOR_TENSORS
        return not self._stream.congested


class EpochEnded(ActorUnavailable):
    """The coordinator that was called has been shut down, as it is when a shard is lost."""


class StartedShard(NamedTuple):
    """A running shard actor, and the address at which ranks connect to it."""

    actor: ActorProxy[ShardService]
    host: str
    """Empty if it is on the merge actor's host."""
    port: int


class RemoteShard:
    """Starts one shard actor, polls it, and has it write. If it fails, `on_lost` is told why."""

    def __init__(
        self,
        number: int,
        start: Callable[[int], Awaitable[StartedShard]],
        sequencer: Sequencer,
        receive: Receive,
        on_lost: Callable[[str], None],
    ) -> None:
        self.started: asyncio.Future[StartedShard] = asyncio.get_running_loop().create_future()
        self.status = ShardStatus({})
        self.unwritten: list[StepPlacement] = []
        """Its steps that are in the stream, and not yet in the log."""
        self.written: list[tuple[int, Piece]] = []
        """Its pieces that no stored commit names yet, each with its last record's position."""
        self._number = number
        self._sequencer = sequencer
        self._receive = receive
        self._on_lost = on_lost
        self._is_reading = True
        self._is_shut_down = False
        self._ticks_unheard = 0
        self._entries_sent = 0
        """How many of the catalog's entries it has been sent."""
        self._commands: list[tuple[str, bytes]] = []
        self._acks: list[tuple[str, Ack]] = []
        self._has_outgoing = asyncio.Event()
        self._tasks: set[asyncio.Task[Any]] = set()
        self._spawn(self._start_and_poll(start))
        self._spawn(self._send_outgoing())

    @property
    def is_responsive(self) -> bool:
        """Whether it is reading its ranks. If not, a rank's silence may be our fault."""
        waits_for_the_store = self.status.is_buffer_full and bool(self.unwritten)
        return self.started.done() and self._ticks_unheard < LATE_TICKS and not waits_for_the_store

    def liveness(self) -> dict[GroupKey, RankLiveness]:
        return self.status.liveness

    def send_command(self, incarnation: str, message: bytes) -> None:
        self._commands.append((incarnation, message))
        self._has_outgoing.set()

    def acknowledge(self, incarnation: str, ack: Ack) -> None:
        self._acks.append((incarnation, ack))
        self._has_outgoing.set()

    def tick(self, is_reading: bool) -> None:
        self._is_reading = is_reading
        self._ticks_unheard += self.started.done()
        if self._ticks_unheard >= LOST_TICKS:
            self._lose(f"it has not answered for {LOST_TICKS} s")

    async def write_piece(self, placements: list[StepPlacement]) -> None:
        """Have it write the first of its `unwritten` steps. May raise `ShardWriteError`."""
        piece = await self._write(ShardService.store, placements)
        del self.unwritten[: len(placements)]
        self.written.append((placements[-1].position, piece))

    async def flush(self, shares: list[Share]) -> dict[str, str]:
        """Have it write public files. Returns the damaged pieces. May raise `ShardWriteError`."""
        lost: dict[str, str] = {}
        for share in shares:
            lost |= await self._write(ShardService.flush, share)
        return lost

    def shutdown(self) -> None:
        self._is_shut_down = True
        for task in self._tasks:
            task.cancel()
        if self.started.done() and not self.started.cancelled():
            self.started.result().actor.kill()
        self.started.cancel()

    async def _write(
        self,
        method: Callable[[ShardService, _Order, list[TensorInfo]], Coroutine[Any, Any, R]],
        order: _Order,
    ) -> R:
        """Call one of its writing methods, with the catalog's entries that are new to it.

        The call is a task of ours, so that shutdown ends it with `EpochEnded`.
        """
        if self._is_shut_down:
            raise EpochEnded
        entries = self._sequencer.catalog.entries[self._entries_sent :]
        self._entries_sent += len(entries)
        task = self._spawn(self.started.result().actor.call(method, order, entries))
        await asyncio.wait([task])
        if task.cancelled() or _is_fatal(task.exception()):
            raise EpochEnded
        return task.result()

    async def _start_and_poll(self, start: Callable[[int], Awaitable[StartedShard]]) -> None:
        self.started.set_result(started := await start(self._number))
        answers: list[ShardQueryResult] = []
        while True:
            take = not self._sequencer.stream.congested
            delivery, self.status = await started.actor.call(
                ShardService.collect, answers, take, self._is_reading
            )
            self._ticks_unheard = 0
            answers = self._receive(self, delivery)

    async def _send_outgoing(self) -> None:
        while await self._has_outgoing.wait():
            self._has_outgoing.clear()
            commands, self._commands = self._commands, []
            acks, self._acks = self._acks, []
            await self.started.result().actor.call(ShardService.tell, commands, acks)

    def _spawn(self, work: Coroutine[Any, Any, R]) -> asyncio.Task[R]:
        """Run a task that is cancelled at shutdown. If it fails, the shard counts as lost."""

        def when_done(task: asyncio.Task[R]) -> None:
            self._tasks.discard(task)
            if not task.cancelled() and (error := task.exception()) and _is_fatal(error):
                self._lose(describe(error), error)

        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(when_done)
        return task

    def _lose(self, why: str, error: BaseException | None = None) -> None:
        if not self._is_shut_down:
            problem = f"shard {self._number} was lost: {why}"
            log.warning("smdebug_stream: %s", problem, exc_info=error)
            self._on_lost(problem)


def _is_fatal(error: BaseException | None) -> bool:
    return error is not None and not isinstance(error, ShardWriteError)
