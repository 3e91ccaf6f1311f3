from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from math import inf

import numpy as np

from smdebug_stream import Alert, Step

from ._base import BuiltIn, and_more


@dataclass(kw_only=True)
class UnchangedTensor(BuiltIn):
    """Weights that get gradients and never change.

    A weight that no optimizer holds is a warning, and so is a model in which nothing moves. One that an
    optimizer does hold is `info`: its learning rate may be 0 on purpose, or its updates may round away.
    Frozen weights, and steps that a loss scaler skips, don't count.
    """

    on_by_default = True

    tensors: tuple[str, ...] = ("weights/*",)
    """Patterns of the weights to check."""
    num_steps: int = 20
    """Steps without change for a weight that no optimizer holds. The others get ten times as many."""
    clear_after: int = 5

    names: list[str] = field(default_factory=list, init=False)
    prints: np.ndarray = field(default_factory=lambda: np.zeros(0), init=False)
    still: np.ndarray = field(default_factory=lambda: np.zeros(0), init=False)

    def __post_init__(self) -> None:
        self.require(num_steps=(1, inf))

    @property
    def patterns(self) -> Sequence[str]:
        return () if self.tensors == ("weights/*",) else self.tensors

    def on_step(self, step: Step) -> Iterator[Alert]:
        weights, gradients = step.select(*self.tensors), step.select("gradients/*")
        if step.mode != "train" or step.skipped or step.missing or not weights.fingerprint.any():
            return self.abstain("no weights seen")
        prints = weights.fingerprint.sum(axis=0, dtype=np.uint64)
        if self.names != (names := weights.names.tolist()):
            self.names, self.prints, self.still = names, ~prints, np.zeros(len(names), int)
        same, self.prints = prints == self.prints, prints
        if same.any():
            pushed = {
                name.replace("gradients/", "weights/", 1) for name in gradients.names[(gradients.l1 > 0).any(axis=0)]
            }
            self.still += np.array([name in pushed for name in names])
        trainable = weights.has("requires_grad", True).any(axis=0)
        self.still[~same | ~trainable] = 0
        left_out = weights.has("optimized", False).any(axis=0) & (self.still >= self.num_steps)
        stuck = ~left_out & (self.still >= 10 * self.num_steps)
        if left_out.any():
            advice = "No optimizer holds it. Pass it to one, or freeze it with requires_grad_(False) to save the work."
            yield self._report(step, left_out, "left out", "warning", advice)
        if stuck.any():
            nothing_moves = same[trainable].all() and not self.patterns
            advice = "Check its learning rate. In 16 bits, small updates round away: keep float32 weights."
            yield self._report(step, stuck, *(("all", "warning") if nothing_moves else ("stuck", "info")), advice)
        return None

    def _report(self, step: Step, which: np.ndarray, key: str, severity: str, advice: str) -> Alert:
        names = [name for name, chosen in zip(self.names, which, strict=True) if chosen]
        return self.alert(
            step,
            f"no update reaches {and_more(names)}, as of step {step.step}\n"
            f"it has had gradients on {self.still[which][0]} steps, and not one bit of it has changed\n{advice}",
            key=key,
            severity=severity,
            tensor=names[0],
            phase="optimizer",
            evidence={"tensors": names[:50]},
        )
