"""Reduces a step of thousands of ranks to a *digest*, which one process can keep up with.

Each shard summarizes its own ranks' rows, and the merge actor merges the summaries.

A few *sampled ranks* ("specimens", in stored names) keep all their rows. Ranks that have the same
weights' names, and non-finite values in the same tensors, are one class, of which the lowest rank
is sampled. So are ranks whose replicas differ, and those with the largest loss and gradient.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from ...events import rows as R
from ...events.catalog import Catalog, TensorInfo
from ...events.digest import REPORTED, SUMMED_UP, Excerpt
from ...events.ranks import from_label
from ...events.records import Report
from ...events.rows import Array

MAX_CLASSES = 8
"""Sampled from one shard: this many classes with non-finite values, and as many without."""
MAX_ODD_REPLICAS = 4
RANKS_AT_ONCE = 64
"""Ranks are summed in batches this small, so that their rows stay in the CPU's cache."""
LOSS, INPUTS, WEIGHTS, LOCAL_GRADIENTS, _ = range(len(SUMMED_UP))
SUM = R.MEAN
"""*Totals* are statistics in a form that adds up, indexed `[cell, tensor]`.

They have a row's cells, but `mean` is a sum, `l2` is squared, and `std` is unused. Fingerprints are
added, and the latest entry is kept. A shard pools millions of them a second. `rows.pool` is more
careful with huge values and tiny spreads, and several times slower.
"""
_ADDED = (R.COUNT, R.NANS, R.INFS, R.ZEROS, SUM, R.L1, R.L2)
_OTHER = len(SUMMED_UP)
_reported = attrgetter(*REPORTED.names or ())


class ShardSummary(NamedTuple):
    """A shard's summary of its ranks at one step, from which the merge makes the digest."""

    excerpt: bytes
    """A packed `Excerpt`. The merge actor passes it on as it is."""
    totals: Array
    """Each tensor's statistics, added up over these ranks, in the order of execution."""
    holders: Array
    """How many of the ranks have each tensor."""


class Summarizer:
    """Summarizes one shard's ranks at each step. It must `learn` the catalog entries they use."""

    def __init__(self) -> None:
        self._codes: dict[str, int] = {}
        self._name = np.zeros(0, np.int64)
        """Indexed by catalog entry, as the next two are."""
        self._kind = np.zeros(0, np.int64)
        self._is_replica = np.zeros(0, bool)

    def learn(self, indices: Sequence[int], entries: Sequence[TensorInfo]) -> None:
        more = max(max(indices, default=0) + 1 - len(self._name), 0)
        self._name = np.pad(self._name, (0, more))
        self._kind = np.pad(self._kind, (0, more))
        self._is_replica = np.pad(self._is_replica, (0, more))
        for index, entry in zip(indices, entries, strict=True):
            self._name[index] = self._codes.setdefault(entry.name, len(self._codes))
            self._kind[index] = _kind_of(entry.name)
            is_known_copy = entry.replicas not in ("", entry.shards)
            self._is_replica[index] = self._kind[index] == WEIGHTS and is_known_copy

    def summarize(self, reports: list[Report], blocks: list[Array]) -> ShardSummary:
        """Summarize one step. `blocks` has each report's rows."""
        ranks = _Ranks(len(blocks))
        by_name = _empty_totals(len(self._codes))
        holders = np.zeros(len(self._codes), np.int64)
        in_order: dict[int, None] = {}
        for places, names in self._alike(blocks):
            totals = _to_totals([blocks[place] for place in places])
            totals = totals.reshape(R.WIDTH, len(places), len(names))
            entries = totals[R.ENTRY].astype(np.int64)
            ranks.take(places, totals, names, self._kind[entries[0]], self._is_replica[entries])
            _add_totals(by_name, names, _pool_along(totals, axis=1))
            holders[names] += len(places)
            in_order.update(dict.fromkeys(names.tolist()))

        like = ranks.choose_samples()
        chosen = np.flatnonzero(like == np.arange(len(like)))
        sampled = [blocks[place] for place in chosen]
        reported = np.array(list(map(_reported, reports)), REPORTED)
        numbers = np.append(reported["rank"], -1).astype(np.int32)
        excerpt = Excerpt(
            reported=reported.tobytes(),
            signals=[report.signals for report in reports],
            costs=np.array([report.cost for report in reports], float).tobytes(),
            data_groups=sorted({report.data_group for report in reports}),
            first_report=reports[0],
            sums=ranks.sums().tobytes(),
            kin=ranks.kin.tobytes(),
            replicas=ranks.replicas.tobytes(),
            like=numbers[like].tobytes(),
            specimen_reports=[reports[place] for place in chosen],
            specimen_counts=[len(block) for block in sampled],
            specimen_rows=np.concatenate(sampled).tobytes(),
        )
        shown = list(in_order)
        return ShardSummary(excerpt.pack(), by_name[:, shown], holders[shown])

    def _alike(self, blocks: list[Array]) -> Iterator[tuple[list[int], Array]]:
        """Batches of blocks that have the same tensors in the same order, with those names."""
        places: dict[bytes, list[int]] = defaultdict(list)
        for place, block in enumerate(blocks):
            if len(block):
                places[self._name[block[:, R.ENTRY].astype(np.int64)].tobytes()].append(place)
        for names, own in places.items():
            for start in range(0, len(own), RANKS_AT_ONCE):
                yield own[start : start + RANKS_AT_ONCE], np.frombuffer(names, np.int64)


class _Ranks:
    """Each rank's totals and hashes while a step is summarized, in the order of the reports."""

    def __init__(self, count: int) -> None:
        self._totals = _empty_totals(count * len(SUMMED_UP)).reshape(R.WIDTH, count, -1)
        self.kin = np.zeros(count, np.uint64)
        self.replicas = np.zeros(count, np.uint64)
        self._class = np.zeros(count, np.uint64)
        self._bad_tensors = np.zeros(count, np.int64)

    def take(
        self, places: list[int], totals: Array, names: Array, kinds: Array, is_replica: Array
    ) -> None:
        """Add some ranks that have the same tensors. `totals` is `[cell, rank, tensor]`."""
        prints = _fingerprints(totals)
        is_replica = is_replica & (prints != 0)
        self.kin[places] = (_hashed(totals[R.ENTRY]) * is_replica).sum(axis=1)
        self.replicas[places] = (prints * is_replica).sum(axis=1)

        self._class[places] = _hashed(names[kinds == WEIGHTS]).sum()
        for number, cell in enumerate((R.NANS, R.INFS), 1):
            if (is_bad := totals[cell] > 0).any():
                self._class[places] += (_hashed(names + (number << 32)) * is_bad).sum(axis=1)
                self._bad_tensors[places] += is_bad.sum(axis=1)

        for kind in set(kinds.tolist()) - {_OTHER}:
            own = totals[:, :, _columns(kinds == kind)]
            if kind == INPUTS and _fingerprints(own).any():
                own = _with_norms_for_fingerprints(own)
            self._totals[:, places, kind] = _pool_along(own, axis=2)

    def sums(self) -> Array:
        return _to_rows(self._totals.reshape(R.WIDTH, -1))

    def choose_samples(self) -> Array:
        """For each rank, the index of the sampled rank that represents it, or -1."""
        _, firsts, class_of = np.unique(self._class, return_index=True, return_inverse=True)
        worst_first = firsts[np.lexsort((firsts, -self._bad_tensors[firsts]))]
        is_bad = self._bad_tensors[worst_first] > 0
        kept = [*worst_first[is_bad][:MAX_CLASSES], *worst_first[~is_bad][:MAX_CLASSES]]
        like = np.where(np.isin(firsts, kept), firsts, -1)[class_of]
        largest = self._totals[SUM, :, LOSS], self._totals[R.L2, :, LOCAL_GRADIENTS]
        for place in self._odd_replicas() + [int(each.argmax()) for each in largest]:
            like[place] = place
        return np.asarray(like)

    def _odd_replicas(self) -> list[int]:
        """Where ranks that should hold the same weights don't, one rank for each version."""
        versions: dict[int, dict[int, int]] = defaultdict(dict)
        for place, (kin, mark) in enumerate(
            zip(self.kin.tolist(), self.replicas.tolist(), strict=True)
        ):
            versions[kin].setdefault(mark, place)
        odd = [place for own in versions.values() if len(own) > 1 for place in own.values()]
        return odd[:MAX_ODD_REPLICAS]


def merge(parts: Sequence[ShardSummary], catalog: Catalog) -> Array:
    """Each tensor's row over all ranks. Replicas count once, but their fingerprints add up."""
    totals = np.concatenate([part.totals for part in parts], axis=1)
    names = catalog.codes("name")[0][totals[R.ENTRY].astype(np.int64)]
    _, firsts, name_of = np.unique(names, return_index=True, return_inverse=True)
    groups = np.argsort(np.argsort(firsts))[name_of]  # in the order of their first appearance
    pooled = _empty_totals(len(firsts))
    _add_totals(pooled, groups, totals)
    holders = np.bincount(groups, np.concatenate([part.holders for part in parts]))
    entries = (catalog.entries[int(entry)] for entry in pooled[R.ENTRY])
    group_sizes = [len(from_label(entry.replicas)) or 1 for entry in entries]
    return _to_rows(pooled, np.minimum(holders, group_sizes))


def _kind_of(name: str) -> int:
    key = name if name in SUMMED_UP[:1] else name.partition("/")[0]
    return SUMMED_UP.index(key) if key in SUMMED_UP else _OTHER


def _columns(chosen: Array) -> slice | Array:
    """The indices that a mask chooses: a slice if they are contiguous, which spares a copy."""
    columns = np.flatnonzero(chosen)
    first, last = columns[0], columns[-1]
    return slice(first, last + 1) if last - first + 1 == len(columns) else columns


def _with_norms_for_fingerprints(totals: Array) -> Array:
    """Use its norm for an input that has no fingerprint.

    Otherwise a constant mask beside that input would make all ranks' batches look the same.
    """
    totals = np.array(totals, order="C")
    prints = _fingerprints(totals)
    prints[:] = np.where(prints == 0, totals[R.L2].view(np.uint64), prints)
    return totals


def _hashed(numbers: Array) -> Array:
    """Hash each number, so that different sets of small numbers have different sums."""
    mixed = (numbers.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    return np.asarray(mixed ^ (mixed >> np.uint64(29)))


def _to_totals(blocks: Sequence[Array]) -> Array:
    """Convert each row of the blocks to totals."""
    totals = R.by_cell(blocks)
    finite = totals[R.COUNT] - totals[R.NANS] - totals[R.INFS]
    with np.errstate(all="ignore"):
        totals[SUM] *= finite
        totals[R.L2] **= 2
    if not finite.all():
        totals[SUM : R.L2 + 1, finite == 0] = 0
    return totals


def _fingerprints(totals: Array) -> Array:
    """A writable view of the fingerprints in some totals."""
    return totals[R.FINGERPRINT].view(np.uint64)


def _empty_totals(groups: int) -> Array:
    totals = np.zeros((R.WIDTH, groups))
    totals[R.ENTRY] = -1
    totals[R.MIN : R.MAX + 1] = np.nan
    return totals


def _add_totals(pooled: Array, groups: Array, totals: Array) -> None:
    """Add each of `totals` to its group's."""
    with np.errstate(all="ignore"):
        for cell in _ADDED:
            np.add.at(pooled[cell], groups, totals[cell])
    np.maximum.at(pooled[R.ENTRY], groups, totals[R.ENTRY])
    np.fmin.at(pooled[R.MIN], groups, totals[R.MIN])
    np.fmax.at(pooled[R.MAX], groups, totals[R.MAX])
    np.add.at(_fingerprints(pooled), groups, _fingerprints(totals))


def _pool_along(totals: Array, axis: int) -> Array:
    """Pool totals that have a further axis, such as `[cell, rank, tensor]`."""
    with np.errstate(all="ignore"):
        pooled = np.empty(totals.shape[:axis] + totals.shape[axis + 1 :])
        for cell in _ADDED:
            totals[cell].sum(axis - 1, out=pooled[cell])
    pooled[R.STD] = 0
    pooled[R.ENTRY] = totals[R.ENTRY].max(axis - 1)
    pooled[R.MIN] = np.fmin.reduce(totals[R.MIN], axis - 1)
    pooled[R.MAX] = np.fmax.reduce(totals[R.MAX], axis - 1)
    _fingerprints(pooled)[:] = _fingerprints(totals).sum(axis - 1)
    return np.asarray(pooled)


def _to_rows(totals: Array, copies: Array | float = 1.0) -> Array:
    """Convert totals to rows. Where they were of several `copies` of a tensor, one is counted."""
    rows = np.array(totals.T, order="C")
    finite = totals[R.COUNT] - totals[R.NANS] - totals[R.INFS]
    with np.errstate(all="ignore"):
        mean = totals[SUM] / finite
        rows[:, R.MEAN] = mean
        rows[:, R.STD] = np.sqrt(np.maximum(totals[R.L2] / finite - mean**2, 0))
        for cell in R.COUNTS.values():
            rows[:, cell] = np.ceil(totals[cell] / copies)
        rows[:, R.L1] = totals[R.L1] / copies
        rows[:, R.L2] = np.sqrt(totals[R.L2] / copies)
    rows[totals[R.ENTRY] < 0] = R.ABSENT
    return rows
