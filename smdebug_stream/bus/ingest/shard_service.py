"""A shard in an actor of its own, for a job of more ranks than one core can read.

It calls no other actor. The merge actor polls it for deliveries, and has it store its ranks' rows.
"""

from __future__ import annotations

import asyncio
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from ...events.catalog import Catalog, TensorInfo
from ...protocol.frames import Frame, StepFrame, TensorFrame
from ...protocol.messages import PublisherHello
from ...protocol.wire import Packet, WireError
from ...store.commit_metadata import Piece
from ...store.files.storage import storage_at
from ...store.manifest import find_manifest
from ...store.write.file_writer import SLICE_BYTES
from ...store.write.shard_writer import PlacedStep, ShardWriter, Share
from ..actors import R
from ..merge.bundles import StepHeader
from ..merge.members import GroupKey, Member
from ..merge.summarize import Summarizer
from ..settings import BusSettings
from ..waiters import Waiters
from .connection import Connection
from .listener import Listener
from .peers import Ack, Peer, RankLiveness
from .publishers import Ingest
from .shard import Delivery, Shard, ShardQueryResult
from .step_buffer import StepBuffer

QUIET_SECONDS = 3.0
"""With nothing to deliver, it still answers this often, to show that it is alive."""
MIN_ROUND_SECONDS, LARGE_ROUND_SECONDS, LARGE_SHARD_RANKS = 0.02, 0.25, 64
"""A call between actors costs a millisecond, and a job of many ranks has many shards."""
GATHERING_SECONDS = 0.5
"""What has come waits this long for the shard's other ranks, since each delivery has a cost."""
MAX_FRAMES, MAX_TENSOR_BYTES = 20_000, 32 << 20
"""In one delivery, apart from its steps. Past these, publishers wait for the next."""
ABANDONED_TICKS = 10
"""With no call for this long it stops acknowledging, so that its ranks reconnect to the bus."""


class ShardWriteError(OSError):
    """The store has refused a shard's write. The shard is intact, and the call can be repeated."""


class ShardStatus(NamedTuple):
    """What a shard reports about itself with each delivery."""

    liveness: dict[GroupKey, RankLiveness]
    is_buffer_full: bool = False
    frames_from_spools: int = 0


class StepPlacement(NamedTuple):
    """Tells a shard where a merged step is in the stream, and what else it needs to store it."""

    bundles: list[int]
    position: int
    header: StepHeader
    missing: str


class ShardService(Shard):
    """A shard actor's code, which is the same on Ray and on threads."""

    def __init__(self, settings: BusSettings, number: int, epoch: str) -> None:
        super().__init__(settings, epoch, StepBuffer(number, Summarizer()), Waiters())
        self._stems = (f"{epoch}-{number}-{count}" for count in itertools.count())
        self._storage = storage_at(settings.out)
        self._catalog = Catalog()
        self._writer = ShardWriter(self._storage, self._catalog, number)
        self._ingest = Ingest(self)
        self._listener = Listener(settings, self._serve, self._tick_unless_abandoned)
        self._ticks_uncalled = 0
        self._is_reading = True
        self._tensor_bytes = 0
        self._has_data = self._is_urgent = False
        self._data_arrived = Waiters()

    async def open(self, host: str) -> int:
        """Start listening, and return the port."""
        return await self._listener.open(host, 0)

    async def can_reach_the_run(self) -> bool:
        """Whether this node sees the run's files, and not just a folder of the same name."""
        manifest = await asyncio.to_thread(find_manifest, self._storage)
        return manifest is not None and manifest.get("holder") == self.settings.holder

    def close(self) -> None:
        self._listener.close()

    async def collect(
        self, answers: Sequence[ShardQueryResult], take: bool, is_reading: bool
    ) -> tuple[Delivery, ShardStatus]:
        """Return what has arrived. If the merge actor can't `take` more, the delivery is empty."""
        self._ticks_uncalled = 0
        self._is_reading = is_reading
        self._take_answers(answers)
        has_many = len(self.peers) + len(answers) >= LARGE_SHARD_RANKS
        await asyncio.sleep(LARGE_ROUND_SECONDS if has_many or not take else MIN_ROUND_SECONDS)
        delivery = await self._gather_delivery() if take else Delivery()
        return delivery, ShardStatus(self.liveness(), self.is_buffer_full, self.frames_from_spools)

    async def tell(
        self, commands: Sequence[tuple[str, bytes]], acks: Sequence[tuple[str, Ack]]
    ) -> None:
        for incarnation, message in commands:
            self.send_command(incarnation, message)
        for incarnation, ack in acks:
            self.acknowledge(incarnation, ack)

    async def store(
        self, placements: Sequence[StepPlacement], new_entries: Sequence[TensorInfo]
    ) -> Piece:
        """Write these steps as one piece of the log, and free their memory."""
        steps = [_records_of(self._buffer.frames(each.bundles), each) for each in placements]
        records = itertools.chain.from_iterable(steps)
        piece = await self._write(new_entries, self._writer.write, next(self._stems), records)
        self._buffer.release(number for each in placements for number in each.bundles)
        self._room.notify()
        return piece

    async def flush(self, share: Share, new_entries: Sequence[TensorInfo]) -> dict[str, str]:
        """Write its share of the next public files. Returns the problem of each damaged piece."""
        return await self._write(new_entries, self._writer.flush, share)

    def offer(self, member: Member, frame: Frame) -> None:
        if isinstance(frame, TensorFrame) and not member.has(frame.seq):
            self._tensor_bytes += len(frame.chunk.data)
        super().offer(member, frame)

    async def _write(
        self, new_entries: Sequence[TensorInfo], write: Callable[..., R], *arguments: Any
    ) -> R:
        for entry in new_entries:
            self._catalog.intern(entry)
        try:
            return await asyncio.to_thread(write, *arguments)
        except OSError as error:
            raise ShardWriteError(str(error)) from error

    async def _gather_delivery(self) -> Delivery:
        await self._data_arrived.wait(lambda: self._has_data, QUIET_SECONDS)
        if self._has_data:
            await self._data_arrived.wait(lambda: self._is_urgent, GATHERING_SECONDS)
        self._has_data = self._is_urgent = False
        self._tensor_bytes = 0
        self._room.notify()
        return self._take_delivery()

    def _deliver_soon(self, is_urgent: bool = False) -> None:
        is_urgent = is_urgent or self._tensor_bytes >= MAX_TENSOR_BYTES
        if not self._has_data or (is_urgent and not self._is_urgent):
            self._has_data = True
            self._is_urgent |= is_urgent
            self._data_arrived.notify()

    def _can_deliver(self, peer: Peer, frame: Frame) -> bool:
        if isinstance(frame, StepFrame) and not frame.follows:  # the buffer limits these
            return True
        frames = len(self._next.before) + len(self._next.after)
        return frames < MAX_FRAMES and self._tensor_bytes < MAX_TENSOR_BYTES

    async def _serve(self, connection: Connection, role: str, hello: Packet) -> None:
        if role != "publisher":
            raise WireError("this is a shard, and not the bus's address")
        await self._ingest.serve(connection, hello.read(PublisherHello))

    def _tick_unless_abandoned(self) -> None:
        self._ticks_uncalled += 1
        if self._ticks_uncalled < ABANDONED_TICKS:
            self.tick(self._is_reading)


def _records_of(frames: list[StepFrame], placement: StepPlacement) -> Iterator[PlacedStep]:
    """Split a step into records of about `SLICE_BYTES`, so that rows stay in the CPU's cache."""
    slices = sum(frame.rows.nbytes for frame in frames) // SLICE_BYTES
    ranks_each = math.ceil(len(frames) / max(slices, 1))
    for start in range(0, len(frames), ranks_each):
        some = frames[start : start + ranks_each]
        yield placement.position, placement.header.record(some, placement.missing)
