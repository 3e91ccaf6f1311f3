"""Follows a loss or a gradient norm after a spike, until it is back to where it was."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

LEVEL_STEPS = 16
"""The level before a spike is the median of so many steps. More would lag a falling loss."""
SMOOTHING_STEPS = 8
NOISE_MARGIN = 3
"""Times the median change from one step to the next."""
LEAST_MARGIN = 0.1
"""As a share of the level."""


def ceilings_of(latest: np.ndarray, least_margin: np.ndarray) -> np.ndarray:
    """For each row of [series, step], the highest value that counts as being back."""
    level = np.median(latest, axis=1)
    noise = np.median(np.abs(np.diff(latest, axis=1)), axis=1)
    margins = [NOISE_MARGIN * noise, LEAST_MARGIN * np.abs(level), least_margin]
    return np.asarray(level + np.max(margins, axis=0))


@dataclass
class Recovery:
    """Of one spike. Its fields are JSON types, so `vars` of it can be part of a rule's state."""

    series: list[int] = field(default_factory=list)
    """Those that have spiked."""
    ceilings: list[float] = field(default_factory=list)
    excesses: list[float] = field(default_factory=list)
    """Their mean distance above their ceilings, at the latest steps since they last spiked."""
    steps_since_spike: int = 0
    steps_back: int = 0

    def spike(self, series: np.ndarray, ceilings: np.ndarray) -> None:
        """A series that spikes again keeps its first ceiling."""
        is_new = ~np.isin(series, self.series)
        self.series += series[is_new].tolist()
        self.ceilings += ceilings[is_new].tolist()
        self.excesses = []
        self.steps_since_spike = self.steps_back = 0

    def is_back(self, values: np.ndarray) -> bool:
        """Take a step that has no spike."""
        self.steps_since_spike += 1
        excess = values[self.series] - self.ceilings
        is_known = np.isfinite(excess)
        if is_known.any():
            self.excesses = [*self.excesses[1 - SMOOTHING_STEPS :], float(excess[is_known].mean())]
        is_back = bool(is_known.any() and np.median(self.excesses) <= 0)
        self.steps_back = self.steps_back + 1 if is_back else 0
        return is_back
