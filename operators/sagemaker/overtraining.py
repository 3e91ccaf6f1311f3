"""The `overtraining` rule: finds that more training no longer lowers the loss."""

from __future__ import annotations

from dataclasses import dataclass, field
from math import inf

from ._evaluations import Evaluations


@dataclass(kw_only=True)
class Overtraining(Evaluations):
    """Further training no longer helps: either loss has stopped improving.

    Patience counts evaluations.
    """

    patience_train: int = 5
    patience_validation: int = 10
    delta: float = 0.01
    """By how much a loss must beat its best."""
    best: dict[str, list[float]] = field(default_factory=dict, init=False)
    """For each of the two losses: its best, and the evaluations since."""

    def __post_init__(self) -> None:
        self.require(patience_train=(1, inf), patience_validation=(1, inf), delta=(0, inf))

    def judge(self, training: float, evaluation: float) -> str | None:
        of_training = self._stall("training", training, self.patience_train)
        of_evaluation = self._stall("evaluation", evaluation, self.patience_validation)
        return of_evaluation or of_training

    def _stall(self, name: str, loss: float, patience: int) -> str | None:
        best, waited = self.best.get(name, [inf, 0])
        if loss < best - self.delta:
            self.best[name] = [loss, 0]
            return None
        waited += 1
        self.best[name] = [best, waited]
        if waited < patience:
            return None
        return (
            f"training no longer helps, as of step {self.at}\n"
            f"the {name} loss is {loss:.4g}, and was {best:.4g} {waited} evaluations ago\n"
            "Stop here, or lower the learning rate."
        )
