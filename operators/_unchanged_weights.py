"""Counts the steps for which weights have not changed although they get gradients."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from smdebug_stream import Stats, Step

from ._built_in import BuiltIn

UNDECIDED = "some weights stood still, but for too few steps"


@dataclass(kw_only=True)
class UnchangedWeightsRule(BuiltIn):
    """The base class of rules that compare each weight's fingerprint from one step to the next."""

    names: list[str] = field(default_factory=list, init=False)
    fingerprints: np.ndarray = field(default_factory=lambda: np.zeros(0), init=False)
    """Each weight's fingerprint at the last step, summed over the ranks."""
    still: np.ndarray = field(default_factory=lambda: np.zeros(0), init=False)
    """For each weight, the steps on which it has had a gradient since it last changed."""
    has_moved: np.ndarray = field(default_factory=lambda: np.zeros(0), init=False)

    def count_still(self, step: Step, weights: Stats, unstepped: Sequence[str] = ()) -> bool:
        """Update `still` with one step, and return whether no trainable weight has changed.

        Weights in `unstepped` count even if they are frozen for part of a step, as in a GAN.
        """
        same = self._compare(weights)
        trainable = weights.has("requires_grad", True).any(axis=0)
        if same.any():
            is_pushed = self._have_gradients(step, "gradients")
            if unstepped:
                is_unstepped = np.isin(weights.names, unstepped)
                is_pushed |= is_unstepped & self._have_gradients(step, "local_gradients")
                trainable |= is_unstepped
            self.still += is_pushed
        self.still[~same | ~trainable] = 0
        return bool(same[trainable].all())

    def _compare(self, weights: Stats) -> np.ndarray:
        """Which weights are as they were at the last step."""
        names = weights.names.tolist()
        if names != self.names:
            known = {name: place for place, name in enumerate(self.names)}
            places = [known.get(name, -1) for name in names]
            self.fingerprints = np.append(self.fingerprints.astype(np.uint64), np.uint64(0))[places]
            self.still = np.append(self.still, 0).astype(int)[places]
            self.has_moved = np.append(self.has_moved, 0).astype(bool)[places]
            self.names = names
        before = self.fingerprints
        self.fingerprints = weights.fingerprint.sum(axis=0, dtype=np.uint64)
        is_known = before != 0  # 0 stands for none
        self.has_moved |= is_known & (self.fingerprints != before)
        return np.asarray(is_known & (self.fingerprints == before))

    def have_never_moved(self) -> np.ndarray:
        """A mask of the weights that get gradients and have never changed."""
        return np.asarray((self.still > 0) & (self.has_moved == 0))

    def _have_gradients(self, step: Step, collection: str) -> np.ndarray:
        gradients = step.select(f"{collection}/*")
        nonzero = gradients.names[(gradients.l1 > 0).any(axis=0)]
        pushed = {name.replace(collection, "weights", 1) for name in nonzero}
        return np.array([name in pushed for name in self.names])
