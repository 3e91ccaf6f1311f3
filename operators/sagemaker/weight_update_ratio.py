"""The `weight_update_ratio` rule: compares the size of updates with the size of the weights."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from math import inf

import numpy as np

from smdebug_stream import Alert, Need, Step

from .._built_in import BuiltIn
from .._choosing_tensors import SAMPLE
from .._steps import of_first_rank
from .._wording import and_more

USUAL_STEPS = 10


@dataclass(kw_only=True)
class WeightUpdateRatio(BuiltIn):
    """Weights that move far too much, or far too little, for their size.

    The ratio is the mean absolute change over the mean absolute weight, on a fixed sample of each
    matrix.
    """

    num_steps: int | None = None
    """Steps between the two that are compared. By default 10."""
    large_threshold: float = 10
    small_threshold: float = 1e-8
    epsilon: float = 1e-9
    """Added to the divisor."""
    before: dict[str, np.ndarray] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        self.require(small_threshold=(0, self.large_threshold), epsilon=(0, inf))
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
