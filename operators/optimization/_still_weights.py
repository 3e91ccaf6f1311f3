"""Our `unchanged_tensor`, which compares the fingerprints of weights that get gradients."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from smdebug_stream import Alert, Scope, Step

from .._built_in import MOST_LISTED
from .._digests import by_tensor
from .._stillness import CountsStillness
from .._wording import and_more

ALL_WEIGHTS = ("weights/*",)
PATIENCE_IF_HELD = 10
"""A weight that an optimizer holds gets this many times the steps: its rate may be warming up."""
STEPS_IF_IDLE = 8
"""These are enough if nothing that the optimizer holds has a gradient."""
HOLDS_OTHERS = (
    "The optimizer holds none of the weights that get gradients. "
    "Make it after the model's last replacement, move or wrapping."
)
LEFT_OUT = (
    "No optimizer holds it. "
    "Pass it to one, or freeze it with requires_grad_(False) to save the work."
)
STUCK = "Check its learning rate. In 16 bits, small updates round away: keep float32 weights."


@dataclass(kw_only=True)
class StillWeights(CountsStillness):
    tensors: tuple[str, ...]
    num_steps: int

    def on_step(self, step: Step) -> Iterator[Alert]:
        weights = by_tensor(step).select(*self.tensors)
        if step.mode != "train" or step.skipped or step.missing or not weights.fingerprint.any():
            self.abstain("no weights seen")
            return
        all_are_still = self.count_still(by_tensor(step), weights)
        if all(signals.optimizer_had_gradients is False for signals in step.signals):
            unreached = self.still >= min(self.num_steps, STEPS_IF_IDLE)
            if all_are_still and unreached.any():
                yield self._report(step, unreached, "left out", "warning", HOLDS_OTHERS)
                return

        left_out = weights.has("optimized", False).any(axis=0) & (self.still >= self.num_steps)
        stuck = ~left_out & (self.still >= PATIENCE_IF_HELD * self.num_steps)
        nothing_moves = self.tensors == ALL_WEIGHTS and all_are_still
        if left_out.any():
            yield self._report(step, left_out, "left out", "warning", LEFT_OUT)
        if stuck.any() and nothing_moves:
            yield self._report(step, stuck, "all", "warning", STUCK)
        elif stuck.any():
            yield self._report(step, stuck, "stuck", "info", STUCK)

    def _report(self, step: Step, which: np.ndarray, key: str, severity: str, advice: str) -> Alert:
        names = [name for name, chosen in zip(self.names, which, strict=True) if chosen]
        steps = self.still[which]
        return self.alert(
            step,
            f"no update reaches {and_more(names)}, as of step {step.step}\n"
            f"it has had gradients on {steps[0]} steps, and not one bit of it has changed\n"
            f"{advice}",
            key=key,
            severity=severity,
            tensor=names[0],
            phase="optimizer",
            evidence={"tensors": names[:MOST_LISTED]},
            scope=Scope(began=step.step - steps.max(), tensors=names),
        )
