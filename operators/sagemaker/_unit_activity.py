"""Counts how often each unit of a layer is active, for `dead_relu` and `saturated_activation`."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from smdebug_stream import Step

from .._built_in import BuiltIn
from .._steps import merged_view

MIN_SAMPLES = 200
"""Values of each unit in one verdict. With fewer, a share of 1% can't be told from none."""
IMAGE_DIMENSIONS = 4


@dataclass(kw_only=True)
class UnitActivity(BuiltIn):
    """The base class of rules that measure the share of a layer's units that are rarely active."""

    counts: dict[str, np.ndarray] = field(default_factory=dict, init=False)
    """By layer: how many samples each unit was active for, and last how many there were."""
    shares: dict[str, float] = field(default_factory=dict, init=False)
    """By layer: the percentage of inactive units in its latest verdict."""

    def is_active(self, step: Step, name: str, value: np.ndarray) -> np.ndarray | None:
        """For each value of a layer's output. None for a layer that the rule doesn't look at."""
        raise NotImplementedError

    def count(self, step: Step, inactivity: float) -> None:
        """A unit is inactive if it is active for less than this percentage of the samples."""
        for name, by_rank in step.tensors("outputs/*").items():
            for value in by_rank.values():
                has_units = value.ndim > 1 and value.size
                active = self.is_active(step, name, value) if has_units else None
                if active is not None:
                    self._add(name, _by_unit(active, merged_view(step)))
            if name in self.counts and self.counts[name][-1] >= MIN_SAMPLES:
                seen = self.counts.pop(name)
                percent_active = 100 * seen[:-1] / seen[-1]
                self.shares[name] = float(100 * np.mean(percent_active < inactivity))

    def layers_above(self, percentage: float) -> list[str]:
        return [name for name, share in self.shares.items() if share > percentage]

    def _add(self, name: str, units: np.ndarray) -> None:
        seen = np.append(units.sum(axis=0), len(units))
        if name in self.counts and self.counts[name].shape == seen.shape:
            seen += self.counts[name]
        self.counts[name] = seen


def _by_unit(active: np.ndarray, step: Step) -> np.ndarray:
    """[sample, unit]. An image's units are its channels: last in Keras, and otherwise first."""
    if active.ndim >= IMAGE_DIMENSIONS and not any(n.endswith("/kernel") for n in step.names):
        active = np.moveaxis(active, 1, -1)
    return active.reshape(-1, active.shape[-1])
