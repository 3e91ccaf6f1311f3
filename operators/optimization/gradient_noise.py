"""The `gradient_noise` rule: estimates the gradient noise scale, a guide to the batch size."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from smdebug_stream import Metric, Stats, Step

from .._built_in import BuiltIn, parameter
from .._rotation import TensorTable, is_uneven, period_of

ROUNDING = 0.02
"""What an exchange in half precision may do to the sum of a gradient, as a share of its size."""
NOISE, SIGNAL, READ_AT = range(3)


@dataclass(kw_only=True)
class GradientNoise(BuiltIn):
    """Measures the gradient noise scale, past which larger batches gain little. It never alerts.

    It is the "simple noise scale" of McCandlish et al. (2018), from the squared norms of the ranks'
    own gradients and of their average. It assumes equal batches. It passes over steps whose
    exchange gave neither the average nor the sum, as Adasum's doesn't.

    Example:
        >>> from smdebug_stream.testing import make_step, run_rules
        >>> tensors = {"local_gradients/w": [1.0, 3.0], "gradients/w": [2.0, 2.0]}
        >>> steps = [make_step(i, tensors, samples=30) for i in range(10)]
        >>> [metric] = run_rules(GradientNoise(), steps, metrics=True)
        >>> round(metric.value)
        20
    """

    on_by_default = True
    takes_digests = True

    smoothing: float = parameter(0.95, at_least=0, at_most=0.9999)
    """The weight of the past in the moving averages."""
    every: int = parameter(10, at_least=1)
    """Steps between values."""

    averages: TensorTable = field(default_factory=lambda: TensorTable.empty(3), init=False)
    """For each weight: the variance of one sample's gradient, summed over its entries, the squared
    norm of its true gradient, and the count of steps when it was last read."""
    steps: int = field(default=0, init=False)

    def on_step(self, step: Step) -> Iterator[Metric]:
        if step.mode != "train" or step.missing:
            self.abstain("")
            return
        local = step.select("local_gradients/*")
        reduced = step.select("gradients/*")
        has_both = local.names.size and reduced.names.size
        if not step.data_groups or not has_both:
            self.abstain("no local gradients in a data-parallel group")
            return
        if step.skipped or local.non_finite.any() or reduced.non_finite.any():
            return
        group = step.data_groups[0]
        ranks = len(group)
        if not reduced.has("shards", "")[reduced.present].all() and ranks == step.world_size:
            reduced = reduced.across_ranks()
        columns = {name: column for column, name in enumerate(reduced.names)}
        partners = np.array([columns.get(name.removeprefix("local_"), -1) for name in local.names])
        if is_uneven(step, "gradients"):
            is_on_all = np.asarray(step.select("gradients/*").present[group].all(axis=0))
            partners[~is_on_all[partners]] = -1
        is_paired = partners >= 0
        pairs = np.flatnonzero(is_paired), partners[is_paired]
        factor = _exchange_factor(reduced, local, group, pairs)
        if factor is None:
            self.abstain("the exchange is no average")
            return
        batch = float(step.samples[group].mean()) or 1.0
        of_one = _squared_norms(local, group)[pairs[0]]
        of_all = _squared_norms(reduced, group)[pairs[1]] / factor**2
        self.steps += 1
        now = np.array([batch * (of_one - of_all) * ranks, ranks * of_all - of_one]) / (ranks - 1)
        self._smooth(local.names[is_paired], now, period_of(step, "gradients") == 1)
        if (step.step + 1) % self.every == 0:
            noise, signal = self.averages.values[:READ_AT].sum(axis=1)
            if signal > 0 and noise >= 0:
                yield self.metric(step, "gradient_noise", noise / signal)

    def _smooth(self, names: np.ndarray, now: np.ndarray, is_whole: bool) -> None:
        """Update the moving averages. A reading stands for all steps since the last one."""
        columns = self.averages.columns(names, is_whole)
        values = self.averages.values
        past = self.smoothing ** (self.steps - values[READ_AT, columns])
        values[:READ_AT, columns] = past * values[:READ_AT, columns] + (1 - past) * now
        values[READ_AT, columns] = self.steps


def _exchange_factor(
    reduced: Stats, local: Stats, group: np.ndarray, pairs: tuple[np.ndarray, np.ndarray]
) -> int | None:
    """1 if the reduced gradients are the mean of the local ones, the group's size if their sum.

    `pairs` has the columns of the same weights in `local` and in `reduced`.
    """
    own, theirs = pairs
    counts = _of_group(reduced.count, group).max(axis=0)
    if (local.count[group].max(axis=0)[own] > counts[theirs]).any():
        return None  # several passes' statistics were merged, which gives no norm of their sum
    expected = _sums(local)[group][:, own].sum(axis=0) / len(group)
    found = _of_group(_sums(reduced), group)[:, theirs]
    size = np.fmax(local.l2[group][:, own], 0).sum() / len(group) + np.abs(expected).sum()
    for factor in 1, len(group):
        if np.abs(found / factor - expected).sum(axis=1).max() <= ROUNDING * size:
            return factor
    return None


def _of_group(values: np.ndarray, group: np.ndarray) -> np.ndarray:
    """[rank, tensor]. Shards that have been joined stand for one rank."""
    return values[group] if values.ndim == 2 else values[None]


def _sums(gradients: Stats) -> np.ndarray:
    """Each gradient's sum, which is 0 on a rank that has not used the weight."""
    return np.where(gradients.count > 0, gradients.mean * gradients.count, 0)


def _squared_norms(gradients: Stats, group: np.ndarray) -> np.ndarray:
    """Each gradient's squared norm, averaged over the group's ranks."""
    norms = np.fmax(_of_group(gradients.l2, group), 0)
    return np.asarray((norms**2).sum(axis=0) / len(norms))
