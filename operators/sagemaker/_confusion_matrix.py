"""Builds a confusion matrix, for the `confusion` and `class_imbalance` rules."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from math import inf

import numpy as np

from smdebug_stream import Need, Step

from .._built_in import BuiltIn
from .._choosing_tensors import by_regex, is_chosen
from .._steps import joined

MAX_CLASSES = 2000
NO_CLASS = -1


def classes(value: np.ndarray) -> np.ndarray:
    """Class numbers, from class numbers, a single probability, or a score for each class."""
    if value.ndim > 1 and value.shape[-1] > 1 and value.dtype.kind == "f":
        return np.asarray(value.argmax(axis=-1)).ravel()
    finite = np.nan_to_num(value, nan=NO_CLASS, posinf=NO_CLASS, neginf=NO_CLASS)
    return np.asarray(np.rint(finite).astype(int)).ravel()


@dataclass(kw_only=True)
class Classifier(BuiltIn):
    """The base class of rules that collect a confusion matrix, and start a new one after each
    check.
    """

    every: int = 10
    """Steps between the batches that are looked at."""
    matrix: np.ndarray = field(default_factory=lambda: np.zeros((0, 0), int), init=False)
    """[label, prediction]"""

    def __post_init__(self) -> None:
        self.require(every=(1, inf))
        self._needs: Sequence[Need] = ()

    def choose(self, labels: str, predictions: str) -> None:
        self._needs = [
            by_regex("inputs/*", labels, every=self.every),
            by_regex("outputs/*", predictions, every=self.every),
        ]

    @property
    def needs(self) -> Sequence[Need]:
        return self._needs

    def gather(self, step: Step, samples: int) -> np.ndarray | None:
        """The matrix, once it has this many samples."""
        targets, outputs = (_sent(step, need) for need in self._needs)
        if not targets or not outputs:
            return None
        labels = classes(targets[0])
        predictions = classes(outputs[-1])
        if len(labels) != len(predictions):
            return None
        known = (labels >= 0) & (np.maximum(labels, predictions) < MAX_CLASSES)
        self._add(labels[known], predictions[known].clip(0))
        if self.matrix.sum() < samples:
            return None
        full = self.matrix
        self.matrix = np.zeros_like(full)
        return full

    def _add(self, labels: np.ndarray, predictions: np.ndarray) -> None:
        size = max(len(self.matrix), labels.max(initial=0) + 1, predictions.max(initial=0) + 1)
        self.matrix = np.pad(self.matrix, (0, size - len(self.matrix)))
        np.add.at(self.matrix, (labels, predictions), 1)


def _sent(step: Step, need: Need) -> list[np.ndarray]:
    tensors = step.tensors()
    return [joined(tensors[name]) for name in tensors if is_chosen(step, name, need)]
