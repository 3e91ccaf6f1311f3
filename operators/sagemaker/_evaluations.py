"""Compares training and evaluation loss, for the `overfit` and `overtraining` rules."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from smdebug_stream import Alert, Event, Step

from .._built_in import BuiltIn
from .._steps import mean_loss


@dataclass(kw_only=True)
class Evaluations(BuiltIn):
    """The base class of rules that judge each evaluation's mean loss against the training before
    it.

    An evaluation ends when training resumes. `losses/validation` in a training step counts as one
    too.
    """

    sums: dict[str, list[float]] = field(default_factory=dict, init=False)
    """By mode, the sum of the losses and their number."""
    at: int = field(default=0, init=False)
    """The latest step with a loss."""

    def judge(self, training: float, evaluation: float) -> str | None:
        """What is wrong, if anything."""
        raise NotImplementedError

    def loss(self, step: Step) -> float | None:
        return mean_loss(step)

    def on_step(self, step: Step) -> Iterator[Alert]:
        due = step.mode == "train" and "eval" in self.sums
        if due:
            yield from self.on_end(step)
        if (loss := self.loss(step)) is not None:
            self._add(step.mode, loss, step)
        if step.mode == "train" and "losses/validation" in step:
            self._add("eval", float(np.mean(step["losses/validation"].mean)), step)
        if not due:
            self.abstain("no evaluation with a loss")

    def on_end(self, event: Event | Step) -> Iterator[Alert]:
        sums = self.sums
        self.sums = {}
        if not {"train", "eval"} <= sums.keys():
            self.abstain("no evaluation with a loss")
            return
        means = {mode: total / count for mode, (total, count) in sums.items()}
        training, evaluation = means["train"], means["eval"]
        if message := self.judge(training, evaluation):
            yield self.alert(
                event,
                message,
                key="loss",
                step=self.at,
                evidence={"train": training, "eval": evaluation},
            )
        else:
            yield self.resolve(event, "loss")

    def _add(self, mode: str, loss: float, step: Step) -> None:
        total, count = self.sums.get(mode, [0.0, 0])
        self.sums[mode] = [total + loss, count + 1]
        self.at = step.step
