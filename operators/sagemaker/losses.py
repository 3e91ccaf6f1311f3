"""Rules about the course of the loss: `loss_not_decreasing`, `overfit` and `overtraining`."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from math import inf, sqrt
from typing import Any, Literal

import numpy as np

from smdebug_stream import Alert, Event, Step

from .._built_in import BuiltIn, parameter
from .._choosing_tensors import TensorSelectingRule, by_regex, chosen
from .._steps import mean_loss

MAX_STALLS = 5
NOISE_SIGMAS = 3
"""A rise must pass this many standard errors, and a fall half as many."""


@dataclass(kw_only=True)
class LossNotDecreasing(TensorSelectingRule):
    """Finds a loss that no longer falls.

    The mean of `num_steps` steps is compared with that of the steps before them. A rise of more
    than `increase_threshold_percent` is reported at once. A smaller change may be noise, so it is
    reported only after five comparisons in a row in which the mean did not beat its best by
    `diff_percent` and by its own noise.
    """

    use_losses_collection: bool = True
    """Check `losses/loss`, beside the chosen tensors."""
    num_steps: int = parameter(10, at_least=1)
    diff_percent: float = parameter(0.1, at_least=0, at_most=100)
    increase_threshold_percent: float = parameter(5, at_least=0)
    mode: Literal["global", "train", "eval"] = "global"
    """The steps to check. The default, "global", means training."""
    series: dict[str, dict[str, Any]] = field(default_factory=dict, init=False)

    def on_step(self, step: Step) -> Iterator[Alert]:
        names = set(self.selected(step).names) if self._selectors else set()
        if self.use_losses_collection and "losses/loss" in step:
            names.add("losses/loss")
        if step.mode != self.mode.replace("global", "train") or not names:
            self.abstain("no loss seen")
            return
        for name in self.series.keys() - names:
            if self.series[name]["stalls"]:
                self.keep_open(name)
        for name in sorted(names):
            if problem := self._add(name, float(step[name].spread().mean)):
                yield self.alert(
                    step,
                    f"{name} is not decreasing, as of step {step.step}\n{problem}\n"
                    "Check the learning rate, the labels, "
                    "and that the optimizer holds the model's parameters.",
                    key=name,
                    tensor=name,
                )
            elif self.series[name]["stalls"]:
                self.keep_open(name)
            if "last" not in self.series[name]:
                self.abstain("too few steps")

    def _add(self, name: str, value: float) -> str:
        """Record one value, and return what was wrong at the latest comparison, or ""."""
        fresh: dict[str, Any] = {"values": [], "best": None, "stalls": 0, "problem": ""}
        series = self.series.setdefault(name, fresh)
        if np.isfinite(value):
            series["values"].append(value)
        if len(series["values"]) >= self.num_steps:
            self._compare(series)
        return str(series["problem"])

    def _compare(self, series: dict[str, Any]) -> None:
        mean = np.mean(series["values"])
        noise = NOISE_SIGMAS * np.std(series["values"]) * sqrt(2 / self.num_steps)
        best, last = series["best"], series.get("last", 0.0)
        series.update(values=[], last=mean, problem="")
        if best is None:
            series["best"] = mean
            return
        least_fall = max(abs(best) * self.diff_percent / 100, noise / 2)
        least_rise = max(abs(last) * self.increase_threshold_percent / 100, noise)
        if mean < best - least_fall:
            series.update(best=mean, stalls=0)
        else:
            series["stalls"] += 1
        if mean - last > least_rise or series["stalls"] >= MAX_STALLS:
            series["problem"] = f"its mean is {mean:.4g}, and has been {best:.4g}"


@dataclass(kw_only=True)
class _EvaluationRule(BuiltIn):
    """The base class of rules that compare each evaluation's loss with the training before it.

    An evaluation ends when training resumes. `losses/validation` in a training step is one too.
    """

    sums: dict[str, list[float]] = field(default_factory=dict, init=False)
    """By mode, the sum of the losses and their number."""
    at: int = field(default=0, init=False)
    """The latest step with a loss."""

    def judge(self, training: float, evaluation: float) -> str | None:
        """The alert's message for these two mean losses, or None if they are fine."""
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


@dataclass(kw_only=True)
class Overfit(_EvaluationRule):
    """Finds an evaluation whose loss is well above that of the training since the last one."""

    tensor_regex: str = ""
    """Chooses the loss, in place of `losses/loss`."""
    start_step: int = 0
    patience: int = parameter(1, at_least=1)
    """Evaluations in a row on which the gap must be too large."""
    ratio_threshold: float = parameter(0.1, at_least=0)
    """The gap, as a share of the training loss."""
    streak: int = field(default=0, init=False)

    def __post_init__(self) -> None:
        super().__post_init__()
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


@dataclass(kw_only=True)
class Overtraining(_EvaluationRule):
    """Finds that more training no longer helps: the training or evaluation loss has stalled.

    Each `patience` is the number of evaluations for which that loss may fail to improve.
    """

    patience_train: int = parameter(5, at_least=1)
    patience_validation: int = parameter(10, at_least=1)
    delta: float = parameter(0.01, at_least=0)
    """By how much a loss must beat its best."""
    best: dict[str, list[float]] = field(default_factory=dict, init=False)
    """For each of the two losses: its best, and the evaluations since."""

    def judge(self, training: float, evaluation: float) -> str | None:
        of_training = self._stall("training", training, self.patience_train)
        of_evaluation = self._stall("evaluation", evaluation, self.patience_validation)
        return of_evaluation or of_training

    def _stall(self, name: str, loss: float, patience: int) -> str | None:
        best, waited = self.best.get(name, [inf, 0])
        if loss < best - self.delta:
            self.best[name] = [loss, 0]
            return None
        waited += 1
        self.best[name] = [best, waited]
        if waited < patience:
            return None
        return (
            f"training no longer helps, as of step {self.at}\n"
            f"the {name} loss is {loss:.4g}, and was {best:.4g} {waited} evaluations ago\n"
            "Stop here, or lower the learning rate."
        )
