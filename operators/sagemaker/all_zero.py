"""The `all_zero` rule: finds tensors that hold only zeros."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from smdebug_stream import Alert, Step

from .._choosing_tensors import TensorSelectingRule
from .._wording import and_more


@dataclass(kw_only=True)
class AllZero(TensorSelectingRule):
    """A chosen tensor, by default a layer's output, is zero throughout on some rank."""

    threshold: float = 100
    """The percentage of zeros from which it is reported."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require(threshold=(0, 100))

    def on_step(self, step: Step) -> Iterator[Alert]:
        stats = self.selected(step, "outputs/*")
        if not stats.names.size:
            self.abstain("no such tensors")
            return
        is_zero = (stats.count > 0) & (100 * stats.zero_count >= self.threshold * stats.count)
        if is_zero.any():
            names = stats.names[is_zero.any(axis=0)]
            ranks = step.ranks[is_zero.any(axis=1)]
            message = (
                f"{and_more(names)} is at least {self.threshold:g}% zeros "
                f"on {self.name_ranks(ranks)}, at step {step.step}"
            )
            yield self.alert(step, message, key=step.mode, ranks=ranks, tensor=names[0])
