"""Our `dead_relu`, which judges a whole layer from its statistics."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from smdebug_stream import Alert, Scope, Step

from .._built_in import MAX_LISTED, BuiltIn
from .._digests import by_tensor
from .._reach import beyond_dead_layers, unheld_weights
from .._wording import and_more

READINGS_IN_ROTATION = 3
"""A reading stands until the next, so with fewer an odd batch or two would pass for many steps."""


@dataclass(kw_only=True)
class DeadLayers(BuiltIn):
    layer_types: tuple[str, ...]
    zero_share: float

    has_relus: bool = field(default=False, init=False)
    dead_readings: dict[str, int] = field(default_factory=dict, init=False)
    """For each layer that was dead when last read, how many times in a row it has been."""
    last_share: dict[str, float] = field(default_factory=dict, init=False)
    still_dead: list[str] = field(default_factory=list, init=False)
    """The layers that were found dead, and have not been read alive since."""

    def on_step(self, step: Step) -> Iterator[Alert]:
        if step.mode != "train":
            self.abstain("no ReLU layers seen")
            return
        read = self._zero_shares(by_tensor(step))
        rotates = bool((step.outputs_every > 1).any())
        self.has_relus = bool(read) or (rotates and self.has_relus)
        if not self.has_relus:
            self.abstain("no ReLU layers seen")
            return
        latest = self.last_share | read if rotates else read
        self.last_share = {
            name: share for name, share in latest.items() if share >= self.zero_share
        }
        self.dead_readings = {
            name: self.dead_readings.get(name, 0) + (name in read) for name in self.last_share
        }
        needed = READINGS_IN_ROTATION if rotates else 1
        if names := [name for name, count in self.dead_readings.items() if count >= needed]:
            yield self._report(by_tensor(step), names, [self.last_share[name] for name in names])
        self.still_dead = names or [name for name in self.still_dead if name not in read]
        if self.still_dead:
            self.keep_open("layers")

    def _zero_shares(self, step: Step) -> dict[str, float]:
        outputs = step.select("outputs/*")
        is_relu = outputs.has("module_type", *self.layer_types).any(axis=0)
        is_relu &= ~outputs.non_finite.any(axis=0)
        shares = outputs.zero_count.sum(axis=0) / np.maximum(outputs.count.sum(axis=0), 1)
        return dict(zip(outputs.names[is_relu].tolist(), shares[is_relu].tolist(), strict=True))

    def _report(self, step: Step, names: list[str], zero_shares: list[float]) -> Alert:
        spared = unheld_weights(step) + beyond_dead_layers(step, names, self.zero_share)
        return self.alert(
            step,
            f"the ReLU {and_more(names)} is dead, as of step {step.step}\n"
            f"{zero_shares[0]:.2%} of its outputs are zero, so next to no gradient passes it\n"
            "Check the bias before it, and lower the learning rate or use a leaky activation.",
            key="layers",
            tensor=names[0],
            phase="forward",
            evidence={"zero_share": dict(zip(names[:MAX_LISTED], zero_shares, strict=False))},
            scope=Scope(tensors=names, spared_tensors=spared),
        )
