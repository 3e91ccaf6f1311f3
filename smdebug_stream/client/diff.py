"""Finds where two runs first differ, and why. Only one step of each is in memory at a time."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..errors import Error
from ..events.one_line import on_one_line, with_names_on_one_line
from ..events.ranks import from_label, in_words
from ..events.rows import Array
from ..events.stats import Stats
from ..events.step import Step
from ..store.run import Run

_CAUSES = {
    "weights": "optimizer",
    "inputs": "inputs",
    "outputs": "forward",
    "losses": "forward",
    "local_gradients": "backward",
    "gradients": "exchange",
}
"""The cause to report for each collection, in the order in which a step computes them."""
_ADVICE = {
    "weights": "They began unlike. Compare the seed, the initialisation and the checkpoint.",
    "optimizer": "All was alike up to the last update. Compare the optimizer, rate and clipping.",
    "inputs": "The weights were alike. Compare the data, its order and its augmentation.",
    "forward": "Weights and inputs were alike. Compare that code, its precision and randomness.",
    "backward": "The forward pass was alike. Compare the way back from the loss, and any hooks.",
    "exchange": "Each rank's own gradients were alike. Compare the exchange and its compression.",
}
ROUNDING = 1e-12
"""Smaller errors are ignored, since two kernels may add up the same values in another order."""
MAX_GROWING = 3
MIN_GROWTH = 2
Source = Run | str | os.PathLike[str] | Iterable[Step]


@dataclass(frozen=True, kw_only=True)
class Difference:
    """The first step and tensor at which two runs differ, and the likely cause."""

    step: int
    ranks: tuple[int, ...]
    """Empty if the runs have different numbers of ranks."""
    tensor: str
    cause: str
    """`weights` (from the start), `inputs`, `forward`, `backward`, `exchange` or `optimizer`."""
    error: float
    """The largest change in its statistics, over its root mean square. 0 if only bits moved."""
    growth: tuple[tuple[str, float], ...] = ()
    """With a tolerance: the layers in which the error grows most, each with its factor."""
    unshared: str = ""
    """If one run has weights that the other lacks, a phrase that names them."""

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
        names = [self.tensor, *(name for name, _ in self.growth)]
        return with_names_on_one_line(f"{verdict}\n{numbers}\n{advice}", names)


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """The result of `diff`: how many steps were compared, and the first difference, if any."""

    steps: int
    """How many common steps were compared, including the one that differs."""
    difference: Difference | None

    @property
    def same(self) -> bool:
        return self.difference is None


def diff(a: Source, b: Source, *, tolerance: float | None = None) -> Comparison:
    """Find where two runs first differ. Each is a `Run`, its location, or training steps in order.

    They must be the same to the bit, or else within `tolerance` of each tensor's size. It raises
    `Error` if they can't be compared.
    """
    if tolerance is not None and not 0 <= tolerance < math.inf:
        raise Error(f"the tolerance must be 0 or more, such as 1e-4, not {tolerance}")
    compared = 0
    had_same_weights = False
    for one, other in _in_pairs(_steps_of(a), _steps_of(b)):
        shared = {name for name in _CAUSES if _shares_tensors(one, other, name)}
        has_weights = all(len(step.select("weights/*").names) for step in (one, other))
        if has_weights and "weights" not in shared:
            raise Error(
                f"the runs have no weight in common at step {one.step}: they are of other models,"
                " or their layers have been renamed"
            )
        compared += bool(shared)
        if difference := _first_difference(one, other, tolerance, not had_same_weights):
            return Comparison(steps=compared, difference=difference)
        had_same_weights |= "weights" in shared
    if not compared:
        raise Error("the runs have no training step in common, or no tensor in any such step")
    return Comparison(steps=compared, difference=None)


def _steps_of(source: Source) -> Iterator[Step]:
    if isinstance(source, str | os.PathLike):
        source = Run(source)
    return source.history() if isinstance(source, Run) else iter(source)


def _in_pairs(a: Iterator[Step], b: Iterator[Step]) -> Iterator[tuple[Step, Step]]:
    other = next(b, None)
    for one in a:
        while other is not None and other.step < one.step:
            other = next(b, None)
        if other is None:
            return
        if other.step == one.step:
            yield one, other


class _TensorErrors(NamedTuple):
    """How much each tensor that two steps share differs, as [rank, tensor] arrays."""

    names: Array
    sizes: Array
    order: Array
    has_other_bits: Array


def _first_difference(
    a: Step, b: Step, tolerance: float | None, is_first: bool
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
    ranks = np.intersect1d(a.ranks, b.ranks)
    for collection, cause in _CAUSES.items():
        if is_merged and collection == "local_gradients":
            continue
        errors = _errors(a, b, collection, None if is_merged else ranks)
        differs = errors.sizes > (ROUNDING if tolerance is None else tolerance)
        if tolerance is None:
            differs |= errors.has_other_bits
        if not differs.any():
            continue
        row, column = np.unravel_index(
            np.where(differs, errors.order, np.inf).argmin(), differs.shape
        )
        tensor = str(errors.names[column])
        if collection == "weights" and is_first:
            cause = "weights"
        if collection == "gradients" and (
            is_merged or len(ranks) == 1 or f"local_{tensor}" not in a
        ):
            cause = "backward"
        blamed = () if is_merged else tuple(ranks[differs[:, column]].tolist())
        growth = () if tolerance is None else _growth(a, b, None if is_merged else ranks)
        size = float(errors.sizes[row, column])
        return Difference(
            step=a.step,
            ranks=blamed,
            tensor=tensor,
            cause=cause,
            error=size,
            growth=growth,
            unshared=_unshared_weights(a, b),
        )
    return None


def _shares_tensors(a: Step, b: Step, collection: str) -> bool:
    return not set(a.select(f"{collection}/*").names).isdisjoint(b.select(f"{collection}/*").names)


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
    first, second = (step.select("weights/*").names.tolist() for step in (a, b))
    if a.missing or b.missing or not first or not second:
        return ""
    phrases = []
    for which, own, others in ("first", first, set(second)), ("second", second, set(first)):
        if names := [name for name in own if name not in others]:
            more = f" and {len(names) - 1} more" if len(names) > 1 else ""
            phrases.append(f"only the {which} has {on_one_line(names[0])}{more}")
    return "; ".join(phrases)


def _errors(a: Step, b: Step, collection: str, ranks: Array | None) -> _TensorErrors:
    """Compare a collection on these ranks. With no `ranks`, merge each step's ranks first."""
    sides = [step.select(f"{collection}/*") for step in (a, b)]
    columns_of_b = {name: column for column, name in enumerate(sides[1].names)}
    shared = [column for column, name in enumerate(sides[0].names) if name in columns_of_b]
    names = sides[0].names[shared]
    columns = shared, [columns_of_b[name] for name in names]
    is_single = (sides[0].count[:, shared] <= 1).all(axis=0)
    if ranks is None:
        sides = [side.across_ranks() for side in sides]

    def of(side: int, field: str) -> Array:
        values = getattr(sides[side], field)
        chosen = values[None] if ranks is None else values[np.isin(sides[side].ranks, ranks)]
        return np.asarray(chosen[:, columns[side]])

    with np.errstate(all="ignore"):
        scales = [of(side, "l2") / np.sqrt(of(side, "count")) for side in (0, 1)]
        changes = [np.abs(of(0, field) - of(1, field)) for field in ("mean", "abs_mean", "std")]
        if ranks is None:  # the ranks' losses spread as their batches are cut
            changes[1:] = [np.where(is_single, 0, change) for change in changes[1:]]
        sizes = np.nan_to_num(np.fmax.reduce(changes) / np.fmax(*scales), posinf=np.inf)
    for field in ("nan_count", "inf_count"):
        sizes[(of(0, field) > 0) != (of(1, field) > 0)] = np.inf
    if ranks is not None:
        sizes[of(0, "count") != of(1, "count")] = np.inf
    is_in_both = (of(0, "count") > 0) & (of(1, "count") > 0)
    fingerprints = of(0, "fingerprint"), of(1, "fingerprint")
    has_other_bits = (
        (fingerprints[0] != fingerprints[1]) & (fingerprints[0] != 0) & (fingerprints[1] != 0)
    )
    for field in ("min", "max"):
        has_other_bits |= (of(0, field) < of(1, field)) | (of(0, field) > of(1, field))
    return _TensorErrors(
        names, np.where(is_in_both, sizes, 0), of(0, "order"), has_other_bits & is_in_both
    )


def _growth(a: Step, b: Step, ranks: Array | None) -> tuple[tuple[str, float], ...]:
    """The layers whose error is largest relative to that of all layers before them."""
    errors = _errors(a, b, "outputs", ranks)
    if not errors.sizes.size:
        return ()
    in_order = np.argsort(errors.order.max(axis=0))
    sizes = errors.sizes.max(axis=0)[in_order]
    floor = max(_errors(a, b, "weights", ranks).sizes.max(initial=0), float(np.finfo("f4").eps))
    with np.errstate(invalid="ignore"):
        factors = np.nan_to_num(sizes / np.maximum.accumulate([floor, *sizes[:-1]]), posinf=0)
    largest = [each for each in np.argsort(-factors)[:MAX_GROWING] if factors[each] >= MIN_GROWTH]
    return tuple((str(errors.names[in_order[each]]), float(factors[each])) for each in largest)
