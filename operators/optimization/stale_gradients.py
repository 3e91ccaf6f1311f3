"""The `stale_gradients` rule: finds a training loop that never calls `zero_grad`."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from smdebug_stream import Alert, Step

from .._built_in import BuiltIn
from .._steps import NOT_SHOWN, unless_all
from .._wording import on_ranks


@dataclass(kw_only=True)
class StaleGradients(BuiltIn):
    """Finds gradients that are never zeroed, so that each update repeats all the earlier ones.

    It goes by one gradient of the optimizer that counts the steps. Accumulation stays quiet, since
    its first backward pass finds that gradient gone or zero.

    Example:
        >>> from smdebug_stream import Signals
        >>> from smdebug_stream.testing import make_step, run_rules
        >>> steps = [make_step(i, signals=[Signals(kept_gradients=True)]) for i in range(15)]
        >>> [alert] = run_rules(StaleGradients(), steps)
        >>> alert.message.splitlines()[0]
        'gradients are not zeroed between steps, as of step 14'
    """

    on_by_default = True
    takes_digests = True
    explains = ("loss_spike",)

    fire_after: int = 15
    clear_after: int = 20

    weights_mark: str = field(default="", init=False)
    """The sum of the last step's fingerprints."""

    def on_step(self, step: Step) -> Iterator[Alert]:
        kept = [signals.kept_gradients for signals in step.signals]
        if all(each is None for each in kept):
            self.abstain(NOT_SHOWN)
        elif any(kept) and self._weights_have_moved(step):
            ranks = unless_all(step, [each is not False for each in kept])
            where = on_ranks(ranks)
            yield self.alert(
                step,
                f"gradients are not zeroed between steps{where}, as of step {step.step}\n"
                f"for {self.fire_after} steps, each backward pass has added to older ones\n"
                "Call optimizer.zero_grad() after each optimizer.step().",
                key="gradients",
                ranks=ranks,
                phase="backward",
            )
        elif any(kept):
            self.keep_open("gradients")

    def _weights_have_moved(self, step: Step) -> bool:
        """Whether this step updated the weights. An optimizer that accumulates often does not."""
        total = int(step.select("weights/*").fingerprint.sum(dtype=np.uint64))
        before, self.weights_mark = self.weights_mark, str(total)
        return not total or self.weights_mark != before
