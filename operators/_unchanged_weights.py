"""Counts the steps for which weights have not changed although they get gradients."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from smdebug_stream import Stats, Step

from ._built_in import BuiltIn
from ._rotation import TensorTable
from ._steps import merged_view

UNDECIDED = "some weights stood still, but for too few steps"

FINGERPRINT, SIZE, READ_AT, STILL, HAS_MOVED, IS_PUSHED, IS_MOVING, IS_LEFT_OUT = range(8)
"""What is kept of each weight's latest reading. SIZE counts its values over the ranks."""


@dataclass(kw_only=True)
class UnchangedWeightsRule(BuiltIn):
    """The base class of rules that compare each weight's fingerprint with its last reading."""

    table: TensorTable = field(
        default_factory=lambda: TensorTable.empty(IS_LEFT_OUT + 1, np.int64), init=False
    )
    steps_judged: int = field(default=0, init=False)

    @property
    def names(self) -> list[str]:
        return list(self.table.index)

    @property
    def still(self) -> np.ndarray:
        """For each weight, the steps on which it has had a gradient since it last changed."""
        return np.asarray(self.table.values[STILL])

    @property
    def has_moved(self) -> np.ndarray:
        return np.asarray(self.table.values[HAS_MOVED] > 0)

    @property
    def is_left_out(self) -> np.ndarray:
        """For each weight, whether no optimizer holds it."""
        return np.asarray(self.table.values[IS_LEFT_OUT] > 0)

    def count_still(
        self, step: Step, weights: Stats, period: int, unstepped: Sequence[str] = ()
    ) -> bool:
        """Update `still` with one step, and return whether no trainable weight has changed.

        The steps between two readings count if both had a gradient. Weights in `unstepped` count
        even if they are frozen for part of a step, as in a GAN.
        """
        self.steps_judged += 1
        columns = self.table.columns(weights.names, is_whole=period == 1)
        before = self.table.values[:, columns]
        now = np.zeros_like(before)
        now[FINGERPRINT] = _fingerprints(step, weights).view(np.int64)
        now[SIZE], now[READ_AT] = weights.count.sum(axis=0), self.steps_judged
        is_known = (before[FINGERPRINT] != 0) & (now[SIZE] == before[SIZE])
        same = is_known & (now[FINGERPRINT] == before[FINGERPRINT])
        trainable = weights.has("requires_grad", True).any(axis=0)
        if period > 1 or same.any():
            is_pushed = _have_gradients(step, weights, "gradients")
            if unstepped:
                is_unstepped = np.isin(weights.names, unstepped)
                is_pushed |= is_unstepped & _have_gradients(step, weights, "local_gradients")
                trainable |= is_unstepped
            steps = np.where(before[IS_PUSHED], now[READ_AT] - before[READ_AT], 1)
            now[STILL] = (before[STILL] + is_pushed * steps) * (same & trainable)
            now[IS_PUSHED] = is_pushed
            now[IS_LEFT_OUT] = weights.has("optimized", False).any(axis=0)
        now[HAS_MOVED] = before[HAS_MOVED] | (is_known & ~same)
        now[IS_MOVING] = trainable & ~same
        # A sum over only those ranks that read more often can't be compared.
        is_usable = (now[SIZE] >= before[SIZE]) | (period == 1)
        self.table.values[:, columns] = np.where(is_usable, now, before)
        return not self.table.values[IS_MOVING].any()

    def have_never_moved(self) -> np.ndarray:
        """A mask of the weights that get gradients and have never changed."""
        return np.asarray((self.still > 0) & ~self.has_moved)


def _fingerprints(step: Step, weights: Stats) -> np.ndarray:
    """Each weight's fingerprint, summed over the ranks.

    A digest doesn't tell how many replicas are in its sum, so a sampled rank's stands for them.
    """
    marks: np.ndarray = weights.fingerprint.sum(axis=0, dtype=np.uint64)
    if step.digest:
        sampled = step.digest.specimens.select("weights/*")
        of_one = dict(zip(sampled.names, sampled.fingerprint.max(axis=0), strict=True))
        for column in np.flatnonzero(weights.has("shards", "") & ~weights.has("replicas", "")):
            marks[column] = of_one.get(weights.names[column], marks[column])
    return marks


def _have_gradients(step: Step, weights: Stats, collection: str) -> np.ndarray:
    gradients = merged_view(step).select(f"{collection}/*")
    nonzero = gradients.names[(gradients.l1 > 0).any(axis=0)]
    pushed = {name.replace(collection, "weights", 1) for name in nonzero}
    return np.array([name in pushed for name in weights.names], bool)
