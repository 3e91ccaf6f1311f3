"""The `step_outlier` rule: finds frequent steps that take far longer than the rest."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from math import sqrt
from typing import Literal

from smdebug_stream import Alert, Step

from .._built_in import MAX_LISTED, BuiltIn, Severity, parameter
from .._steps import longest_time
from .._wording import in_ms

WARM_UP = 2
"""A mode's first steps, which are left out of its mean."""
MIN_STEPS = 20
"""Steps that the mean must cover before a step is judged."""
MEMORY = 1000
MIN_DEVIATION = 0.01
"""As a share of the mean, so that very even steps don't make every hiccup an outlier."""


@dataclass(kw_only=True)
class StepOutlier(BuiltIn):
    """Finds that many steps take far longer than the usual one.

    A step's time is its slowest rank's, without evaluation. The mean, the deviation and the count
    are of about the last 1,000 steps of its mode, since any job gathers outliers in time.
    """

    stddev: float = parameter(3, at_least=0.1)
    """Standard deviations above the mean from which a step is an outlier."""
    mode: Literal["train", "eval", "predict"] | None = None
    """By default, training and evaluation."""
    n_outliers: int = parameter(10, at_least=0, at_most=MEMORY)
    """The most that are fine."""
    severity: Severity = "warning"
    """The severity of its alerts."""

    moments: dict[str, list[float]] = field(default_factory=dict, init=False)
    """By mode: steps seen, the mean and the variance."""
    outliers: dict[str, list[list[float]]] = field(default_factory=dict, init=False)
    """By mode: how many steps had been seen, the step, and its time."""

    def on_step(self, step: Step) -> Iterator[Alert]:
        modes = [self.mode] if self.mode else ["train", "eval"]
        if step.mode not in modes or not len(step.ranks):
            self.abstain("")
            return
        seconds = longest_time(step)
        seen, mean, variance = self.moments.get(step.mode, [0, 0.0, 0.0])
        self.moments[step.mode] = _with_step(seen, mean, variance, seconds)
        if seen < WARM_UP + MIN_STEPS:
            self.abstain("too few steps")
            return
        outliers = [past for past in self.outliers.get(step.mode, []) if past[0] > seen - MEMORY]
        if seconds > mean + self.stddev * max(sqrt(variance), MIN_DEVIATION * mean):
            outliers.append([seen, step.step, seconds])
        self.outliers[step.mode] = outliers
        if len(outliers) > self.n_outliers:
            yield self._report(step, outliers)

    def _report(self, step: Step, outliers: list[list[float]]) -> Alert:
        _, mean, _ = self.moments[step.mode]
        _, worst, longest = max(outliers, key=lambda outlier: outlier[2])
        return self.alert(
            step,
            f"{len(outliers)} recent {step.mode} steps took far longer than the rest, "
            f"as of step {step.step}\n"
            f"step {worst} took {in_ms(longest, 1)}, and the mean is {in_ms(mean, 1)}\n"
            "Look at those steps in `smdebug-stream trace`: "
            "for checkpoints, garbage collection or a new epoch.",
            key=step.mode,
            severity=self.severity,
            evidence={
                "steps": [number for _, number, _ in outliers[-MAX_LISTED:]],
                "mean_seconds": mean,
            },
        )


def _with_step(seen: float, mean: float, variance: float, seconds: float) -> list[float]:
    """The moments after one more step. Past MEMORY steps, old ones fade."""
    weight = 1 / min(max(seen + 1 - WARM_UP, 1), MEMORY)
    deviation = seconds - mean
    return [seen + 1, mean + weight * deviation, (1 - weight) * (variance + weight * deviation**2)]
