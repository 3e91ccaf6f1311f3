"""The `overfit` rule: finds an evaluation loss that is well above the training loss."""

from __future__ import annotations

from dataclasses import dataclass, field
from math import inf

from smdebug_stream import Step

from .._choosing_tensors import by_regex, chosen
from ._evaluations import Evaluations


@dataclass(kw_only=True)
class Overfit(Evaluations):
    """The loss of an evaluation is well above that of the training since the last one."""

    tensor_regex: str = ""
    """Chooses the loss, in place of `losses/loss`."""
    start_step: int = 0
    patience: int = 1
    """Evaluations in a row."""
    ratio_threshold: float = 0.1
    """The gap, as a share of the training loss."""
    streak: int = field(default=0, init=False)

    def __post_init__(self) -> None:
        self.require(patience=(1, inf), ratio_threshold=(0, inf))
        self._loss = by_regex("*", self.tensor_regex)

    def loss(self, step: Step) -> float | None:
        if not self.tensor_regex:
            return super().loss(step)
        names = step.names[chosen(step.stats, [self._loss])]
        return float(step[names[0]].spread().mean) if len(names) else None

    def judge(self, training: float, evaluation: float) -> str | None:
        is_over = evaluation - training > self.ratio_threshold * abs(training)
        self.streak = self.streak + 1 if is_over and self.at >= self.start_step else 0
        if self.streak < self.patience:
            return None
        return (
            f"the model overfits, as of step {self.at}\n"
            f"the loss is {evaluation:.4g} in evaluation and {training:.4g} in training\n"
            "Stop earlier, regularise, or use more data."
        )
