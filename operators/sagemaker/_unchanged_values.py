"""AWS's `unchanged_tensor`, which compares a fixed sample of each chosen tensor's values."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from smdebug_stream import Alert, Need, Scope, Step

from .._across_ranks import of_first_rank
from .._built_in import MAX_LISTED
from .._choosing_tensors import SAMPLE, Selecting
from .._wording import and_more


@dataclass(kw_only=True)
class UnchangedValues(Selecting):
    num_steps: int
    rtol: float
    atol: float
    equal_nan: bool

    values: dict[str, np.ndarray] = field(default_factory=dict, init=False)
    """By name, the sample as it was when it last changed."""
    steps: dict[str, int] = field(default_factory=dict, init=False)
    """By name, the steps for which it has had those values."""

    @property
    def needs(self) -> Sequence[Need]:
        return [replace(need, mode="train", sample=SAMPLE) for need in self._selectors]

    def on_step(self, step: Step) -> Iterator[Alert]:
        sent = step.tensors("samples/*")
        names = [name for name in self.selected(step).names if f"samples/{name}" in sent]
        if not names:
            self.abstain("no such tensors")
            return
        for name in names:
            self._compare(name, of_first_rank(sent[f"samples/{name}"]))
        if still := [name for name in names if self.steps[name] >= self.num_steps]:
            longest = max(self.steps[name] for name in still)
            yield self.alert(
                step,
                f"{and_more(still)} has not changed in {self.num_steps} steps, "
                f"as of step {step.step}",
                key="chosen",
                tensor=still[0],
                evidence={"tensors": still[:MAX_LISTED]},
                scope=Scope(began=step.step + 1 - longest, tensors=still),
            )

    def _compare(self, name: str, now: np.ndarray) -> None:
        before = self.values.get(name)
        if (
            before is not None
            and before.shape == now.shape
            and np.allclose(now, before, self.rtol, self.atol, self.equal_nan)
        ):
            self.steps[name] += 1
        else:
            self.values[name] = now
            self.steps[name] = 1
