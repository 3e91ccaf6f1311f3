"""The `poor_weight_initialization` rule: finds weights that start at a wrong scale."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from math import inf
from typing import NamedTuple

import numpy as np

from smdebug_stream import Alert, Step

from .._built_in import BuiltIn
from .._choosing_tensors import by_regex, chosen
from .._steps import mean_loss

ACTIVATIONS = ("ReLU", "Tanh", "Sigmoid", "GELU", "SiLU")
SIGMAS_IN_RANGE = 3.29
"""From the 5th to the 95th percentile of a normal distribution."""


class Sign(NamedTuple):
    """One symptom of poor initialisation: its numbers, and the tensor that shows it."""

    numbers: str
    tensor: str


@dataclass(kw_only=True)
class PoorWeightInitialization(BuiltIn):
    """Signs in the first steps that the weights start at a wrong scale.

    Variance is compared between the outputs of successive activation layers, as their inputs are
    not recorded. A gradient's range from the 5th to the 95th percentile is taken as 3.29 standard
    deviations, and all of the matrices' must be narrow. The loss counts as not falling if it rises
    on `patience` steps in a row.
    """

    activation_inputs_regex: str = ""
    """Further layers to compare, beside those of the types ReLU, Tanh, Sigmoid, GELU and SiLU."""
    threshold: float = 10.0
    """The largest ratio of two layers' variances."""
    distribution_range: float = 0.001
    patience: int = 5
    steps: int = 10
    """How many of the first steps are looked at."""
    losses: list[float] = field(default_factory=list, init=False)

    def __post_init__(self) -> None:
        self.require(
            threshold=(1, inf), distribution_range=(0, inf), patience=(1, inf), steps=(1, inf)
        )
        regex = self.activation_inputs_regex.replace("_input", "_output")
        self._layers = by_regex("outputs/*", regex, layer_types=ACTIVATIONS)

    def on_step(self, step: Step) -> Iterator[Alert]:
        if step.mode != "train" or step.step >= self.steps:
            self.abstain("")
            return
        if (loss := mean_loss(step)) is not None:
            self.losses.append(loss)
        elif not step.select("outputs/*", "gradients/*").names.size:
            self.abstain("no such tensors")
        if sign := self._variance(step) or self._gradients(step) or self._loss():
            yield self.alert(
                step,
                f"the weights seem poorly initialised, as of step {step.step}\n{sign.numbers}\n"
                "Use He's or Glorot's initialisation, or add normalisation.",
                key="start",
                tensor=sign.tensor,
            )

    def _variance(self, step: Step) -> Sign | None:
        outputs = step.select("outputs/*")
        layers = chosen(outputs, [self._layers])
        variances = zip(outputs.names[layers], outputs.across_ranks().std[layers] ** 2, strict=True)
        for (earlier, before), (later, after) in pairwise(variances):
            if max(before, after) > self.threshold * min(before, after):
                numbers = f"the variance is {before:.3g} in {earlier}, {after:.3g} in {later}"
                return Sign(numbers, later)
        return None

    def _gradients(self, step: Step) -> Sign | None:
        gradients = step.select("gradients/*")
        matrices = [len(gradients.info(name).shape) > 1 for name in gradients.names]
        if not any(matrices):
            return None
        widest = SIGMAS_IN_RANGE * gradients.across_ranks().std[matrices].max()
        if widest < self.distribution_range:
            numbers = f"no matrix's gradients span more than {widest:.3g}"
            return Sign(numbers, gradients.names[matrices][0])
        return None

    def _loss(self) -> Sign | None:
        recent = self.losses[-self.patience - 1 :]
        if len(recent) > self.patience and (np.diff(recent) >= 0).all():
            numbers = f"the loss has gone from {recent[0]:.4g} to {recent[-1]:.4g} without falling"
            return Sign(numbers, "losses/loss")
        return None
