"""The `similar_across_runs` rule: compares tensors' statistics with those of other runs."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from smdebug_stream import Alert, Run, Stats, Step, open_run

from .._choosing_tensors import TensorSelectingRule
from .._wording import and_more

NO_END = 2**62


class OtherRun:
    """Reads a stored run's training steps once, as the live run reaches them."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self.location = run.location
        self._steps: Iterator[Step] | None = None
        self._latest: Step | None = None

    def at(self, number: int) -> Step | None:
        try:
            return self._read_up_to(number)
        except OSError:  # its store is away, and is tried again at the next step
            self._steps = self._latest = None
            return None

    def _read_up_to(self, number: int) -> Step | None:
        if self._steps is None:
            self._steps = self._run.steps(steps=range(number, NO_END))
        while self._latest is None or self._latest.step < number:
            self._latest = next(self._steps, None)
            if self._latest is None:
                return None
        return self._latest if self._latest.step == number else None


@dataclass(kw_only=True)
class SimilarAcrossRuns(TensorSelectingRule):
    """A chosen tensor, by default a weight, differs from that of another run at the same step.

    Mean, standard deviation and norm are compared rank by rank, to `rtol` of the tensor's typical
    size.
    """

    other_trials: str = ""
    """The folders or `s3://` prefixes of finished runs, separated by commas."""
    rtol: float = 1e-5

    def __post_init__(self) -> None:
        super().__post_init__()
        paths = filter(None, map(str.strip, self.other_trials.split(",")))
        self._others = [OtherRun(open_run(path)) for path in paths]

    def on_step(self, step: Step) -> Iterator[Alert]:
        ours = self.selected(step, "weights/*")
        compared = False
        for other in self._others:
            theirs = other.at(step.step) if step.mode == "train" else None
            if theirs is None or not np.array_equal(theirs.ranks, step.ranks):
                self.keep_open(other.location)
                continue
            shared = [name for name in ours.names if name in theirs]
            compared |= bool(shared)
            if names := [name for name in shared if self._differs(ours[name], theirs[name])]:
                message = (
                    f"{and_more(names)} differs from that of {other.location}, at step {step.step}"
                )
                yield self.alert(step, message, key=other.location, tensor=names[0])
        if not compared:
            self.abstain(
                "no step or tensor in common" if self._others else "other_trials is not set"
            )

    def _differs(self, ours: Stats, theirs: Stats) -> bool:
        tolerance = self.rtol * np.hypot(theirs.mean, theirs.std)
        limits = {
            "mean": tolerance,
            "std": tolerance,
            "l2": self.rtol * theirs.l2,
            "nan_count": 0,
            "count": 0,
        }
        return any(
            (np.abs(getattr(ours, name) - getattr(theirs, name)) > limit).any()
            for name, limit in limits.items()
        )
