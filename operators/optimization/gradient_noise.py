"""The `gradient_noise` rule: estimates the gradient noise scale, a guide to the batch size."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from smdebug_stream import Metric, Stats, Step

from .._built_in import BuiltIn, parameter

ROUNDING = 0.02
"""What an exchange in half precision may do to the sum of a gradient, as a share of its size."""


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

    noise: float = field(default=0.0, init=False)
    """The variance of one sample's gradient, summed over its entries."""
    signal: float = field(default=0.0, init=False)
    """The squared norm of the true gradient."""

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
        factors = (each for each in (1, ranks) if _is_average_times(each, reduced, local, group))
        factor = next(factors, None)
        if factor is None:
            self.abstain("the exchange is no average")
            return
        batch = float(step.samples[group].mean()) or 1.0
        of_one = _squared_norm(local, group)
        of_all = _squared_norm(reduced, group) / factor**2
        self.noise = self._smooth(self.noise, batch * (of_one - of_all) * ranks / (ranks - 1))
        self.signal = self._smooth(self.signal, (ranks * of_all - of_one) / (ranks - 1))
        is_due = (step.step + 1) % self.every == 0
        if is_due and self.signal > 0 and self.noise >= 0:
            yield self.metric(step, "gradient_noise", self.noise / self.signal)

    def _smooth(self, average: float, value: float) -> float:
        return self.smoothing * average + (1 - self.smoothing) * value


def _is_average_times(factor: int, reduced: Stats, local: Stats, group: np.ndarray) -> bool:
    """Whether the reduced gradients' sums are `factor` times the mean of the local ones'."""
    names = {name: column for column, name in enumerate(reduced.names)}
    columns = [names.get(name.removeprefix("local_"), -1) for name in local.names]
    paired = np.array(columns) >= 0
    counts = _of_group(reduced.count, group).max(axis=0)
    if (local.count[group].max(axis=0) > counts[columns])[paired].any():
        return False  # several passes' statistics were merged, which gives no norm of their sum
    expected = _sums(local)[group].mean(axis=0)[paired]
    found = _of_group(_sums(reduced), group)[:, columns][:, paired] / factor
    size = np.nan_to_num(local.l2[group]).mean(axis=0)[paired] + np.abs(expected)
    return bool(np.abs(found - expected).sum(axis=1).max() <= ROUNDING * size.sum())


def _of_group(values: np.ndarray, group: np.ndarray) -> np.ndarray:
    """[rank, tensor]. Shards that have been joined stand for one rank."""
    return values[group] if values.ndim == 2 else values[None]


def _sums(gradients: Stats) -> np.ndarray:
    """Each gradient's sum, which is 0 on a rank that has not used the weight."""
    return np.asarray(np.nan_to_num(gradients.mean * gradients.count))


def _squared_norm(gradients: Stats, group: np.ndarray) -> float:
    """The squared norm of all gradients together, averaged over the group's ranks."""
    return float(np.nansum(_of_group(gradients.l2, group) ** 2, axis=1).mean())
