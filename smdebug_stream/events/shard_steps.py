"""The summary that a shard makes of its ranks at each step of a large job.

A shard is an actor that receives and stores the data of some of a large job's ranks.
"""

from __future__ import annotations

from typing import NamedTuple

import msgspec
import numpy as np
import pyarrow as pa

from . import rows as R
from .records import PHASES, Report
from .rows import Array
from .signals import Signals

MAX_RANKS_IN_FULL = 1024
"""In a larger job that has shards, a step goes into the stream as a digest."""
SUMMED_UP = ("losses/loss", "inputs", "weights", "local_gradients", "gradients")
"""What a digest has of every rank: the loss, and each of these collections as one tensor."""
REPORTED = np.dtype(
    [
        *((name, "<i8") for name in ("rank", "samples", "outputs_every")),
        *((name, "<f8") for name in ("start", "duration", "descheduled")),
        ("phases", "<f8", len(PHASES)),
        ("skipped", "<i8"),
    ]
)
"""The numbers of a `Report` that a `Step` shows."""
_SIZE_BYTES = 8
_ZSTD = pa.Codec("zstd")


class Excerpt(msgspec.Struct, frozen=True, kw_only=True):
    """One shard's part of a digest. Each array has an item for each rank. Runs store this type."""

    reported: bytes
    """Of the type `REPORTED`. As `Report`s they would take the rules a third of their time."""
    signals: list[Signals]
    data_groups: list[str]
    """Each label once."""
    first_report: Report
    sums: bytes
    """A row for each of `SUMMED_UP`."""
    kin: bytes
    """64 bits that are the same for ranks that should hold the same replicas. 0 for none."""
    replicas: bytes
    """The sum of those replicas' fingerprints."""
    like: bytes
    """As 32 bits, the sampled rank that represents the rank, or -1. It may be the rank itself."""
    specimen_reports: list[Report]
    specimen_counts: list[int]
    specimen_rows: bytes
    costs: bytes = b""
    """The seconds that each spent in the monitor. Runs of release 0.1 have none."""

    def pack(self) -> bytes:
        data = msgspec.msgpack.encode(self)
        return len(data).to_bytes(_SIZE_BYTES, "little") + _ZSTD.compress(data, asbytes=True)

    @classmethod
    def unpack(cls, packed: bytes) -> Excerpt:
        size = int.from_bytes(packed[:_SIZE_BYTES], "little")
        data = _ZSTD.decompress(memoryview(packed)[_SIZE_BYTES:], size)
        return msgspec.msgpack.decode(memoryview(data), type=cls)


class ShardSummary(NamedTuple):
    """A shard's summary of its ranks at one step, from which the sequencer makes the digest."""

    excerpt: bytes
    """A packed `Excerpt`. The sequencer passes it on as it is."""
    totals: Array
    """Each tensor's statistics, added up over these ranks, in the order of execution."""
    holders: Array
    """How many of the ranks have each tensor."""


def rows_in(data: bytes) -> Array:
    return np.frombuffer(data).reshape(-1, R.WIDTH)
