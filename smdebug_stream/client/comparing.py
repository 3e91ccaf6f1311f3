"""The first difference between two steps, in the order of execution, and its cause."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..errors import Error
from ..events.one_line import on_one_line, with_names_on_one_line
from ..events.ranks import from_label, in_words
from ..events.rows import Array
from ..events.stats import Stats
from ..events.step import Step

CAUSES = {
    "weights": "optimizer",
    "inputs": "inputs",
    "outputs": "forward",
    "losses": "forward",
    "local_gradients": "backward",
    "gradients": "exchange",
}
"""By collection, in the order in which a step computes them."""
ADVICE = {
    "weights": "They began unlike. Compare the seed, the initialisation and the checkpoint.",
    "optimizer": "All was alike up to the last update. Compare the optimizer, rate and clipping.",
    "inputs": "The weights were alike. Compare the data, its order and its augmentation.",
    "forward": "Weights and inputs were alike. Compare that code, its precision and randomness.",
    "backward": "The forward pass was alike. Compare the way back from the loss, and any hooks.",
    "exchange": "Each rank's own gradients were alike. Compare the exchange and its compression.",
}
ROUNDING = 1e-12
"""Two kernels may add up the same values in another order."""
MAX_GROWING = 3
LEAST_GROWTH = 2


@dataclass(frozen=True, kw_only=True)
class Difference:
    """Where two runs first part."""

    step: int
    ranks: tuple[int, ...]
    """Empty if the runs have unlike numbers of ranks."""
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
        advice = ADVICE[self.cause]
        if self.unshared and self.cause in ("weights", "forward"):
            advice = f"They may be of other models: {self.unshared}."
        names = [self.tensor, *(name for name, _ in self.growth)]
        return with_names_on_one_line(f"{verdict}\n{numbers}\n{advice}", names)


class _Errors(NamedTuple):
    """Of the tensors that two steps share, as [rank, tensor]."""

    names: Array
    sizes: Array
    order: Array
    has_other_bits: Array


def first_difference(
    a: Step, b: Step, tolerance: float | None, is_first: bool
) -> Difference | None:
    """`is_first` says that no earlier weights are known to have been the same."""
    _require_like_shapes(a, b)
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
    for collection, cause in CAUSES.items():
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


def shares_tensors(a: Step, b: Step, collection: str) -> bool:
    return not set(a.select(f"{collection}/*").names).isdisjoint(b.select(f"{collection}/*").names)


def _require_like_shapes(a: Step, b: Step) -> None:
    """Raises `Error` if a weight of one name is not of one shape in both."""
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
    """Its values on one set of the ranks over which it is split."""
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


def _errors(a: Step, b: Step, collection: str, ranks: Array | None) -> _Errors:
    """With no `ranks`, each step's are merged into one."""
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
    marks = of(0, "fingerprint"), of(1, "fingerprint")
    has_other_bits = (marks[0] != marks[1]) & (marks[0] != 0) & (marks[1] != 0)
    for field in ("min", "max"):
        has_other_bits |= (of(0, field) < of(1, field)) | (of(0, field) > of(1, field))
    return _Errors(
        names, np.where(is_in_both, sizes, 0), of(0, "order"), has_other_bits & is_in_both
    )


def _growth(a: Step, b: Step, ranks: Array | None) -> tuple[tuple[str, float], ...]:
    """Each layer's error, over the largest of those before it."""
    errors = _errors(a, b, "outputs", ranks)
    if not errors.sizes.size:
        return ()
    in_order = np.argsort(errors.order.max(axis=0))
    sizes = errors.sizes.max(axis=0)[in_order]
    floor = max(_errors(a, b, "weights", ranks).sizes.max(initial=0), float(np.finfo("f4").eps))
    with np.errstate(invalid="ignore"):
        factors = np.nan_to_num(sizes / np.maximum.accumulate([floor, *sizes[:-1]]), posinf=0)
    largest = [each for each in np.argsort(-factors)[:MAX_GROWING] if factors[each] >= LEAST_GROWTH]
    return tuple((str(errors.names[in_order[each]]), float(factors[each])) for each in largest)
