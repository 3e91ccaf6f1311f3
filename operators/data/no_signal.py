"""The `no_signal` rule: finds gradients that are all exactly zero."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from smdebug_stream import Alert, Event, Stats, Step

from .._built_in import BuiltIn
from .._rl_metrics import RlMetrics
from .._steps import unless_all
from .._wording import on_ranks


@dataclass(kw_only=True)
class NoSignal(BuiltIn):
    """Finds that every gradient is exactly zero, step after step, on all ranks or on some.

    A loss of zero is no fault by itself: a policy's loss can be 0 while its gradients are not.
    And it is only `info` if the logged reward has risen to its best, since the task may be solved.

    Example:
        >>> from smdebug_stream.testing import make_step, run_rules
        >>> tensors = {"losses/loss": [0.7, 0.0], "local_gradients/w": [0.1, 0.0]}
        >>> [alert] = run_rules(NoSignal(), [make_step(i, tensors) for i in range(25)])
        >>> alert.message.splitlines()[0]
        'every gradient is exactly zero on rank 1, as of step 24'
    """

    on_by_default = True
    takes_digests = True
    explains = ("reward_collapse",)

    fire_after: int = 25
    clear_after: int = 20

    metrics: RlMetrics = field(default_factory=RlMetrics, init=False)

    def on_event(self, event: Event) -> None:
        self.metrics.on_event(event)

    def on_step(self, step: Step) -> Iterator[Alert]:
        self.metrics.on_step(step)
        local, exchanged = step.select("local_gradients/*"), step.select("gradients/*")
        if step.mode != "train" or not (local.names.size or exchanged.names.size):
            self.abstain("no gradients seen")
            return
        if local.non_finite.any() or exchanged.non_finite.any():
            self.abstain("")
        has_local = local.count.any(axis=1)
        is_blank = np.where(has_local, _all_zero(local), _all_zero(exchanged))
        # Exchanged gradients that are not zero, though all local ones are, were set by hand.
        if is_blank.any() and (not is_blank.all() or not exchanged.l1[exchanged.present].any()):
            yield self._report(step, is_blank)

    def _report(self, step: Step, is_blank: np.ndarray) -> Alert:
        ranks = unless_all(step, is_blank)
        where = on_ranks(ranks)
        loss = step.loss[is_blank][0]
        numbers = f"so it has been for {self.fire_after} steps"
        if np.isfinite(loss):
            numbers += f", and the loss is {loss:.4g}"
        if is_solved := self.metrics.is_solved():
            advice = "The reward has risen to its best, so the task may be solved."
        elif loss == 0:
            advice = "Check that not all labels are masked or cut off, and that rewards differ."
        else:
            advice = "Look before the loss for a factor of 0, a clamp, a rounding or an underflow."
        return self.alert(
            step,
            f"every gradient is exactly zero{where}, as of step {step.step}\n{numbers}\n{advice}",
            key="solved" if is_solved else self.name_ranks(ranks) if ranks else "all",
            severity="info" if is_solved else "warning",
            ranks=ranks,
            phase="input" if loss == 0 else "backward",
            evidence={"loss": loss},
            save_batch_of=step.ranks[is_blank][:1],
        )


def _all_zero(gradients: Stats) -> np.ndarray:
    """For each rank, whether it has gradients and all of them are zero."""
    counts = gradients.count.sum(axis=1)
    return np.asarray((counts > 0) & (gradients.zero_count.sum(axis=1) == counts))
