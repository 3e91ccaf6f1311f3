"""Presents a digest as a `Step`. A digest is the summary of a step of over 1,024 ranks."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property
from itertools import chain
from operator import attrgetter

import numpy as np

from . import rows as R
from .catalog import Catalog, Columns, TensorInfo
from .ranks import from_label
from .records import PHASES, DigestRecord, Report, StepRecord
from .rows import Array
from .shard_steps import REPORTED, SUMMED_UP, Excerpt, rows_in
from .signals import Signals
from .stats import Stats
from .step import Step, groups_among, missing_among


class _MergedDigest:
    """Implements `Digest` by joining the shards' excerpts, in the order of the ranks."""

    def __init__(self, record: DigestRecord, catalog: Catalog) -> None:
        self._catalog = catalog
        self._merged = record.merged
        self._excerpts = [Excerpt.unpack(each) for each in record.excerpts]
        reported = np.frombuffer(b"".join(each.reported for each in self._excerpts), REPORTED)
        self._by_rank = np.argsort(reported["rank"])
        self.reported = reported.take(self._by_rank)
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
        first = min((each.first_report for each in self._excerpts), key=attrgetter("rank"))
        return self._of_some([first], [self._merged])

    @cached_property
    def specimens(self) -> Step:
        found: list[tuple[Report, Array]] = []
        for excerpt in self._excerpts:
            ends = np.cumsum(excerpt.specimen_counts)[:-1]
            blocks = np.split(rows_in(excerpt.specimen_rows), ends)
            found += zip(excerpt.specimen_reports, blocks, strict=True)
        found.sort(key=lambda specimen: specimen[0].rank)
        return self._of_some([report for report, _ in found], [rows for _, rows in found])

    def ranks_like(self, specimens: Array) -> Array:
        return np.asarray(self._ranks[np.isin(self._column("like", np.int32), specimens)])

    @cached_property
    def replicas(self) -> list[tuple[Array, Array]]:
        kin, marks = self._column("kin", np.uint64), self._column("replicas", np.uint64)
        by_kin = np.argsort(kin, kind="stable")
        sets = np.split(by_kin, np.flatnonzero(np.diff(kin[by_kin])) + 1)
        sets = [own for own in sets if len(own) > 1 and kin[own[0]]]
        return [(self._ranks[own], marks[own]) for own in sets]

    def signals(self) -> list[Signals]:
        signals = list(chain.from_iterable(excerpt.signals for excerpt in self._excerpts))
        return [signals[place] for place in self._by_rank.tolist()]

    def costs(self) -> Array:
        known = all(excerpt.costs for excerpt in self._excerpts)
        return self._column("costs", np.float64) if known else np.zeros(len(self._ranks))

    def group_labels(self) -> set[str]:
        return {label for excerpt in self._excerpts for label in excerpt.data_groups}

    def _column(self, field: str, dtype: type) -> Array:
        data = b"".join(getattr(excerpt, field) for excerpt in self._excerpts)
        return np.asarray(np.frombuffer(data, dtype)[self._by_rank])

    def _of_some(self, reports: list[Report], blocks: list[Array]) -> Step:
        counts = np.array([len(block) for block in blocks])
        rows = np.concatenate(blocks)
        record = replace(self.without_ranks, reports=reports, counts=counts, rows=rows)
        return _OfSomeRanks(record, self._catalog, self.reported)

    def collections(self) -> Stats:
        """Each collection as one tensor, with a catalog of its own."""
        sums = np.concatenate([rows_in(excerpt.sums) for excerpt in self._excerpts])
        values = sums.reshape(-1, len(SUMMED_UP), R.WIDTH)
        if (np.diff(self._by_rank) < 0).any():
            values = values[self._by_rank]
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
        return self.digest.signals()

    @cached_property
    def cost(self) -> Array:
        return self.digest.costs()

    @cached_property
    def phases(self) -> dict[str, Array]:
        return dict(zip(PHASES, self.digest.reported["phases"].T.copy(), strict=True))

    def _per_rank(self, field: str, dtype: type) -> Array:
        return np.array(self.digest.reported[field], dtype)

    def _group_labels(self) -> set[str]:
        return self.digest.group_labels()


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
