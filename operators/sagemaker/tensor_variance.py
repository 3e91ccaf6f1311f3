"""The `tensor_variance` rule: checks tensors' variance against the user's bounds."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from math import inf

from smdebug_stream import Alert, Step

from .._choosing_tensors import TensorSelectingRule
from .._wording import and_more


@dataclass(kw_only=True)
class TensorVariance(TensorSelectingRule):
    """The variance of a chosen tensor, by default a layer's output, is out of bounds.

    Set one bound or both.
    """

    max_threshold: float | None = None
    min_threshold: float | None = None

    def on_step(self, step: Step) -> Iterator[Alert]:
        stats = self.selected(step, "outputs/*").across_ranks()
        if not stats.names.size or (self.max_threshold is None and self.min_threshold is None):
            self.abstain("no bound is set" if stats.names.size else "no such tensors")
            return
        variance = stats.std**2
        low = self.min_threshold or 0
        high = inf if self.max_threshold is None else self.max_threshold
        outside = (stats.count > 1) & ((variance < low) | (variance > high))
        if outside.any():
            names = stats.names[outside]
            value = variance[outside][0]
            side = "high" if value > high else "low"
            yield self.alert(
                step,
                f"the variance of {and_more(names)} is too {side} at step {step.step}\n"
                f"it is {value:.3g}",
                key=step.mode,
                tensor=names[0],
            )
