"""Digests: how they are stored, and how one is presented as a `Step`.

A *digest* is the summary of a step of over 1,024 ranks. Each shard contributes an `Excerpt` of it.
"""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property
from itertools import chain
from operator import attrgetter

import msgspec
import numpy as np
import pyarrow as pa

from . import rows as R
from .catalog import Catalog, Columns, TensorInfo
from .ranks import from_label
from .records import PHASES, DigestRecord, Report, StepRecord
from .rows import Array
from .signals import Signals
from .stats import Stats
from .step import Step, groups_among, missing_among

MAX_RANKS_IN_FULL = 1024
"""In a larger job that has several shards, a step goes into the stream as a digest."""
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


def rows_in(data: bytes) -> Array:
    return np.frombuffer(data).reshape(-1, R.WIDTH)


class _MergedDigest:
    """Implements `Digest` by joining the shards' excerpts, in the order of the ranks."""

    def __init__(self, record: DigestRecord, catalog: Catalog) -> None:
        self._catalog = catalog
        self._merged = record.merged
        self.excerpts = [Excerpt.unpack(each) for each in record.excerpts]
        reported = np.frombuffer(b"".join(each.reported for each in self.excerpts), REPORTED)
        self.by_rank = np.argsort(reported["rank"])
        self.reported = reported.take(self.by_rank)
        self._ranks = self.reported["rank"]
        self.without_ranks = StepRecord(
            key=record.key,
            time=record.time,
            world=record.world,
            reports=[],
            counts=np.zeros(0, np.int64),
            rows=R.no_rows(),
        )

    @cached_property
    def merged(self) -> Step:
        first = min((each.first_report for each in self.excerpts), key=attrgetter("rank"))
        return self._of_some([first], [self._merged])

    @cached_property
    def specimens(self) -> Step:
        found: list[tuple[Report, Array]] = []
        for excerpt in self.excerpts:
            ends = np.cumsum(excerpt.specimen_counts)[:-1]
            blocks = np.split(rows_in(excerpt.specimen_rows), ends)
            found += zip(excerpt.specimen_reports, blocks, strict=True)
        found.sort(key=lambda specimen: specimen[0].rank)
        return self._of_some([report for report, _ in found], [rows for _, rows in found])

    def ranks_like(self, specimens: Array) -> Array:
        return np.asarray(self._ranks[np.isin(self.column("like", np.int32), specimens)])

    @cached_property
    def replicas(self) -> list[tuple[Array, Array]]:
        kin, marks = self.column("kin", np.uint64), self.column("replicas", np.uint64)
        by_kin = np.argsort(kin, kind="stable")
        sets = np.split(by_kin, np.flatnonzero(np.diff(kin[by_kin])) + 1)
        sets = [own for own in sets if len(own) > 1 and kin[own[0]]]
        return [(self._ranks[own], marks[own]) for own in sets]

    def column(self, field: str, dtype: type) -> Array:
        data = b"".join(getattr(excerpt, field) for excerpt in self.excerpts)
        return np.asarray(np.frombuffer(data, dtype)[self.by_rank])

    def _of_some(self, reports: list[Report], blocks: list[Array]) -> Step:
        counts = np.array([len(block) for block in blocks])
        rows = np.concatenate(blocks)
        record = replace(self.without_ranks, reports=reports, counts=counts, rows=rows)
        return _OfSomeRanks(record, self._catalog, self.reported)

    def collections(self) -> Stats:
        """Each collection as one tensor, with a catalog of its own."""
        sums = np.concatenate([rows_in(excerpt.sums) for excerpt in self.excerpts])
        values = sums.reshape(-1, len(SUMMED_UP), R.WIDTH)
        if (np.diff(self.by_rank) < 0).any():
            values = values[self.by_rank]
        latest = values[..., R.ENTRY].max(axis=0).astype(np.int64)
        held = np.flatnonzero(latest >= 0)
        if len(held) < len(SUMMED_UP):
            values = values[:, held]
        entries = [self._describe(SUMMED_UP[column], latest[column]) for column in held]
        values[..., R.ENTRY] = np.where(values[..., R.ENTRY] >= 0, np.arange(len(held)), -1)
        order = np.broadcast_to(np.arange(len(held)), values.shape[:2])
        columns = Columns(entry.name for entry in entries)
        return Stats(values, order, self._ranks, columns, Catalog(entries))

    def _describe(self, collection: str, one_entry: int) -> TensorInfo:
        one = self._catalog.entries[one_entry]
        if one.name == collection:
            return one
        is_on_all = len(from_label(one.replicas)) == self.without_ranks.world
        replicas = one.replicas if is_on_all else ""
        return TensorInfo(name=f"{collection}/all", replicas=replicas, shards=one.shards)


class Digested(Step):
    """A `Step` made from a digest: every rank's timings, but statistics only by collection."""

    def __init__(
        self,
        record: DigestRecord,
        catalog: Catalog,
        tensors: dict[tuple[str, int], Array] | None = None,
    ) -> None:
        self.digest: _MergedDigest = _MergedDigest(record, catalog)
        super().__init__(self.digest.without_ranks, catalog, tensors)

    @cached_property
    def stats(self) -> Stats:
        return self.digest.collections()

    @cached_property
    def signals(self) -> list[Signals]:
        signals = list(chain.from_iterable(excerpt.signals for excerpt in self.digest.excerpts))
        return [signals[place] for place in self.digest.by_rank.tolist()]

    @cached_property
    def cost(self) -> Array:
        known = all(excerpt.costs for excerpt in self.digest.excerpts)
        return self.digest.column("costs", np.float64) if known else np.zeros(len(self.ranks))

    @cached_property
    def phases(self) -> dict[str, Array]:
        return dict(zip(PHASES, self.digest.reported["phases"].T.copy(), strict=True))

    def _per_rank(self, field: str, dtype: type) -> Array:
        return np.array(self.digest.reported[field], dtype)

    def _group_labels(self) -> set[str]:
        return {label for excerpt in self.digest.excerpts for label in excerpt.data_groups}


class _OfSomeRanks(Step):
    """A `Step` with a subset of the ranks. The rest don't count as missing, or as out of groups."""

    def __init__(self, record: StepRecord, catalog: Catalog, of_all: Array) -> None:
        """`of_all` is what all ranks reported."""
        super().__init__(record, catalog)
        self._of_all = of_all

    @cached_property
    def missing(self) -> tuple[int, ...]:
        return missing_among(self._of_all["rank"], self.world_size)

    @cached_property
    def skipped(self) -> bool:
        return bool(self._of_all["skipped"].any())

    @cached_property
    def data_groups(self) -> list[Array]:
        labels = self._group_labels()
        return groups_among(self.ranks, [each for each in labels if len(from_label(each)) > 1])
