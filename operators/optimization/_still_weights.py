"""Our `unchanged_tensor`, which compares the fingerprints of weights that get gradients."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from smdebug_stream import Alert, Event, Scope, Step

from .._built_in import MAX_LISTED
from .._digests import by_tensor
from .._stillness import UNDECIDED, CountsStillness
from .._wording import and_more

ALL_WEIGHTS = ("weights/*",)
PATIENCE_IF_HELD = 10
"""A weight that an optimizer holds gets this many times the steps: its rate may be warming up."""
PATIENCE_IF_UNSTEPPED = 6
"""Likewise, if that optimizer has never stepped: one network of a GAN may get a head start."""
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
UNSTEPPED = "Its optimizer has never stepped. Call that optimizer's step() after the backward pass."
STUCK = "Check its learning rate. In 16 bits, small updates round away: keep float32 weights."


@dataclass(kw_only=True)
class StillWeights(CountsStillness):
    tensors: tuple[str, ...]
    num_steps: int

    unstepped: list[str] = field(default_factory=list, init=False)
    """The weights whose optimizer has never stepped."""
    last_step: int = field(default=0, init=False)

    def on_event(self, event: Event) -> None:
        if event.kind == "other_optimizers":
            self.unstepped = [f"weights/{path}" for path in event.data.get("unstepped", ())]

    def on_end(self, event: Event) -> Iterator[Alert]:
        unstepped = self._unstepped(self.num_steps)
        if unstepped.any():
            yield self._report(event, unstepped, "unstepped", "warning", UNSTEPPED)
        elif self.have_never_moved().any():
            self.abstain(UNDECIDED)

    def _unstepped(self, steps: int) -> np.ndarray:
        """If any of them has moved, its optimizer steps in a way that the rank can't see."""
        is_still = self.still >= steps
        if not is_still.any():
            return is_still
        is_unstepped = np.isin(self.names, self.unstepped)
        return np.asarray(is_still & is_unstepped & (not self.has_moved[is_unstepped].any()))

    def on_step(self, step: Step) -> Iterator[Alert]:
        weights = by_tensor(step).select(*self.tensors)
        if step.mode != "train" or step.skipped or step.missing or not weights.fingerprint.any():
            self.abstain("no weights seen")
            return
        self.last_step = step.step
        all_are_still = self.count_still(by_tensor(step), weights, self.unstepped)
        if all(signals.optimizer_had_gradients is False for signals in step.signals):
            unreached = self.still >= min(self.num_steps, STEPS_IF_IDLE)
            if all_are_still and unreached.any():
                yield self._report(step, unreached, "left out", "warning", HOLDS_OTHERS)
                return

        left_out = weights.has("optimized", False).any(axis=0) & (self.still >= self.num_steps)
        unstepped = self._unstepped(PATIENCE_IF_UNSTEPPED * self.num_steps)
        stuck = ~left_out & ~unstepped & (self.still >= PATIENCE_IF_HELD * self.num_steps)
        nothing_moves = self.tensors == ALL_WEIGHTS and all_are_still
        if left_out.any():
            yield self._report(step, left_out, "left out", "warning", LEFT_OUT)
        if unstepped.any():
            yield self._report(step, unstepped, "unstepped", "warning", UNSTEPPED)
        if stuck.any() and nothing_moves:
            yield self._report(step, stuck, "all", "warning", STUCK)
        elif stuck.any():
            yield self._report(step, stuck, "stuck", "info", STUCK)

    def _report(
        self, at: Step | Event, which: np.ndarray, key: str, severity: str, advice: str
    ) -> Alert:
        names = [name for name, chosen in zip(self.names, which, strict=True) if chosen]
        steps = self.still[which]
        return self.alert(
            at,
            f"no update reaches {and_more(names)}, as of step {self.last_step}\n"
            f"it has had gradients on {steps[0]} steps, and not one bit of it has changed\n"
            f"{advice}",
            key=key,
            step=self.last_step,
            severity=severity,
            tensor=names[0],
            phase="optimizer",
            evidence={"tensors": names[:MAX_LISTED]},
            scope=Scope(began=self.last_step - steps.max(), tensors=names),
        )
