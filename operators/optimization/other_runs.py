"""Rules that compare a live job with stored runs: `reference` and `similar_across_runs`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from smdebug_stream import Alert, Error, Run, Stats, Step, diff, open_run

from .._built_in import BuiltIn, parameter
from .._choosing_tensors import TensorSelectingRule
from .._wording import and_more

PHASES = {"inputs": "input", "exchange": "sync", "weights": None, "rewards": None}
"""The alert's phase for each cause that `diff` gives, where the two words differ."""

NO_END = 2**62


class _StepReader:
    """Reads a stored run's training steps in one pass, as the live run reaches them."""

    def __init__(self, read_from: Callable[[int], Iterator[Step]]) -> None:
        self._read_from = read_from
        self._steps: Iterator[Step] | None = None
        self._latest: Step | None = None

    def at(self, number: int) -> Step | None:
        """The step of this number, if there is one. After an `OSError`, the next call reopens."""
        if self._latest is None or self._latest.step < number:
            try:
                self._steps = self._steps or self._read_from(number)
                self._latest = next((each for each in self._steps if each.step >= number), None)
            except OSError:
                self._steps = None
                raise
        return self._latest if self._latest and self._latest.step == number else None


@dataclass(kw_only=True)
class Reference(BuiltIn):
    """Finds where the job differs from an earlier run, as `diff` does. `--reference` turns it on.

    Only the first difference is reported, since all later ones follow from it.
    """

    run: str = ""
    """The earlier run's folder or s3:// prefix."""
    tolerance: float | None = parameter(None, at_least=0)
    """The share of a tensor's size by which it may differ. By default no bit may."""

    role: str = field(default="", init=False)
    has_parted: bool = field(default=False, init=False)
    last_same: int | None = field(default=None, init=False)
    """The reference's step that was last found the same."""
    shift: int | None = field(default=0, init=False)
    """The offset from this attempt's step numbers to the reference's. None until it is found."""
    finding: dict[str, Any] = field(default_factory=dict, init=False)
    """The alert's fields."""

    def __post_init__(self) -> None:
        super().__post_init__()
        modes = open_run(self.run).table("steps", ["mode"])["mode"] if self.run else None
        if modes is not None and "train" not in modes.unique().to_pylist():
            raise ValueError(f"{self.run} has no training step to compare with")

    @cached_property
    def _reader(self) -> _StepReader:
        return _StepReader(lambda _: self._history())

    def _history(self) -> Iterator[Step]:
        return open_run(self.run).of_role(self.role or None).history()

    def on_restart(self, earlier: Mapping[str, Any]) -> None:
        self.has_parted, self.last_same = earlier["has_parted"], earlier["last_same"]
        self.shift = None

    def on_step(self, step: Step) -> Iterator[Alert]:
        if step.mode != "train" or not self.run:
            self.abstain("" if self.run else "no run is given")
            return
        self.role = step.role
        if not self.has_parted:
            try:
                self._compare(step)
            except Error as error:
                self._set_finding(message=f"the job can't be compared with its reference\n{error}")
            except OSError:
                self.abstain("the reference could not be read")
        if self.finding:
            yield self.alert(step, key="parted", severity="warning", **self.finding)

    def _compare(self, step: Step) -> None:
        if self.shift is None:
            self.shift = self._place_of(step) - step.step
        other = self._reader.at(step.step + self.shift)
        if other is None:
            self.abstain("the reference has no such steps")
            return
        found = diff([step], [other.renumbered(step.step)], tolerance=self.tolerance).difference
        if found is None:
            self.last_same = other.step
            return
        if found.cause == "weights" and self.last_same is not None:
            found = replace(found, cause="optimizer")
        self._set_finding(
            message=found.message,
            ranks=list(found.ranks),
            tensor=found.tensor,
            phase=PHASES.get(found.cause, found.cause),
            evidence={"cause": found.cause, "error": found.error, "reference": self.run},
        )

    def _set_finding(self, **fields: Any) -> None:
        self.has_parted, self.finding = True, fields

    def _place_of(self, step: Step) -> int:
        """The reference's step to resume at: the one with the same weights, or else the next."""
        following = 0 if self.last_same is None else self.last_same + 1
        own = _marks(step)
        for other in self._history():
            theirs = _marks(other)  # either run may have read only some
            shared = own.keys() & theirs.keys()
            if shared and all(own[name] == theirs[name] for name in shared):
                return other.step
            if other.step >= following:
                break
        return step.step or following


def _marks(step: Step) -> dict[str, int]:
    """The first rank's fingerprint of each trained weight that it has read."""
    weights = step.select("weights/*")
    is_trained = weights.has("requires_grad", True)[0]
    return dict(zip(weights.names[is_trained], weights.fingerprint[0, is_trained], strict=True))


@dataclass(kw_only=True)
class SimilarAcrossRuns(TensorSelectingRule):
    """Finds a chosen tensor, by default a weight, that differs from another run's at that step.

    Mean, standard deviation and norm are compared rank by rank, to `rtol` of the tensor's typical
    size.
    """

    other_trials: str = ""
    """The folders or `s3://` prefixes of finished runs, separated by commas."""
    rtol: float = 1e-5

    def __post_init__(self) -> None:
        super().__post_init__()
        paths = filter(None, map(str.strip, self.other_trials.split(",")))
        self._others = [(run.location, _reader_of(run)) for run in map(open_run, paths)]

    def on_step(self, step: Step) -> Iterator[Alert]:
        ours = self.selected(step, "weights/*")
        compared = False
        for location, reader in self._others:
            try:
                theirs = reader.at(step.step) if step.mode == "train" else None
            except OSError:
                theirs = None
            if theirs is None or not np.array_equal(theirs.ranks, step.ranks):
                self.keep_open(location)
                continue
            shared = [name for name in ours.names if name in theirs]
            compared |= bool(shared)
            names = [name for name in shared if self._differs(ours[name], theirs[name])]
            unread = [name for name in self.faulty.get(location, ()) if name not in shared]
            self.faulty[location] = unread + names
            if unread:
                self.keep_open(location)
            if names:
                message = f"{and_more(names)} differs from that of {location}, at step {step.step}"
                yield self.alert(step, message, key=location, tensor=names[0])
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
        in_both = ours.present & theirs.present
        return any(
            (np.abs(getattr(ours, name) - getattr(theirs, name)) > limit)[in_both].any()
            for name, limit in limits.items()
        )


def _reader_of(run: Run) -> _StepReader:
    return _StepReader(lambda first: run.steps(steps=range(first, NO_END)))
