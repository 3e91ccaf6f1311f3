"""The `exploding_tensor` rule: finds NaN or infinity in chosen tensors."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from smdebug_stream import Alert, Step

from .._choosing_tensors import TensorSelectingRule
from .._wording import and_more


@dataclass(kw_only=True)
class ExplodingTensor(TensorSelectingRule):
    """Any NaN or infinity in the chosen tensors, by default the gradients.

    `non_finite` also finds the source.
    """

    only_nan: bool = False
    """Let infinities pass."""

    def on_step(self, step: Step) -> Iterator[Alert]:
        stats = self.selected(step, "gradients/*")
        if not stats.names.size:
            self.abstain("no such tensors")
            return
        bad = stats.nan_count > 0 if self.only_nan else stats.non_finite
        if bad.any():
            names = stats.names[bad.any(axis=0)]
            ranks = step.ranks[bad.any(axis=1)]
            yield self.alert(
                step,
                f"{and_more(names)} is not finite on {self.name_ranks(ranks)}, at step {step.step}",
                key=step.mode,
                ranks=ranks,
                tensor=names[0],
                severity="critical",
            )
