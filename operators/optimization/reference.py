"""The `reference` rule: compares a live job with an earlier run, step by step."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from smdebug_stream import Alert, Error, Step, diff, open_run

from .._built_in import BuiltIn

PHASES = {"inputs": "input", "exchange": "sync", "weights": None}
"""The alert's phase for each cause that `diff` gives, where the two words differ."""


@dataclass(kw_only=True)
class Reference(BuiltIn):
    """The job parts from an earlier run, as `diff` would find it. `--reference` turns it on.

    Only the first difference is reported, since all later ones follow from it.
    """

    run: str = ""
    """The earlier run's folder or s3:// prefix."""
    tolerance: float | None = None
    """The share of a tensor's size by which it may differ. By default no bit may."""

    has_parted: bool = field(default=False, init=False)
    last_same: int | None = field(default=None, init=False)
    """The reference's step that was last found the same."""
    shift: int | None = field(default=0, init=False)
    """The offset from this attempt's step numbers to the reference's. None until it is found."""
    finding: dict[str, Any] = field(default_factory=dict, init=False)
    """The alert's fields."""

    def __post_init__(self) -> None:
        if self.tolerance is not None and not self.tolerance >= 0:
            raise ValueError(f"tolerance must be 0 or more, not {self.tolerance}")
        modes = open_run(self.run).table("steps", ["mode"])["mode"] if self.run else None
        if modes is not None and "train" not in modes.unique().to_pylist():
            raise ValueError(f"{self.run} has no training step to compare with")
        self._ahead: Step | None = None

    @cached_property
    def _steps(self) -> Iterator[Step]:
        return open_run(self.run).history()

    def on_restart(self, earlier: Mapping[str, Any]) -> None:
        self.has_parted, self.last_same = earlier["has_parted"], earlier["last_same"]
        self.shift = None

    def on_step(self, step: Step) -> Iterator[Alert]:
        if step.mode != "train" or not self.run:
            self.abstain("" if self.run else "no run is given")
            return
        if not self.has_parted:
            try:
                self._compare(step)
            except OSError:  # its store is away, and is tried again at the next step
                vars(self).pop("_steps", None)
                self.abstain("the reference could not be read")
        if self.finding:
            yield self.alert(step, key="parted", severity="warning", **self.finding)

    def _compare(self, step: Step) -> None:
        if self.shift is None:
            self.shift = self._place_of(step) - step.step
        other = self._step_at(step.step + self.shift)
        if other is None:
            self.abstain("the reference has no such steps")
            return
        try:
            found = diff([step], [other.renumbered(step.step)], tolerance=self.tolerance).difference
        except Error as error:
            self._part(message=f"the job can't be compared with its reference\n{error}")
            return
        if found is None:
            self.last_same = other.step
            return
        if found.cause == "weights" and self.last_same is not None:
            found = replace(found, cause="optimizer")
        self._part(
            message=found.message,
            ranks=list(found.ranks),
            tensor=found.tensor,
            phase=PHASES.get(found.cause, found.cause),
            evidence={"cause": found.cause, "error": found.error, "reference": self.run},
        )

    def _part(self, **fields: Any) -> None:
        self.has_parted, self.finding = True, fields

    def _step_at(self, number: int) -> Step | None:
        if self._ahead is None or self._ahead.step < number:
            self._ahead = next((each for each in self._steps if each.step >= number), None)
        return self._ahead if self._ahead and self._ahead.step == number else None

    def _place_of(self, step: Step) -> int:
        """The reference's step to resume at: the one with the same weights, or else the next."""
        following = 0 if self.last_same is None else self.last_same + 1
        own = step.select("weights/*").fingerprint[:1].tolist()
        for other in open_run(self.run).history():
            if other.select("weights/*").fingerprint[:1].tolist() == own:
                return other.step
            if other.step >= following:
                break
        return step.step or following
