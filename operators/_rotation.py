"""Helpers for steps whose tensors are read in rotation, each once in a *period* of steps.

A tensor that is absent from such a step was not read, which says nothing about it. So a rule keeps
each tensor's latest reading, and forgets absent tensors only at a step that has them all.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass, field

import numpy as np

from smdebug_stream import Step

MIN_READINGS = 3
"""Readings that must show a lasting fault. One or two may be of unusual batches."""
TOO_FEW_READINGS = "the run ended too soon after a sign of its fault"


def period_of(step: Step, collection: str) -> int:
    """The steps in which the slowest rank reads a whole collection. 1 if this step has it all."""
    return max(_periods(step, collection), default=1)


def is_uneven(step: Step, collection: str) -> bool:
    """Whether some ranks read more of a collection than others do."""
    return len(_periods(step, collection)) > 1


@functools.lru_cache(maxsize=4)  # many rules ask, and a step may have thousands of ranks
def _periods(step: Step, collection: str) -> set[int]:
    if collection == "outputs":
        return set(step.outputs_every.tolist())
    if collection in ("weights", "gradients"):
        return {signals.weights_every for signals in step.signals}
    return {1}


@dataclass
class Symptom:
    """Counts the readings in a row at which one tensor has shown a fault."""

    began: int
    """The step after its last healthy reading."""
    readings: int = 0
    read_at: int = 0

    def add_reading(self, step: int) -> None:
        self.readings += 1
        self.read_at = step

    def is_due(self, step: int, period: int, fire_after: int) -> bool:
        """Whether to yield an alert, so that MIN_READINGS are in by the time that it fires."""
        still_runs = step - self.read_at <= 2 * period
        to_come = (fire_after - 1) // period
        return period == 1 or (still_runs and self.readings + to_come >= MIN_READINGS)


@dataclass
class TensorTable:
    """Numbers that a rule keeps for each tensor, in the order in which the tensors first came."""

    index: dict[str, int] = field(default_factory=dict)
    values: np.ndarray = field(default_factory=lambda: np.zeros((0, 0)))
    """[quantity, tensor]. A new tensor's are 0."""

    @classmethod
    def empty(cls, quantities: int, dtype: type = float) -> TensorTable:
        return cls({}, np.zeros((quantities, 0), dtype))

    def columns(self, names: np.ndarray, is_whole: bool) -> np.ndarray:
        """Each name's column, added if need be. With `is_whole`, all others are dropped."""
        index, listed = self.index, names.tolist()
        columns = np.array([index.setdefault(name, len(index)) for name in listed], int)
        if added := len(index) - self.values.shape[1]:
            self.values = np.pad(self.values, ((0, 0), (0, added)))
        if is_whole and len(listed) < len(index):
            self.index = {name: column for column, name in enumerate(listed)}
            self.values, columns = self.values[:, columns], np.arange(len(listed))
        return columns
