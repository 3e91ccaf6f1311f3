"""Rules that check any chosen tensor: `all_zero`, `exploding_tensor` and `tensor_variance`."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from math import inf

from smdebug_stream import Alert, Step

from .._built_in import parameter
from .._choosing_tensors import TensorSelectingRule
from .._wording import and_more


@dataclass(kw_only=True)
class AllZero(TensorSelectingRule):
    """Finds a chosen tensor, by default a layer's output, that is all zeros on some rank."""

    threshold: float = parameter(100, at_least=0, at_most=100)
    """The percentage of zeros from which it is reported."""

    def on_step(self, step: Step) -> Iterator[Alert]:
        stats = self.selected(step, "outputs/*")
        if not stats.names.size:
            self.abstain("no such tensors")
            return
        is_zero = (stats.count > 0) & (100 * stats.zero_count >= self.threshold * stats.count)
        names = stats.names[is_zero.any(axis=0)]
        self.await_unread(step, step.mode, names)
        if names.size:
            ranks = step.ranks[is_zero.any(axis=1)]
            message = (
                f"{and_more(names)} is at least {self.threshold:g}% zeros "
                f"on {self.name_ranks(ranks)}, at step {step.step}"
            )
            yield self.alert(step, message, key=step.mode, ranks=ranks, tensor=names[0])


@dataclass(kw_only=True)
class ExplodingTensor(TensorSelectingRule):
    """Finds any NaN or infinity in the chosen tensors, by default the gradients.

    `non_finite` also finds the source.
    """

    only_nan: bool = False
    """Let infinities pass."""

    def on_step(self, step: Step) -> Iterator[Alert]:
        stats = self.selected(step, "gradients/*")
        if not stats.names.size:
            self.abstain("no such tensors")
            return
        bad = stats.nan_count > 0 if self.only_nan else stats.non_finite
        names = stats.names[bad.any(axis=0)]
        self.await_unread(step, step.mode, names)
        if names.size:
            ranks = step.ranks[bad.any(axis=1)]
            yield self.alert(
                step,
                f"{and_more(names)} is not finite on {self.name_ranks(ranks)}, at step {step.step}",
                key=step.mode,
                ranks=ranks,
                tensor=names[0],
                severity="critical",
            )


@dataclass(kw_only=True)
class TensorVariance(TensorSelectingRule):
    """Finds a chosen tensor, by default a layer's output, whose variance is out of bounds.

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
        names = stats.names[outside]
        self.await_unread(step, step.mode, names)
        if names.size:
            value = variance[outside][0]
            side = "high" if value > high else "low"
            yield self.alert(
                step,
                f"the variance of {and_more(names)} is too {side} at step {step.step}\n"
                f"it is {value:.3g}",
                key=step.mode,
                tensor=names[0],
            )
