"""One step of a job, merged across its ranks."""

from __future__ import annotations

import copy
import dataclasses
import functools
import math
from collections.abc import Iterable
from functools import cached_property
from itertools import chain
from operator import attrgetter
from typing import Protocol, runtime_checkable

import numpy as np

from . import rows as R
from .catalog import Catalog, TensorInfo, matches
from .ranks import from_label, to_label
from .records import PHASES, StepRecord
from .rows import Array
from .signals import Signals
from .stats import Stats, norms_across_ranks, pivot


@runtime_checkable
class Digest(Protocol):
    """The details of single tensors in a summarized step, whose `stats` has only collections."""

    @property
    def merged(self) -> Step:
        """A step with one rank, which has each whole tensor, and the sum of all fingerprints."""

    @property
    def specimens(self) -> Step:
        """All rows of a few ranks: those that stand out, and some that don't."""

    @property
    def replicas(self) -> list[tuple[Array, Array]]:
        """Each set of ranks that should hold the same weights, and a hash of what each holds."""

    def ranks_like(self, specimens: Array) -> Array:
        """These ranks, and all whose non-finite values are in the same tensors as theirs."""


class Step:
    """All that the ranks recorded in one training step, or one batch of evaluation or prediction.

    Every per-rank array is in the order of `ranks`, which lacks the ranks in `missing`.
    """

    digest: Digest | None = None
    """Set only for readers that accept digests, in a job of over 1,024 ranks. `stats` then has the
    loss, and `inputs/all`, `weights/all`, `local_gradients/all` and `gradients/all`."""

    def __init__(
        self,
        record: StepRecord,
        catalog: Catalog,
        tensors: dict[tuple[str, int], Array] | None = None,
        only: tuple[str, ...] = (),
    ) -> None:
        self._record = record
        self._catalog = catalog
        self._tensors = tensors or {}
        self._only = only
        self.attempt, self.mode, self.step, self.batch, self.role = record.key
        self.time = record.time
        """When its last rank finished it, in seconds since 1970."""
        self.world_size = record.world
        self.ranks: Array = self._per_rank("rank", np.int64)

    @cached_property
    def missing(self) -> tuple[int, ...]:
        return missing_among(self.ranks, self.world_size)

    @cached_property
    def skipped(self) -> bool:
        """Whether a loss scaler skipped the update."""
        return bool(self._per_rank("skipped", bool).any())

    @cached_property
    def start(self) -> Array:
        return self._per_rank("start", float)

    @cached_property
    def duration(self) -> Array:
        return self._per_rank("duration", float)

    @cached_property
    def cost(self) -> Array:
        """Seconds that each rank spent in the monitor. They are in `duration`, and in no phase."""
        return self._per_rank("cost", float)

    @cached_property
    def descheduled(self) -> Array:
        """Seconds for which each rank could have run and had no processor. NaN where unknown."""
        return self._per_rank("descheduled", float)

    @cached_property
    def outputs_every(self) -> Array:
        """The steps that each rank takes to read all layers' outputs. Above 1, most are absent."""
        return self._per_rank("outputs_every", np.int64)

    @cached_property
    def signals(self) -> list[Signals]:
        """For each rank, what it knows of its training loop."""
        return [report.signals for report in self._record.reports]

    @cached_property
    def samples(self) -> Array:
        """The batch size of each rank, over all micro-batches. 0 where it is not known."""
        return self._per_rank("samples", np.int64)

    @cached_property
    def phases(self) -> dict[str, Array]:
        """Seconds in `input`, `forward`, `backward`, `sync` and `optimizer`."""
        in_a_row = chain.from_iterable(report.phases for report in self._record.reports)
        by_phase = np.fromiter(in_a_row, float).reshape(-1, len(PHASES)).T
        return dict(zip(PHASES, by_phase, strict=True))

    @cached_property
    def data_groups(self) -> list[Array]:
        """For each known data-parallel group of two or more ranks, their indices in `ranks`."""
        groups = groups_among(self.ranks, group_labels_of(self) - {""})
        return [group for group in groups if len(group) > 1]

    @cached_property
    def stats(self) -> Stats:
        stats = pivot(self._record.rows, self._record.counts, self.ranks, self._catalog)
        return stats.select(*self._only) if self._only else stats

    @property
    def names(self) -> Array:
        return self.stats.names

    @cached_property
    def loss(self) -> Array:
        """Each rank's loss. NaN where it has none, or where it is not finite."""
        if "losses/loss" not in self:
            return np.full(len(self.ranks), np.nan)
        loss = self["losses/loss"]
        return np.where(loss.non_finite, np.nan, loss.mean)

    @cached_property
    def gradient_norm(self) -> float:
        """The whole model's gradient norm. NaN if there are no gradients, or one is not finite.

        If gradients were read in rotation, it is an estimate: see `whole_norm`.
        """
        step = self.digest.merged if self.digest else self
        gradients = step.select("gradients/*")
        if not gradients.names.size or gradients.non_finite.any():
            return math.nan
        norm = float(np.hypot.reduce(norms_across_ranks(gradients)))
        if all(signals.weights_every == 1 for signals in self.signals):
            return norm
        local = step.select("local_gradients/*")
        if not local.names.size:  # then the ranks read all gradients
            return norm
        squares = (np.fmax(local.l2, 0) ** 2).sum(axis=0)
        is_read = np.array([name.removeprefix("local_") in gradients for name in local.names])
        estimate = float(whole_norm(norm, squares[is_read].sum(), squares.sum()))
        return math.nan if local.non_finite.any() else estimate

    def select(self, *patterns: str) -> Stats:
        return self.stats.select(*patterns)

    def __getitem__(self, name: str) -> Stats:
        return self.stats[name]

    def __contains__(self, name: str) -> bool:
        return name in self.stats

    def tensors(self, *patterns: str) -> dict[str, dict[int, Array]]:
        """The full tensors of this step, by name and rank. A rule asks for them in `needs`."""
        found: dict[str, dict[int, Array]] = {}
        for (name, rank), value in sorted(self._tensors.items()):
            if not patterns or matches(name, patterns):
                found.setdefault(name, {})[rank] = value
        return found

    def renumbered(self, step: int) -> Step:
        """The same step under another number."""
        other = copy.copy(self)
        other.step = step
        other._record = dataclasses.replace(self._record, key=self._record.key._replace(step=step))
        return other

    def _per_rank(self, field: str, dtype: type) -> Array:
        return np.fromiter(map(attrgetter(field), self._record.reports), dtype)

    def _group_labels(self) -> set[str]:
        return {report.data_group for report in self._record.reports}

    def __repr__(self) -> str:
        batch = "" if self.mode == "train" else f" batch {self.batch}"
        where = f"{self.mode} {self.step}{batch} of attempt {self.attempt}"
        where += f" of {self.role}" if self.role else ""
        return f"<Step {where}, {len(self.ranks)} ranks>"


def whole_norm(of_read: Array | float, local_read: Array, local_all: Array) -> Array:
    """Estimate the norm of all gradients from that of those which were read.

    The ranks' own gradients are all known, and the exchange is taken to shrink them alike.
    `local_read` and `local_all` are their squared norms. With one rank the result is exact.
    """
    with np.errstate(all="ignore"):
        return np.where(local_all == 0, of_read, of_read * np.sqrt(local_all / local_read))


def missing_among(ranks: Array, world: int) -> tuple[int, ...]:
    return () if len(ranks) == world else tuple(np.setdiff1d(np.arange(world), ranks).tolist())


def groups_among(ranks: Array, labels: Iterable[str]) -> list[Array]:
    """For each label in order, the indices of its ranks in `ranks`."""
    index_of = np.full(ranks.max(initial=0) + 1, -1)
    index_of[ranks] = np.arange(len(ranks))
    members = (_ranks_in(label) for label in sorted(labels))
    indices = (index_of[own[own < len(index_of)]] for own in members)
    return [np.sort(own[own >= 0]) for own in indices]


@functools.lru_cache(maxsize=4096)
def _ranks_in(label: str) -> Array:
    return np.unique(np.array(from_label(label), np.int64))


def is_unfinished(step: Step) -> bool:
    """Whether all of its ranks raised an exception in it. Readers get such steps only by asking."""
    return bool(step.signals) and all(signals.unfinished for signals in step.signals)


def longest_period(step: Step) -> int:
    """The most steps between two readings of a tensor on any rank. 1 if none takes turns."""
    return max([1, *step.outputs_every.tolist(), *(each.weights_every for each in step.signals)])


def catalog_of(step: Step) -> list[TensorInfo]:
    """All tensors of the step's role so far, whichever of them the step shows."""
    return step._catalog.of_role(step.role)


def group_labels_of(step: Step) -> set[str]:
    """The labels of the data-parallel groups, also those of one rank. Unknown ones are empty."""
    return step._group_labels()


def missing_label(record: StepRecord) -> str:
    """The label, such as "2-3", of the ranks that had not sent the step when it closed."""
    if record.missing is not None:
        return record.missing
    if record.part != "main" or len(record.reports) == record.world:
        return ""
    return to_label(set(range(record.world)) - {report.rank for report in record.reports})


def of_ranks(record: StepRecord, places: Array) -> StepRecord:
    """A copy with only the reports at these indices, in this order, and their rows."""
    blocks = np.split(record.rows, np.cumsum(record.counts)[:-1])
    return dataclasses.replace(
        record,
        reports=[record.reports[place] for place in places],
        counts=record.counts[places],
        rows=np.concatenate([blocks[place] for place in places]),
        missing=missing_label(record),
    )


def join_ranks(records: list[StepRecord]) -> StepRecord:
    """One record from several that each have some of its ranks."""
    records = sorted(records, key=lambda record: record.reports[0].rank)
    joined = dataclasses.replace(
        records[0],
        reports=[report for record in records for report in record.reports],
        counts=np.concatenate([record.counts for record in records]),
        rows=np.concatenate([record.rows for record in records]),
    )
    order = np.argsort([report.rank for report in joined.reports])
    return of_ranks(joined, order) if (np.diff(order) < 0).any() else joined


def join_parts(parts: list[StepRecord]) -> StepRecord:
    """One record from a step's main part and whatever came after it."""
    if len(parts) == 1:
        return parts[0]
    reports = {}
    blocks: dict[int, list[Array]] = {}
    # Parts that follow are taken first. So a rank's own report wins, and its rows come first.
    for part in sorted(parts, key=lambda part: part.part != "follow"):
        by_rank = np.split(part.rows, np.cumsum(part.counts)[:-1])
        for report, block in zip(part.reports, by_rank, strict=True):
            reports[report.rank] = report
            blocks.setdefault(report.rank, []).insert(0, block)
    ranks = sorted(reports)
    return StepRecord(
        key=parts[0].key,
        time=parts[0].time,
        world=parts[0].world,
        reports=[reports[rank] for rank in ranks],
        counts=np.array([sum(map(len, blocks[rank])) for rank in ranks]),
        rows=np.concatenate([R.no_rows(), *(block for rank in ranks for block in blocks[rank])]),
    )
