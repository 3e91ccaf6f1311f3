"""Reads and writes *pieces*: the log files in which a shard stores its own ranks' part of steps.

A piece is a list of *portions* in MessagePack, and a checksum. A portion is some ranks' part of one
record of the stream. Its rows are one LZ4 frame, a cell at a time: first all entries, then all
counts, and so on. Most cells repeat from rank to rank, so they come to under a third.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Literal

import msgspec
import numpy as np
import pyarrow as pa

from ..events import rows as R
from ..events.records import Report, StepKey, StepRecord
from ..events.step import join_ranks
from .commit_metadata import Piece
from .files import layout
from .files.storage import LOG, Storage

_LZ4 = pa.Codec("lz4", compression_level=-30)
"""An eighth larger than at the default level, in half the time."""

PlacedStep = tuple[int, StepRecord]


class _Portion(msgspec.Struct, frozen=True, kw_only=True):
    """Some ranks' part of one step, as a piece stores it."""

    position: int
    key: StepKey
    time: float
    world: int
    part: Literal["main", "late", "follow"]
    missing: str | None
    reports: list[Report]
    counts: list[int]
    rows: memoryview

    @classmethod
    def of(cls, position: int, record: StepRecord) -> _Portion:
        return cls(
            position=position,
            key=record.key,
            time=record.time,
            world=record.world,
            part=record.part,
            missing=record.missing,
            reports=record.reports,
            counts=record.counts.tolist(),
            rows=memoryview(_LZ4.compress(record.rows.ravel(order="F"))),
        )

    @property
    def size(self) -> int:
        """The bytes of its rows, before compression."""
        return sum(self.counts) * R.ABSENT.nbytes

    def record(self) -> StepRecord:
        cells = _LZ4.decompress(self.rows, self.size, asbytes=True)
        return StepRecord(
            key=self.key,
            time=self.time,
            world=self.world,
            part=self.part,
            missing=self.missing,
            reports=self.reports,
            counts=np.array(self.counts, np.int64),
            rows=np.frombuffer(cells).reshape(R.WIDTH, -1).T.copy(),
        )


def write(storage: Storage, stem: str, shard: int, records: Iterable[PlacedStep]) -> Piece:
    portions = [_Portion.of(*each) for each in records]
    data = msgspec.msgpack.encode(portions)
    name = f"{LOG}/{stem}{layout.PIECE}"
    storage.put(name, layout.with_checksum(data))
    size = len(data) + sum(each.size - len(each.rows) for each in portions)
    steps = [each.key.step for each in portions]
    return Piece(name, shard, size, min(steps), max(steps), min(each.world for each in portions))


def read(storage: Storage, piece: Piece) -> list[PlacedStep]:
    """Raises `ValueError` if it is damaged."""
    data = layout.without_checksum(storage.get(piece.name))
    portions = msgspec.msgpack.decode(data, type=list[_Portion])
    return [(each.position, each.record()) for each in portions]


def joined(records: Iterable[tuple[int, object]]) -> Iterator[PlacedStep]:
    """Join the shards' records of the same position into one, in the order of the stream."""
    at: dict[int, list[StepRecord]] = defaultdict(list)
    for position, record in records:
        assert isinstance(record, StepRecord)
        at[position].append(record)
    for position in sorted(at):
        yield position, join_ranks(at.pop(position))
