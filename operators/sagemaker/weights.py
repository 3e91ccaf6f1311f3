"""Rules about the scale of weights: `poor_weight_initialization` and `weight_update_ratio`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from smdebug_stream import Alert, Need, Step

from .._built_in import BuiltIn, parameter
from .._choosing_tensors import SAMPLE, by_regex, chosen
from .._rotation import period_of
from .._steps import mean_loss, of_first_rank
from .._wording import and_more

ACTIVATIONS = ("ReLU", "Tanh", "Sigmoid", "GELU", "SiLU")
SIGMAS_IN_RANGE = 3.29
"""From the 5th to the 95th percentile of a normal distribution."""

USUAL_STEPS = 10


class Sign(NamedTuple):
    """One symptom of poor initialisation: its numbers, and the tensor that shows it."""

    numbers: str
    tensor: str


@dataclass(kw_only=True)
class PoorWeightInitialization(BuiltIn):
    """Finds signs in the first steps that the weights start at a wrong scale.

    Variance is compared between the outputs of successive activation layers, as their inputs are
    not recorded. A gradient's range from the 5th to the 95th percentile is taken as 3.29 standard
    deviations, and all of the matrices' must be narrow. The loss counts as not falling if it rises
    on `patience` steps in a row.
    """

    activation_inputs_regex: str = ""
    """Further layers to compare, beside those of the types ReLU, Tanh, Sigmoid, GELU and SiLU."""
    threshold: float = parameter(10.0, at_least=1)
    """The largest ratio of two layers' variances."""
    distribution_range: float = parameter(0.001, at_least=0)
    patience: int = parameter(5, at_least=1)
    steps: int = parameter(10, at_least=1)
    """How many of the first steps are looked at."""
    losses: list[float] = field(default_factory=list, init=False)

    def __post_init__(self) -> None:
        super().__post_init__()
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
        if period_of(step, "outputs") > 1:
            return None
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
        if not any(matrices) or period_of(step, "gradients") > 1:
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


@dataclass(kw_only=True)
class WeightUpdateRatio(BuiltIn):
    """Finds weights that move far too much, or far too little, for their size.

    The ratio is the mean absolute change over the mean absolute weight, on a fixed sample of each
    matrix.
    """

    num_steps: int | None = None
    """Steps between the two that are compared. By default 10."""
    large_threshold: float = 10
    small_threshold: float = parameter(1e-8, at_least=0, at_most="large_threshold")
    epsilon: float = parameter(1e-9, at_least=0)
    """Added to the divisor."""
    before: dict[str, np.ndarray] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._every = self.num_steps or USUAL_STEPS

    @property
    def needs(self) -> Sequence[Need]:
        return [Need("weights/*", every=self._every, mode="train", sample=SAMPLE)]

    def on_step(self, step: Step) -> Iterator[Alert]:
        # Another rule may ask for the same samples more often.
        ratios = self._ratios(step) if step.step % self._every == 0 else {}
        if not ratios:
            self.abstain("no weights to compare")
            return
        low, high = self.small_threshold, self.large_threshold
        if names := [name for name, ratio in ratios.items() if ratio < low or ratio > high]:
            ratio = ratios[names[0]]
            side = "large" if ratio > high else "small"
            yield self.alert(
                step,
                f"the updates of {and_more(names)} are too {side}, as of step {step.step}\n"
                f"it changed by {ratio:.3g} times its size\n"
                "Check the learning rate.",
                key="ratio",
                tensor=names[0],
                phase="optimizer",
            )

    def _ratios(self, step: Step) -> dict[str, float]:
        ratios = {}
        for stored, by_rank in step.tensors("samples/weights/*").items():
            name = stored.removeprefix("samples/")
            if name not in step or len(step.stats.info(name).shape) < 2:
                continue
            before = self.before.get(name)
            now = of_first_rank(by_rank).astype(float)
            self.before[name] = now
            if before is None or before.shape != now.shape or not before.any():
                continue
            if step.stats.info(name).requires_grad:
                ratios[name] = np.abs(now - before).mean() / (np.abs(before).mean() + self.epsilon)
        return ratios
