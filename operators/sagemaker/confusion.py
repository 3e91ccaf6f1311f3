"""The `confusion` rule: checks a classifier's confusion matrix."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from smdebug_stream import Alert, Step

from ._confusion_matrix import Classifier

SAMPLES_IN_VERDICT = 100
MAX_CLASSES_LISTED = 20


@dataclass(kw_only=True)
class Confusion(Classifier):
    """A classifier's confusion matrix is too far from diagonal.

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
    min_diag: float = 0.9
    max_off_diag: float = 0.1
    verdicts: int = field(default=0, init=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require(min_diag=(0, 1), max_off_diag=(0, 1))
        self.choose(self.labels, self.predictions)

    def on_step(self, step: Step) -> Iterator[Alert]:
        matrix = self.gather(step, SAMPLES_IN_VERDICT) if step.mode == "train" else None
        if matrix is not None:
            self.verdicts += 1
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
