"""The `saturated_activation` rule: finds tanh and sigmoid layers that pass no gradient."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from smdebug_stream import Alert, Need, Step

from .._choosing_tensors import by_regex
from .._wording import and_more
from ._unit_activity import UnitActivity


@dataclass(kw_only=True)
class SaturatedActivation(UnitActivity):
    """A tanh or sigmoid layer in which many units are nearly always saturated.

    Layers are chosen by type. The bounds are on a layer's input, and are checked on its output,
    which they determine.
    """

    collection_names: str = ""
    """Has no effect."""
    tensor_regex: str = ""
    """Further layers, whose names must hold "tanh" or "sigmoid"."""
    threshold_tanh_min: float = -9.4999
    threshold_tanh_max: float = 9.4999
    threshold_sigmoid_min: float = -23
    threshold_sigmoid_max: float = 16.99999
    threshold_inactivity: float = 1.0
    """A unit is saturated if less than this percentage of its samples are within the bounds."""
    threshold_layer: float = 50.0
    """The percentage of such units above which a layer is reported."""
    every: int = 10
    """Steps between the batches that are looked at."""

    @property
    def needs(self) -> Sequence[Need]:
        regex = self.tensor_regex.replace("_input", "_output")
        kinds = ("Tanh", "Sigmoid")
        return [by_regex("outputs/*", regex, every=self.every, mode="train", layer_types=kinds)]

    def is_active(self, step: Step, name: str, value: np.ndarray) -> np.ndarray | None:
        kind = step.stats.info(name).module_type if name in step else ""
        if not self.needs[0].covers(name, kind):
            return None
        if "tanh" in f"{kind} {name}".lower():
            low, high = np.tanh([self.threshold_tanh_min, self.threshold_tanh_max])
        else:
            bounds = np.array([self.threshold_sigmoid_min, self.threshold_sigmoid_max])
            low, high = 1 / (1 + np.exp(-bounds))
        return np.asarray((value > value.dtype.type(low)) & (value < value.dtype.type(high)))

    def on_step(self, step: Step) -> Iterator[Alert]:
        if step.mode == "train":
            self.count(step, self.threshold_inactivity)
        if step.mode != "train" or not self.shares:
            self.abstain("no tanh or sigmoid layers seen")
        elif names := self.layers_above(self.threshold_layer):
            yield self.alert(
                step,
                f"{and_more(names)} is saturated, as of step {step.step}\n"
                f"{self.shares[names[0]]:.0f}% of its units pass no gradient\n"
                "Normalise its input, or start from smaller weights.",
                key="layers",
                tensor=names[0],
                phase="forward",
            )
