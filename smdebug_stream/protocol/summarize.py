"""Makes a digest: each shard abridges its ranks' rows, and the sequencer merges the tensors.

A *specimen* is a rank whose rows are kept in full. Ranks that have the same weights' names, and
non-finite values in the same tensors, are one class, for which the lowest of them stands. Ranks
whose replicas differ, and those with the largest loss and gradient, are specimens too.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from operator import attrgetter

import numpy as np

from ..events import rows as R
from ..events import totals as T
from ..events.catalog import Catalog, TensorInfo
from ..events.ranks import from_label
from ..events.records import Report
from ..events.rows import Array
from ..events.shard_steps import REPORTED, SUMMED_UP, Excerpt, ShardSummary

MAX_CLASSES = 8
"""In one excerpt: so many with non-finite values, and as many without."""
MAX_ODD_REPLICAS = 4
RANKS_AT_ONCE = 64
"""Their rows stay in the processor's cache."""
LOSS, INPUTS, WEIGHTS, LOCAL_GRADIENTS, _ = range(len(SUMMED_UP))
_OTHER = len(SUMMED_UP)
_reported = attrgetter(*REPORTED.names or ())


class Summarizer:
    """It knows of the run's catalog only the entries that it is told."""

    def __init__(self) -> None:
        self._codes: dict[str, int] = {}
        self._name = np.zeros(0, np.int64)
        """By entry, as the next two are."""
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
        """`blocks` has each report's rows."""
        ranks = _Ranks(len(blocks))
        by_name = T.none(len(self._codes))
        holders = np.zeros(len(self._codes), np.int64)
        in_order: dict[int, None] = {}
        for places, names in self._alike(blocks):
            totals = T.of_blocks([blocks[place] for place in places])
            totals = totals.reshape(R.WIDTH, len(places), len(names))
            entries = totals[R.ENTRY].astype(np.int64)
            ranks.take(places, totals, names, self._kind[entries[0]], self._is_replica[entries])
            T.add(by_name, names, T.along(totals, axis=1))
            holders[names] += len(places)
            in_order.update(dict.fromkeys(names.tolist()))

        like = ranks.choose_specimens()
        chosen = np.flatnonzero(like == np.arange(len(like)))
        specimens = [blocks[place] for place in chosen]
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
            specimen_counts=[len(block) for block in specimens],
            specimen_rows=np.concatenate(specimens).tobytes(),
        )
        shown = list(in_order)
        return ShardSummary(excerpt.pack(), by_name[:, shown], holders[shown])

    def _alike(self, blocks: list[Array]) -> Iterator[tuple[list[int], Array]]:
        """Some of the blocks that have the same names in the same order, and those names."""
        places: dict[bytes, list[int]] = defaultdict(list)
        for place, block in enumerate(blocks):
            if len(block):
                places[self._name[block[:, R.ENTRY].astype(np.int64)].tobytes()].append(place)
        for names, own in places.items():
            for start in range(0, len(own), RANKS_AT_ONCE):
                yield own[start : start + RANKS_AT_ONCE], np.frombuffer(names, np.int64)


class _Ranks:
    """What is kept of each rank, by its place among the reports."""

    def __init__(self, count: int) -> None:
        self._totals = T.none(count * len(SUMMED_UP)).reshape(R.WIDTH, count, -1)
        self.kin = np.zeros(count, np.uint64)
        self.replicas = np.zeros(count, np.uint64)
        self._class = np.zeros(count, np.uint64)
        self._bad_tensors = np.zeros(count, np.int64)

    def take(
        self, places: list[int], totals: Array, names: Array, kinds: Array, is_replica: Array
    ) -> None:
        """`totals` is `[cell, rank, tensor]`."""
        prints = T.fingerprints(totals)
        is_replica = is_replica & (prints != 0)
        self.kin[places] = (_scrambled(totals[R.ENTRY]) * is_replica).sum(axis=1)
        self.replicas[places] = (prints * is_replica).sum(axis=1)

        self._class[places] = _scrambled(names[kinds == WEIGHTS]).sum()
        for number, cell in enumerate((R.NANS, R.INFS), 1):
            if (is_bad := totals[cell] > 0).any():
                self._class[places] += (_scrambled(names + (number << 32)) * is_bad).sum(axis=1)
                self._bad_tensors[places] += is_bad.sum(axis=1)

        for kind in set(kinds.tolist()) - {_OTHER}:
            own = totals[:, :, _columns(kinds == kind)]
            if kind == INPUTS and T.fingerprints(own).any():
                own = _with_norms_for_fingerprints(own)
            self._totals[:, places, kind] = T.along(own, axis=2)

    def sums(self) -> Array:
        return T.to_rows(self._totals.reshape(R.WIDTH, -1))

    def choose_specimens(self) -> Array:
        """For each place, that of its specimen, or -1."""
        _, firsts, class_of = np.unique(self._class, return_index=True, return_inverse=True)
        worst_first = firsts[np.lexsort((firsts, -self._bad_tensors[firsts]))]
        is_bad = self._bad_tensors[worst_first] > 0
        kept = [*worst_first[is_bad][:MAX_CLASSES], *worst_first[~is_bad][:MAX_CLASSES]]
        like = np.where(np.isin(firsts, kept), firsts, -1)[class_of]
        largest = self._totals[T.SUM, :, LOSS], self._totals[R.L2, :, LOCAL_GRADIENTS]
        for place in self._odd_replicas() + [int(each.argmax()) for each in largest]:
            like[place] = place
        return np.asarray(like)

    def _odd_replicas(self) -> list[int]:
        """One rank for each version, where kin differ."""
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
    pooled = T.none(len(firsts))
    T.add(pooled, groups, totals)
    holders = np.bincount(groups, np.concatenate([part.holders for part in parts]))
    entries = (catalog.entries[int(entry)] for entry in pooled[R.ENTRY])
    group_sizes = [len(from_label(entry.replicas)) or 1 for entry in entries]
    return T.to_rows(pooled, np.minimum(holders, group_sizes))


def _kind_of(name: str) -> int:
    key = name if name in SUMMED_UP[:1] else name.partition("/")[0]
    return SUMMED_UP.index(key) if key in SUMMED_UP else _OTHER


def _columns(chosen: Array) -> slice | Array:
    """A slice where they are neighbours, which spares a copy."""
    columns = np.flatnonzero(chosen)
    first, last = columns[0], columns[-1]
    return slice(first, last + 1) if last - first + 1 == len(columns) else columns


def _with_norms_for_fingerprints(totals: Array) -> Array:
    """Or a constant mask, beside an input with no fingerprint, would make all batches alike."""
    totals = np.array(totals, order="C")
    prints = T.fingerprints(totals)
    prints[:] = np.where(prints == 0, totals[R.L2].view(np.uint64), prints)
    return totals


def _scrambled(numbers: Array) -> Array:
    """Sums of these tell sets of small numbers apart."""
    mixed = (numbers.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    return np.asarray(mixed ^ (mixed >> np.uint64(29)))
