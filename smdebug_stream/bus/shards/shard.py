"""A shard: an actor that reads some of the ranks and stores their rows. It calls no other actor."""

from __future__ import annotations

import asyncio
import itertools
from collections.abc import Sequence

from ...events.catalog import Catalog, TensorInfo
from ...protocol.messages import PublisherHello
from ...protocol.wire import Packet, WireError
from ...store.commit_metadata import Piece
from ...store.files import layout
from ...store.files.storage import storage_at
from ...store.write.shard_writer import ShardWriter, Share
from ..ingest.connection import Connection
from ..ingest.listener import Listener
from ..ingest.peers import Ack
from ..ingest.publishers import Ingest
from ..settings import BusSettings
from .deliveries import Delivery, ShardQueryResult, StepPlacement
from .shard_ingest import ShardSink
from .step_buffer import StepBuffer

QUIET_SECONDS = 3.0
"""With nothing to deliver, it still answers this often, to show that it is alive."""
MIN_ROUND_SECONDS, LARGE_ROUND_SECONDS, LARGE_SHARD_RANKS = 0.02, 0.25, 64
"""A call between actors costs a millisecond, and a job of many ranks has many shards."""
ABANDONED_TICKS = 10
"""With no call for this long it stops acknowledging, so that its ranks reconnect to the bus."""


class ShardWriteError(OSError):
    """The store has refused a shard's write. The shard is intact, and the call can be repeated."""


class Shard:
    """Reads a block of ranks, buffers their steps, and writes them when the merge actor says so."""

    def __init__(self, settings: BusSettings, number: int, epoch: str) -> None:
        self._settings = settings
        self._stems = (f"{epoch}-{number}-{count}" for count in itertools.count())
        self._storage = storage_at(settings.out)
        self._catalog = Catalog()
        self._writer = ShardWriter(self._storage, self._catalog, number)
        self._buffer = StepBuffer(number)
        self._sink = ShardSink(settings, self._buffer, epoch)
        self._ingest = Ingest(self._sink, settings.capture)
        self._listener = Listener(settings, self._serve, self._tick)
        self._ticks_uncalled = 0
        self._is_reading = True

    async def open(self, host: str) -> int:
        """Start listening, and return the port."""
        return await self._listener.open(host, 0)

    async def can_reach_the_run(self) -> bool:
        """Whether this node sees the run's files, and not just a folder of the same name."""
        manifest = await asyncio.to_thread(layout.find_manifest, self._storage)
        return manifest is not None and manifest.get("holder") == self._settings.holder

    def close(self) -> None:
        self._listener.close()

    async def collect(
        self, answers: Sequence[ShardQueryResult], take: bool, is_reading: bool
    ) -> Delivery:
        """Return what has arrived. If the merge actor can't `take` more, return only the status."""
        self._ticks_uncalled = 0
        self._is_reading = is_reading
        self._sink.take_answers(answers)
        has_many = len(self._sink.connected) + len(answers) >= LARGE_SHARD_RANKS
        await asyncio.sleep(LARGE_ROUND_SECONDS if has_many or not take else MIN_ROUND_SECONDS)
        delivery = await self._sink.delivery(QUIET_SECONDS) if take else Delivery()
        delivery.liveness = self._sink.connected.liveness()
        delivery.is_buffer_full = self._buffer.is_full
        return delivery

    async def tell(
        self, commands: Sequence[tuple[str, bytes]], acks: Sequence[tuple[str, Ack]]
    ) -> None:
        connected = self._sink.connected
        for incarnation, message in commands:
            if peer := connected.get(incarnation):
                peer.connection.send_unless_stalled(message)
        for incarnation, ack in acks:
            self._sink.acks[incarnation] = ack
            if peer := connected.get(incarnation):
                peer.acknowledge(ack)

    async def store(
        self, placements: Sequence[StepPlacement], new_entries: Sequence[TensorInfo]
    ) -> Piece:
        """Write these steps as one piece of the log, and free their memory."""
        self._learn(new_entries)
        records = self._buffer.records(placements)
        try:
            piece = await asyncio.to_thread(self._writer.write, next(self._stems), records)
        except OSError as error:
            raise ShardWriteError(str(error)) from error
        self._buffer.release(placements)
        self._sink.room.notify()
        return piece

    async def flush(self, share: Share, new_entries: Sequence[TensorInfo]) -> dict[str, str]:
        """Write its share of the next public files. Returns the problem of each damaged piece."""
        self._learn(new_entries)
        try:
            return await asyncio.to_thread(self._writer.flush, share)
        except OSError as error:
            raise ShardWriteError(str(error)) from error

    def _learn(self, new_entries: Sequence[TensorInfo]) -> None:
        for entry in new_entries:
            self._catalog.intern(entry)

    async def _serve(self, connection: Connection, role: str, hello: Packet) -> None:
        if role != "publisher":
            raise WireError("this is a shard, and not the bus's address")
        await self._ingest.serve(connection, hello.read(PublisherHello))

    def _tick(self) -> None:
        self._ticks_uncalled += 1
        if self._ticks_uncalled < ABANDONED_TICKS:
            self._sink.connected.tick(self._is_reading)
