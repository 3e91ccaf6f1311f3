from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from smdebug_stream import Alert, Step

from ._base import BuiltIn, and_more


@dataclass(kw_only=True)
class DeadRelu(BuiltIn):
    """A ReLU layer whose output is all zeros, or nearly, on every rank and for many steps.

    Layers are chosen by type, whatever their names. A ReLU that is called as a function has no output to see.
    """

    on_by_default = True
    explains = ("vanishing_gradient", "unchanged_tensor")

    zero_share: float = 0.999
    """The share of zeros from which a layer counts as dead. Healthy wide layers can reach 0.99."""
    layer_types: tuple[str, ...] = ("ReLU", "ReLU6")
    """Class names of the layers to check."""
    fire_after: int = 20
    clear_after: int = 20

    def __post_init__(self) -> None:
        self.require(zero_share=(0, 1))

    def on_step(self, step: Step) -> Iterator[Alert]:
        outputs = step.select("outputs/*")
        relus = outputs.has("module_type", *self.layer_types).any(axis=0)
        if step.mode != "train" or not relus.any():
            return self.abstain("no ReLU layers seen")
        share = outputs.zero_count.sum(axis=0) / np.maximum(outputs.count.sum(axis=0), 1)
        if (dead := relus & (share >= self.zero_share)).any():
            names = outputs.names[dead]
            yield self.alert(
                step,
                f"the ReLU {and_more(names)} is dead, as of step {step.step}\n"
                f"{share[dead][0]:.2%} of its outputs are zero, so next to no gradient passes it\n"
                "Check the bias before it, and lower the learning rate or use a leaky activation.",
                key="layers",
                tensor=names[0],
                phase="forward",
                evidence={"zero_share": dict(zip(names[:50], share[dead], strict=False))},
            )
        return None
