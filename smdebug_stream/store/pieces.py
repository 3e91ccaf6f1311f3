"""A shard's files of the log, and how they become its share of a seal.

A piece holds the length of its heads, the heads, and all their rows. Its file is one LZ4 frame of
that, and a checksum: replicas' rows repeat, so it comes to about a third. Sealing needs nothing but
the pieces, so the writer can do it for a shard that is gone.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa

from ..events import rows as R
from ..events.catalog import Catalog
from ..events.ledger import Piece
from ..events.records import Report, StepKey, StepRecord
from ..events.rows import Array
from ..events.step import join_ranks
from . import layout
from .damage import MISSING
from .sealer import Sealer
from .storage import Storage

_LENGTH_BYTES = 8
_LZ4 = pa.Codec("lz4")
RANKS_A_RECORD = 128
"""A sealer works on whole records, and is quickest while they fit the processor's cache."""

PlacedStep = tuple[int, StepRecord]


class Head(msgspec.Struct, frozen=True, kw_only=True):
    position: int
    key: StepKey
    time: float
    world: int
    part: Literal["main", "late"]
    missing: str
    reports: list[Report]
    counts: list[int]


class Share(NamedTuple):
    """One shard's part of a seal."""

    shard: int
    pieces: list[Piece]
    first: int
    last: int
    number: int
    of: int


def write(
    storage: Storage, stem: str, shard: int, heads: list[Head], blocks: Iterable[Array]
) -> tuple[Piece, bytes]:
    """`blocks` are the rows of all the heads' reports, in order. Returns what it holds too."""
    packed = msgspec.msgpack.encode(heads)
    padding = bytes(-len(packed) % _LENGTH_BYTES)  # so that the rows are aligned
    length = len(packed).to_bytes(_LENGTH_BYTES, "little")
    data = b"".join([length, packed, padding, *(block.data for block in blocks)])
    name = f"{layout.LOG}/{stem}{layout.PIECE}"
    storage.put(name, layout.with_checksum(memoryview(_LZ4.compress(data))))
    steps = [head.key.step for head in heads]
    return Piece(
        name, shard, len(data), min(steps), max(steps), min(head.world for head in heads)
    ), data


def read(storage: Storage, piece: Piece) -> list[PlacedStep]:
    """Raises `ValueError` if it is damaged."""
    compressed = layout.without_checksum(storage.get(piece.name))
    return _records_in(memoryview(_LZ4.decompress(compressed, piece.size, asbytes=True)))


def _records_in(data: memoryview) -> list[PlacedStep]:
    length = int.from_bytes(data[:_LENGTH_BYTES], "little")
    heads = msgspec.msgpack.decode(data[_LENGTH_BYTES:][:length], type=list[Head])
    rows_begin = _LENGTH_BYTES + length + -length % _LENGTH_BYTES
    rows = np.frombuffer(data[rows_begin:]).reshape(-1, R.WIDTH)
    records = []
    for head in heads:
        for start in range(0, len(head.reports), RANKS_A_RECORD):
            some = slice(start, start + RANKS_A_RECORD)
            counts = np.array(head.counts[some], np.int64)
            own, rows = rows[: counts.sum()], rows[counts.sum() :]
            record = StepRecord(
                key=head.key,
                time=head.time,
                world=head.world,
                part=head.part,
                missing=head.missing,
                reports=head.reports[some],
                counts=counts,
                rows=own,
            )
            records.append((head.position, record))
    return records


def joined(records: Iterable[tuple[int, object]]) -> Iterator[PlacedStep]:
    """One record for each position, in order, from those of some ranks."""
    at: dict[int, list[StepRecord]] = defaultdict(list)
    for position, record in records:
        assert isinstance(record, StepRecord)
        at[position].append(record)
    for position in sorted(at):
        yield position, join_ranks(at.pop(position))


def largest_share(pieces: Iterable[Piece]) -> int:
    sizes: Counter[int] = Counter()
    for piece in pieces:
        sizes[piece.shard] += piece.size
    return max(sizes.values(), default=0)


def shares(pieces: Sequence[Piece], first: int, last: int) -> list[Share]:
    shards = sorted({piece.shard for piece in pieces})
    return [
        Share(shard, [each for each in pieces if each.shard == shard], first, last, at, len(shards))
        for at, shard in enumerate(shards, 1)
    ]


def seal(
    storage: Storage, share: Share, catalog: Catalog, at_hand: Mapping[str, bytes]
) -> dict[str, str]:
    """Publish a share's files. Returns what is wrong with each piece that had to be left out.

    Pieces that are `at_hand`, by name, are not read back.
    """
    lost = {}
    sealer = Sealer(storage, catalog, share.number)
    try:
        for piece in share.pieces:
            try:
                if piece.name in at_hand:
                    records = _records_in(memoryview(at_hand[piece.name]))
                else:
                    records = read(storage, piece)
            except FileNotFoundError:
                lost[piece.name] = MISSING
            except ValueError as error:
                lost[piece.name] = str(error)
            else:
                for position, record in records:
                    sealer.add(position, record, record.rows.nbytes)
        state = layout.read_json(storage, layout.STATE) if lost else None
        if state and state["sealed"] >= share.last:  # we were taken for dead, and it has been done
            return {}
        sealer.publish(share.first, share.last, share.of)
    finally:
        sealer.discard()
    return lost
