"""The `loss_not_decreasing` rule: finds a loss that has reached a plateau or is rising."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from math import inf, sqrt
from typing import Any, Literal

import numpy as np

from smdebug_stream import Alert, Step

from .._choosing_tensors import TensorSelectingRule

MAX_STALLS = 5
NOISE_SIGMAS = 3
"""A rise must pass this many standard errors, and a fall half as many."""


@dataclass(kw_only=True)
class LossNotDecreasing(TensorSelectingRule):
    """The loss no longer falls.

    The mean of `num_steps` steps is compared with that of the steps before them. A rise of more
    than `increase_threshold_percent` is reported at once. A smaller change may be noise, so it is
    reported only after five comparisons in a row in which the mean did not beat its best by
    `diff_percent` and by its own noise.
    """

    use_losses_collection: bool = True
    """Check `losses/loss`, beside the chosen tensors."""
    num_steps: int = 10
    diff_percent: float = 0.1
    increase_threshold_percent: float = 5
    mode: Literal["global", "train", "eval"] = "global"
    """"global" is training."""
    series: dict[str, dict[str, Any]] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require(num_steps=(1, inf), diff_percent=(0, 100), increase_threshold_percent=(0, inf))

    def on_step(self, step: Step) -> Iterator[Alert]:
        names = set(self.selected(step).names) if self._selectors else set()
        if self.use_losses_collection and "losses/loss" in step:
            names.add("losses/loss")
        if step.mode != self.mode.replace("global", "train") or not names:
            self.abstain("no loss seen")
            return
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
        """What was wrong at the latest comparison, if anything."""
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
