"""The `lost_updates` rule: finds 16-bit weights whose updates are too small to change them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import compress
from typing import Any

import numpy as np

from smdebug_stream import Alert, Event, Scope, Step

from .._built_in import MAX_LISTED, parameter
from .._rotation import period_of
from .._steps import NOT_SHOWN, merged_view, shows_its_loop, unoptimized_weights
from .._unchanged_weights import UNDECIDED, UnchangedWeightsRule
from .._wording import and_more

SPACING = {"bfloat16": 2.0**-7, "float16": 2.0**-10}
"""The gap between 1 and the next larger value of each dtype."""


@dataclass(kw_only=True)
class LostUpdates(UnchangedWeightsRule):
    """Finds 16-bit weights that get gradients and never change, as each update rounds away.

    Only torch's own optimizers count, since others may keep master weights. A step at which some
    group's learning rate is zero is passed over.

    Example:
        >>> from smdebug_stream import Signals
        >>> from smdebug_stream.testing import make_step, run_rules
        >>> tensors = {"weights/norm": [1.0], "gradients/norm": [0.1]}
        >>> info = {"weights/norm": {"dtype": "bfloat16"}}
        >>> signals = [Signals(learning_rates=(1e-4,), updates_in_16_bits=True)]
        >>> steps = [make_step(i, tensors, info=info, signals=signals) for i in range(81)]
        >>> [alert] = run_rules(LostUpdates(), steps)
        >>> alert.message.splitlines()[0]
        'the updates of weights/norm round away in bfloat16, as of step 80'
    """

    on_by_default = True
    takes_digests = True
    explains = ("unchanged_tensor",)

    num_steps: int = parameter(80, at_least=1)
    """Steps with a gradient, and without the change of one bit."""
    clear_after: int = 100

    lost: dict[str, list[Any]] = field(default_factory=dict, init=False)
    """For each weight whose updates round away, its dtype and mean size."""

    def on_step(self, step: Step) -> Iterator[Alert]:
        if step.mode != "train" or step.skipped or step.missing:
            self.abstain("")
            return
        rounding = [signals.updates_in_16_bits for signals in step.signals]
        if not any(rounding):
            is_known = shows_its_loop(step) and None not in rounding
            self.abstain("no 16-bit weights are updated" if is_known else NOT_SHOWN)
            return
        rates = [rate for signals in step.signals for rate in signals.learning_rates]
        if not rates or not all(rates):
            self.abstain(NOT_SHOWN)
            return
        weights = merged_view(step).select("weights/*")
        if not weights.names.size:
            self.abstain("no weights seen")
            return
        self.count_still(step, weights, period_of(step, "weights"))
        is_narrow = weights.has("dtype", *SPACING).any(axis=0)
        is_lost = (self.still >= self.num_steps) & ~self.is_left_out
        still = dict(zip(compress(self.names, is_lost), self.still[is_lost].tolist(), strict=True))
        self.lost = {name: each for name, each in self.lost.items() if name in still}
        for name, size in zip(weights.names[is_narrow], weights.abs_mean.T[is_narrow], strict=True):
            if name in still:
                self.lost[name] = [weights.info(name).dtype, float(np.nanmax(size))]
        if names := [name for name in still if name in self.lost]:
            yield self._report(step, names, max(still[name] for name in names), max(rates))

    def on_end(self, event: Event) -> None:
        if self.have_never_moved().any():
            self.abstain(UNDECIDED)

    def _report(self, step: Step, names: list[str], steps: int, rate: float) -> Alert:
        dtype, size = self.lost[names[0]]
        return self.alert(
            step,
            f"the updates of {and_more(names)} round away in {dtype}, as of step {step.step}\n"
            f"not one bit has changed in {steps} steps; values near {size:.2g} lie up to "
            f"{size * SPACING[dtype]:.1g} apart, and the learning rate is {rate:.2g}\n"
            "Keep float32 weights and use autocast, or an optimizer with master weights.",
            key="weights",
            tensor=names[0],
            phase="optimizer",
            evidence={"tensors": names[:MAX_LISTED]},
            scope=Scope(began=0, tensors=names, spared_tensors=unoptimized_weights(step)),
        )
