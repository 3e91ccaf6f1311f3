"""Tells a jump of the loss that stays from one that passes, as after one hard batch."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

JUDGED_STEPS = 8
MIN_STEPS = 16
"""A jump has stayed once it is so many steps old, and `MOSTLY` of the latest steps are up."""
MOSTLY = 0.75


@dataclass
class LastingJump:
    """Follows all ranks' losses after a spike.

    A step is *up* if most ranks' losses are above their level before the spike. Harmed weights
    raise the loss on every rank, and hard data only on the ranks that get it.
    """

    spiked_at: int = -1
    """-1 while there is no jump to follow."""
    began: int = -1
    """The first step whose update may have caused it."""
    ceilings: list[float] = field(default_factory=list)
    """For each rank, the highest loss that counts as being back."""
    ups: list[bool] = field(default_factory=list)
    steps: int = 0

    @property
    def is_followed(self) -> bool:
        return self.spiked_at >= 0

    @property
    def has_stayed(self) -> bool:
        return self.steps >= MIN_STEPS and sum(self.ups) >= MOSTLY * JUDGED_STEPS

    def follow(self, losses: np.ndarray) -> None:
        """Take a step's loss on each rank. It stops following once most steps are back."""
        excess = losses - self.ceilings
        known = excess[np.isfinite(excess)]
        if len(known):
            self.steps += 1
            self.ups = [*self.ups[1 - JUDGED_STEPS :], bool(2 * (known > 0).sum() > len(known))]
        if len(self.ups) == JUDGED_STEPS and 2 * sum(self.ups) < JUDGED_STEPS:
            self.spiked_at = -1
