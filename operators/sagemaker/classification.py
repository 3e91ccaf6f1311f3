"""Rules that check a classifier's confusion matrix: `class_imbalance` and `confusion`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from smdebug_stream import Alert, Need, Step

from .._built_in import BuiltIn, parameter
from .._choosing_tensors import by_regex, is_chosen
from .._steps import joined

MAX_CLASSES = 2000
NO_CLASS = -1

SAMPLES_IN_VERDICT = 100
MAX_CLASSES_LISTED = 20


def _classes(value: np.ndarray) -> np.ndarray:
    """Class numbers, from class numbers, a single probability, or a score for each class."""
    if value.ndim > 1 and value.shape[-1] > 1 and value.dtype.kind == "f":
        return np.asarray(value.argmax(axis=-1)).ravel()
    finite = np.nan_to_num(value, nan=NO_CLASS, posinf=NO_CLASS, neginf=NO_CLASS)
    return np.asarray(np.rint(finite).astype(int)).ravel()


@dataclass(kw_only=True)
class _ConfusionMatrixRule(BuiltIn):
    """The base class of rules that collect a confusion matrix, and check it each time it fills."""

    every: int = parameter(10, at_least=1)
    """Steps between the batches that are looked at."""
    matrix: np.ndarray = field(default_factory=lambda: np.zeros((0, 0), int), init=False)
    """Counts of samples: [label, prediction]."""
    verdicts: int = field(default=0, init=False)
    """How many matrices have been filled."""

    def ask_for(self, labels: str, predictions: str) -> None:
        """Set the tensors that the ranks send, by regular expressions."""
        self._needs = [
            by_regex("inputs/*", labels, every=self.every),
            by_regex("outputs/*", predictions, every=self.every),
        ]

    @property
    def needs(self) -> Sequence[Need]:
        return self._needs

    def gather(self, step: Step, samples: int) -> np.ndarray | None:
        """Count a training step. Return the matrix, and start anew, once it has enough samples."""
        if step.mode != "train":
            return None
        targets, outputs = (_sent(step, need) for need in self._needs)
        if not targets or not outputs:
            return None
        labels = _classes(targets[0])
        predictions = _classes(outputs[-1])
        if len(labels) != len(predictions):
            return None
        known = (labels >= 0) & (np.maximum(labels, predictions) < MAX_CLASSES)
        self._add(labels[known], predictions[known].clip(0))
        if self.matrix.sum() < samples:
            return None
        full = self.matrix
        self.matrix = np.zeros_like(full)
        self.verdicts += 1
        return full

    def _add(self, labels: np.ndarray, predictions: np.ndarray) -> None:
        size = max(len(self.matrix), labels.max(initial=0) + 1, predictions.max(initial=0) + 1)
        self.matrix = np.pad(self.matrix, (0, size - len(self.matrix)))
        np.add.at(self.matrix, (labels, predictions), 1)


def _sent(step: Step, need: Need) -> list[np.ndarray]:
    tensors = step.tensors()
    return [joined(tensors[name]) for name in tensors if is_chosen(step, name, need)]


@dataclass(kw_only=True)
class ClassImbalance(_ConfusionMatrixRule):
    """Finds a class that is far more common than another, or is mostly predicted wrongly.

    Labels are a loss module's target, and predictions the model's output. Errors are judged from
    the second verdict on, since an untrained model gets every class wrong.
    """

    threshold_imbalance: float = parameter(10, at_least=1)
    threshold_misprediction: float = parameter(0.7, at_least=0, at_most=1)
    samples: int = parameter(500, at_least=1)
    """Labels in one verdict."""
    argmax: bool = False
    """Has no effect: scores for several classes are always reduced to the highest."""
    labels_regex: str = ".*labels"
    predictions_regex: str = ".*predictions"

    def __post_init__(self) -> None:
        super().__post_init__()
        self.ask_for(self.labels_regex, self.predictions_regex)

    def on_step(self, step: Step) -> Iterator[Alert]:
        matrix = self.gather(step, self.samples)
        if matrix is None:
            self.abstain("too few labels and predictions")
            return
        if problem := self._imbalance(matrix) or self._misprediction(matrix):
            yield self.alert(
                step,
                f"the classes are unbalanced, as of step {step.step}\n{problem}\n"
                "Weight the loss by class, or sample the rare classes more often.",
                key="classes",
            )

    def _imbalance(self, matrix: np.ndarray) -> str | None:
        counts = matrix.sum(axis=1)
        seen = np.flatnonzero(counts)
        most = seen[counts[seen].argmax()]
        least = seen[counts[seen].argmin()]
        if counts[most] <= self.threshold_imbalance * counts[least]:
            return None
        return f"class {most} has {counts[most]} samples and class {least} has {counts[least]}"

    def _misprediction(self, matrix: np.ndarray) -> str | None:
        counts = matrix.sum(axis=1)
        seen = np.flatnonzero(counts)
        wrong = 1 - matrix.diagonal()[seen] / counts[seen]
        if self.verdicts == 1 or wrong.max() <= self.threshold_misprediction:
            return None
        return f"class {seen[wrong.argmax()]} is predicted wrongly {wrong.max():.0%} of the time"


@dataclass(kw_only=True)
class Confusion(_ConfusionMatrixRule):
    """Finds a classifier whose confusion matrix is too far from diagonal.

    Each class must be recognised in `min_diag` of its samples, and no other class may make up more
    than `max_off_diag` of a prediction. A verdict takes 100 samples, and the first is left out.
    """

    category_no: int | None = None
    """How many classes to check. By default all."""
    labels: str = "labels"
    predictions: str = "predictions"
    labels_collection: str = "labels"
    """Has no effect, and nor has the next."""
    predictions_collection: str = "predictions"
    min_diag: float = parameter(0.9, at_least=0, at_most=1)
    max_off_diag: float = parameter(0.1, at_least=0, at_most=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.ask_for(self.labels, self.predictions)

    def on_step(self, step: Step) -> Iterator[Alert]:
        matrix = self.gather(step, SAMPLES_IN_VERDICT)
        if matrix is None or self.verdicts == 1:
            self.abstain("too few labels and predictions")
            return
        matrix = matrix[: self.category_no, : self.category_no]
        recall = np.where(matrix.any(axis=1), matrix.diagonal() / matrix.sum(axis=1).clip(1), 1)
        mixed = (matrix - np.diag(matrix.diagonal())) / matrix.sum(axis=0).clip(1)
        label, predicted = np.unravel_index(mixed.argmax(), mixed.shape)
        if recall.min() < self.min_diag or mixed.max() > self.max_off_diag:
            yield self.alert(
                step,
                f"the model confuses classes, as of step {step.step}\n"
                f"it recognises {recall.min():.0%} of class {recall.argmin()}, "
                f"and {mixed.max():.0%} of what it calls class {predicted} is class {label}",
                key="matrix",
                evidence={"matrix": matrix[:MAX_CLASSES_LISTED, :MAX_CLASSES_LISTED]},
            )
