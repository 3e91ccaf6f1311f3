"""The `class_imbalance` rule: finds classes that are rare or mostly mispredicted."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from math import inf

import numpy as np

from smdebug_stream import Alert, Step

from ._confusion_matrix import Classifier


@dataclass(kw_only=True)
class ClassImbalance(Classifier):
    """One class is far more common than another, or one is mostly predicted wrongly.

    Labels are a loss module's target, and predictions the model's output. Errors are judged from
    the second verdict on, since an untrained model gets every class wrong.
    """

    threshold_imbalance: float = 10
    threshold_misprediction: float = 0.7
    samples: int = 500
    """Labels in one verdict."""
    argmax: bool = False
    """Has no effect: scores for several classes are always reduced to the highest."""
    labels_regex: str = ".*labels"
    predictions_regex: str = ".*predictions"
    verdicts: int = field(default=0, init=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require(threshold_imbalance=(1, inf), threshold_misprediction=(0, 1), samples=(1, inf))
        self.choose(self.labels_regex, self.predictions_regex)

    def on_step(self, step: Step) -> Iterator[Alert]:
        matrix = self.gather(step, self.samples) if step.mode == "train" else None
        if matrix is None:
            self.abstain("too few labels and predictions")
            return
        self.verdicts += 1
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
