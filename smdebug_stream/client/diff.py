"""Finds where two runs first differ, and why.

Comparing a pair of `Step`s takes about a millisecond. So stored runs are first compared a batch of
steps at a time, by the same arithmetic, and only the steps that stand out become `Step`s.
"""

from __future__ import annotations

import math
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import NamedTuple

import numpy as np

from ..errors import Error
from ..events.one_line import on_one_line, with_names_on_one_line
from ..events.ranks import from_label, in_words
from ..events.rows import Array
from ..events.stats import Stats
from ..events.step import Step, catalog_of, longest_period
from ..store.attempts import AttemptRange, join_attempts
from ..store.inspection import Inspection
from ..store.run import Run
from ..store.step_batch import StepBatch, step_numbers
from . import rotation

_CAUSES = {
    "weights": "optimizer",
    "inputs": "inputs",
    "outputs": "forward",
    "losses": "forward",
    "local_gradients": "backward",
    "gradients": "exchange",
    "scalars": "rewards",
}
"""The cause to report for each collection, in the order in which a step computes them."""
_REWARDS = ("reward", "rewards", "reward[s_/]*", "return", "score/*", "kl", "entropy")
"""How the names of the logged metrics that are compared end. Others may be times or rates."""
_PATTERNS = (
    *(f"{collection}/*" for collection in _CAUSES if collection != "scalars"),
    *(f"scalars*[/_]{name}" for name in _REWARDS),
)
_TIMES = re.compile(r"^scalars/.*(tim(e|ing)|sec|perf|latency)", re.I)
_ADVICE = {
    "weights": "They began unlike. Compare the seed, the initialisation and the checkpoint.",
    "optimizer": "All was alike up to the last update. Compare the optimizer, rate and clipping.",
    "inputs": "The weights were alike. Compare the data, its order and its augmentation.",
    "forward": "Weights and inputs were alike. Compare that code, its precision and randomness.",
    "backward": "The forward pass was alike. Compare the way back from the loss, and any hooks.",
    "exchange": "Each rank's own gradients were alike. Compare the exchange and its compression.",
    "rewards": "The model's tensors were alike. Compare the grader, and the sampling and its seed.",
}
ROUNDING = 1e-12
"""Smaller errors are ignored, since two kernels may add up the same values in another order."""
MAX_GROWING = 3
MIN_GROWTH = 2
BATCH_ROWS = 150_000
"""About how many rows of statistics are read from each run at a time."""
BATCH_GROWTH = 8
"""Batches begin with one step, since runs often differ early, and grow by at most this factor."""
Source = Run | str | os.PathLike[str] | Iterable[Step]
_Pairs = Iterator["_Pair"]


class _Pair(NamedTuple):
    """Two runs' steps of one number."""

    one: Step
    other: Step
    skipped: int
    """How many equal steps were passed over since the last pair."""
    period: int
    """The longest rotation of either run, in this step and those."""


@dataclass(frozen=True, kw_only=True)
class Difference:
    """The first step and tensor at which two runs differ, and the likely cause."""

    step: int
    ranks: tuple[int, ...]
    """Empty if the runs have different numbers of ranks."""
    tensor: str
    cause: str
    """`weights` (from the start), `inputs`, `forward`, `backward`, `exchange` or `optimizer`.

    It is `rewards` if only a logged reward, KL or entropy differs.
    """
    error: float
    """The largest change in its statistics, over its root mean square. 0 if only bits moved."""
    growth: tuple[tuple[str, float], ...] = ()
    """With a tolerance: the layers in which the error grows most, each with its factor."""
    unshared: str = ""
    """If one run has weights that the other lacks, a phrase that names them."""
    every: int = 1
    """Above 1, tensors were read in rotation, so it may have begun that many steps earlier."""

    @property
    def message(self) -> str:
        """The verdict, the numbers, and what to try, a line each."""
        where = f" on {in_words(self.ranks)}" if self.ranks else ""
        verdict = f"the runs part at step {self.step}{where}, in {self.tensor} ({self.cause})"
        numbers = f"its statistics differ by {self.error:.2g} of its size"
        if self.error <= ROUNDING:
            numbers = "its bits differ, though its sums are alike"
        elif np.isinf(self.error):
            numbers = "it has another number of values, or of NaNs or infinities"
        if self.growth:
            layers = [f"{name} ({factor:,.0f} times)" for name, factor in self.growth]
            numbers += f"; the error grows most in {', '.join(layers)}"
        advice = _ADVICE[self.cause]
        if self.unshared and self.cause in ("weights", "forward"):
            advice = f"They may be of other models: {self.unshared}."
        elif self.every > 1 and self.cause not in ("inputs", "rewards"):
            advice = (
                f"Some tensors were read only every {self.every} steps, so it may have begun in "
                f"another, from step {max(self.step - self.every, 0)} on. "
                "To tell, run both with capture.every = 1."
            )
        names = [self.tensor, *(name for name, _ in self.growth)]
        return with_names_on_one_line(f"{verdict}\n{numbers}\n{advice}", names)


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """The result of `diff`: how many steps were compared, and the first difference, if any."""

    steps: int
    """How many common steps were compared, including the one that differs."""
    difference: Difference | None
    every: int = 1
    """The most steps between two comparisons of a tensor. Above 1, some were read in rotation."""

    @property
    def same(self) -> bool:
        return self.difference is None


def diff(a: Source, b: Source, *, tolerance: float | None = None) -> Comparison:
    """Find where two runs first differ. Each is a `Run`, its location, or training steps in order.

    They must be the same to the bit, or else within `tolerance` of each tensor's size. It raises
    `Error` if they can't be compared. Of several roles it takes the main one: see `Run.of_role`.
    """
    if tolerance is not None and not 0 <= tolerance < math.inf:
        raise Error(f"the tolerance must be 0 or more, such as 1e-4, not {tolerance}")
    compared, every, latest = 0, 1, 1
    had_same_weights = False
    for one, other, skipped, period in _pairs(a, b, tolerance):
        shared = _SharedTensors(one.stats, other.stats)
        shares_weights = "weights" in shared.collections
        if not shares_weights and _weight_names(one) and _weight_names(other):
            if _all_weight_names(other).isdisjoint(_weight_names(one)):
                raise Error(
                    f"the runs have no weight in common at step {one.step}: they are of other"
                    " models, or their layers have been renamed"
                )
        compared += skipped + bool(len(shared.names))
        every = max(every, period)
        if difference := _first_difference(one, other, shared, tolerance, not had_same_weights):
            difference = replace(difference, every=max(period, latest))
            return Comparison(steps=compared, difference=difference, every=every)
        had_same_weights |= shares_weights
        latest = period
    if not compared:
        raise Error("the runs have no training step in common, or no tensor in any such step")
    return Comparison(steps=compared, difference=None, every=every)


def _pairs(a: Source, b: Source, tolerance: float | None) -> _Pairs:
    one, other = _opened(a), _opened(b)
    if isinstance(one, Inspection) and isinstance(other, Inspection):
        return _suspect_pairs(one, other, tolerance)
    return _all_pairs(*(each.history() if isinstance(each, Run) else each for each in (one, other)))


def _opened(source: Source) -> Inspection | Iterator[Step]:
    if isinstance(source, Inspection):
        return source.of_role()
    if isinstance(source, Run):
        return Inspection(source.location).of_role(source.role)
    return Inspection(source).of_role() if isinstance(source, str | os.PathLike) else iter(source)


def _all_pairs(a: Iterator[Step], b: Iterator[Step]) -> _Pairs:
    other = next(b, None)
    for one in a:
        while other is not None and other.step < one.step:
            other = next(b, None)
        if other is None:
            return
        if other.step == one.step:
            yield _Pair(one, other, 0, max(longest_period(one), longest_period(other)))


def _suspect_pairs(a: Inspection, b: Inspection, tolerance: float | None) -> _Pairs:
    """The common steps that need a close look, and the last of each batch, to complete the count.

    The first step with each structure is among them, since other models raise an error there.
    """
    for one, other, periods in _batches(a, b):
        shared = _SharedTensors(one.stats, other.stats)
        is_merged = one.world_sizes != other.world_sizes
        is_suspect = np.zeros(len(is_merged), bool)
        for merge in np.unique(is_merged):
            differs = shared.errors(merge).exceed(tolerance).any(axis=(0, 2))
            is_suspect |= differs & (is_merged == merge)

        is_finished = ~(one.is_unfinished | other.is_unfinished)
        finished = np.flatnonzero(is_finished)
        structures = np.hstack([one.structure("weights/*"), other.structure("weights/*")])
        whole = finished[periods[finished] == 1]  # each turn of a rotation has another structure
        first_with = {structures[index].tobytes(): index for index in whole[::-1]}
        is_suspect[[*first_with.values(), *finished[:1], *finished[-1:]]] = True

        is_skipped = is_finished & ~is_suspect & shared.is_in_both().any(axis=1)
        suspects = np.flatnonzero(is_suspect & is_finished)
        skipped = np.diff(is_skipped.cumsum()[suspects], prepend=0)
        for index, count in zip(suspects.tolist(), skipped.tolist(), strict=True):
            period = int(periods[max(index - count, 0) : index + 1].max())
            yield _Pair(one.step(index), other.step(index), count, period)


def _batches(a: Inspection, b: Inspection) -> Iterator[tuple[StepBatch, StepBatch, Array]]:
    """Read the steps that both runs' histories have, in order, with each one's longest period."""
    attempts = (
        [(attempt, step_numbers(run.snapshot, attempt)) for attempt in join_attempts(run.table)]
        for run in (a, b)
    )
    size = 1
    for (of_a, numbers_a), (of_b, numbers_b) in product(*attempts):
        left = np.intersect1d(numbers_a, numbers_b)
        periods = np.maximum(_periods(a, of_a, left), _periods(b, of_b, left))
        while len(left):
            numbers, left = left[:size], left[size:]
            batches = StepBatch(a.snapshot, of_a, numbers), StepBatch(b.snapshot, of_b, numbers)
            yield *batches, periods[:size]
            periods = periods[size:]
            rows = max(1, *(batch.stats.order.size for batch in batches))
            size = max(1, min(len(numbers) * BATCH_GROWTH, len(numbers) * BATCH_ROWS // rows))


def _periods(run: Inspection, attempt: AttemptRange, numbers: Array) -> Array:
    """The longest period of a rotation at each of these steps of the run's history."""
    longest = np.ones(len(numbers), np.int64)
    for collection in "outputs", "weights":
        steps, periods = rotation.periods(run, collection, attempt.attempt)
        _, ours, theirs = np.intersect1d(numbers, steps + attempt.shift, return_indices=True)
        longest[ours] = np.maximum(longest[ours], periods[theirs])
    return longest


class _Errors(NamedTuple):
    """How much each shared tensor differs, as `[rank, tensor]` or `[rank, step, tensor]` arrays."""

    sizes: Array
    has_other_bits: Array
    order: Array

    def exceed(self, tolerance: float | None) -> Array:
        if tolerance is None:
            return np.asarray((self.sizes > ROUNDING) | self.has_other_bits)
        return self.sizes > tolerance


class _SharedTensors:
    """The tensors that two steps, or two batches of steps, both have."""

    def __init__(self, a: Stats, b: Stats) -> None:
        self._sides = a.select(*_PATTERNS), b.select(*_PATTERNS)
        places = [{name: at for at, name in enumerate(side.names)} for side in self._sides]
        self.names = [name for name in places[0] if name in places[1] and not _TIMES.match(name)]
        self.collections = np.array([name.partition("/")[0] for name in self.names], object)
        self.ranks = np.intersect1d(a.ranks, b.ranks)
        self._columns = [[own[name] for name in self.names] for own in places]

    def is_in_both(self) -> Array:
        """By step and tensor, whether each run has it on some rank."""
        first, second = (
            side.present[..., columns].any(axis=0)
            for side, columns in zip(self._sides, self._columns, strict=True)
        )
        return np.asarray(first & second)

    def errors(self, merge: bool) -> _Errors:
        """Compare the ranks that both have. With `merge`, compare each run's ranks as one."""
        sides = [side.across_ranks() if merge else side for side in self._sides]
        ranks = [None if merge else np.isin(side.ranks, self.ranks) for side in sides]

        def both(field: str) -> Array:
            """A statistic of the first run and of the second, stacked."""
            chosen = zip(sides, ranks, self._columns, strict=True)
            return np.stack([getattr(side, field)[own][..., at] for side, own, at in chosen])

        counts = both("count")
        with np.errstate(all="ignore"):
            changes = [np.abs(np.subtract(*both(field))) for field in ("mean", "abs_mean", "std")]
            if merge:  # how far the ranks' losses spread depends on how their batches are cut
                is_single = (self._sides[0].count[..., self._columns[0]] <= 1).all(axis=0)
                changes[1:] = [np.where(is_single, 0, change) for change in changes[1:]]
            scale = np.fmax(*(both("l2") / np.sqrt(counts)))
            sizes = np.nan_to_num(np.fmax.reduce(changes) / scale, posinf=np.inf)
        for field in ("nan_count", "inf_count"):
            sizes[np.not_equal(*(both(field) > 0))] = np.inf
        is_compared = (counts > 0).all(axis=0)
        if merge:
            is_compared &= ~np.isin(self.collections, ("local_gradients", "scalars"))
        else:
            sizes[np.not_equal(*counts)] = np.inf

        fingerprints = both("fingerprint")
        has_other_bits = np.not_equal(*fingerprints) & fingerprints.all(axis=0)
        for first, second in both("min"), both("max"):
            has_other_bits |= (first < second) | (first > second)
        order = both("order")[0]
        return _Errors(np.where(is_compared, sizes, 0), has_other_bits & is_compared, order)


def _first_difference(
    a: Step, b: Step, shared: _SharedTensors, tolerance: float | None, is_first: bool
) -> Difference | None:
    """Find the first tensor, in execution order, that differs between two steps.

    `is_first` says that no earlier weights are known to have been the same.
    """
    _require_same_shapes(a, b)
    is_merged = a.world_size != b.world_size
    if is_merged and tolerance is None and (unshared := _unshared_weights(a, b)):
        raise Error(f"the runs seem to be of other models: {unshared}")
    if is_merged and tolerance is None:
        raise Error(
            f"the runs have {a.world_size} and {b.world_size} ranks, so they can't be the same to"
            " the bit; give a tolerance, such as 1e-4"
        )
    if is_merged and (a.missing or b.missing):
        return None
    errors = shared.errors(is_merged)
    differs = errors.exceed(tolerance)
    differing = set(shared.collections[differs.any(axis=0)])
    collection = next((each for each in _CAUSES if each in differing), None)
    if collection is None:
        return None
    order = np.where(differs & (shared.collections == collection), errors.order, np.inf)
    row, column = np.unravel_index(order.argmin(), order.shape)
    tensor, cause = str(shared.names[column]), _CAUSES[collection]
    if collection == "weights" and is_first:
        cause = "weights"
    if collection == "gradients" and (
        is_merged or len(shared.ranks) == 1 or f"local_{tensor}" not in a
    ):
        cause = "backward"
    return Difference(
        step=a.step,
        ranks=() if is_merged else tuple(shared.ranks[differs[:, column]].tolist()),
        tensor=tensor,
        cause=cause,
        error=float(errors.sizes[row, column]),
        growth=() if tolerance is None else _growth(shared, errors),
        unshared=_unshared_weights(a, b),
    )


def _growth(shared: _SharedTensors, errors: _Errors) -> tuple[tuple[str, float], ...]:
    """The layers whose error is largest relative to that of all layers before them."""
    outputs = np.flatnonzero(shared.collections == "outputs")
    outputs = outputs[np.argsort(errors.order.max(axis=0)[outputs])]
    worst = errors.sizes.max(axis=0)
    sizes = worst[outputs]
    floor = worst[shared.collections == "weights"].max(initial=np.finfo(np.float32).eps)
    with np.errstate(invalid="ignore"):
        factors = np.nan_to_num(sizes / np.maximum.accumulate([floor, *sizes[:-1]]), posinf=0)
    largest = [each for each in np.argsort(-factors)[:MAX_GROWING] if factors[each] >= MIN_GROWTH]
    return tuple((str(shared.names[outputs[each]]), float(factors[each])) for each in largest)


def _require_same_shapes(a: Step, b: Step) -> None:
    """Raises `Error` if the steps have weights of the same name and different shapes."""
    if a.missing or b.missing:
        return
    one, other = a.select("weights/*"), b.select("weights/*")
    for name in one.names:
        if name in other and (mismatch := _shape_mismatch(one, other, name)):
            raise Error(f"the runs are of other models: {on_one_line(name)} has {mismatch}")


def _shape_mismatch(one: Stats, other: Stats, name: str) -> str:
    infos = one.info(name), other.info(name)
    if any(info.shards and info.shards == info.replicas for info in infos):
        return ""  # it may be a copy or a shard
    if any(info.shards for info in infos):
        sizes = [_whole_size(one, name), _whole_size(other, name)]
        padding = max(len(from_label(info.shards)) for info in infos)
        is_alike = abs(sizes[0] - sizes[1]) <= padding
        return "" if is_alike else "{:,} values in the first and {:,} in the second".format(*sizes)
    first, second = (tuple(info.shape) for info in infos)
    is_flattened = (math.prod(first),) == second or (math.prod(second),) == first
    # A pipeline's stages may give one name to weights of their own.
    if first == second or is_flattened or other[name].has("shape", infos[0].shape).any():
        return ""
    return f"the shape {list(first)} in the first and {list(second)} in the second"


def _whole_size(weights: Stats, name: str) -> int:
    """A weight's number of values, summed over one group of the ranks that shard it."""
    counts = weights[name].count
    shards = from_label(weights.info(name).shards)
    return int(counts[np.isin(weights.ranks, shards)].sum() if shards else counts.max())


def _unshared_weights(a: Step, b: Step) -> str:
    first, second = _weight_names(a), _weight_names(b)
    if a.missing or b.missing or not first or not second:
        return ""
    phrases = []
    for which, own, step in ("first", first, b), ("second", second, a):
        others = _all_weight_names(step)
        if names := [name for name in own if name not in others]:
            more = f" and {len(names) - 1} more" if len(names) > 1 else ""
            phrases.append(f"only the {which} has {on_one_line(names[0])}{more}")
    return "; ".join(phrases)


def _all_weight_names(step: Step) -> set[str]:
    """The weights of the step's run. The step itself may lack some that were not read or kept."""
    return {entry.name for entry in catalog_of(step) if entry.name.startswith("weights/")}


def _weight_names(step: Step) -> list[str]:
    return list(step.select("weights/*").names)
