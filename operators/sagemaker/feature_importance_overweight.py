"""The `feature_importance_overweight` rule: finds an XGBoost model that relies on few features."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import inf

import numpy as np

from smdebug_stream import Alert, Need, Step

from .._built_in import BuiltIn
from .._choosing_tensors import by_regex
from .._steps import of_first_rank

EVERY = 10


@dataclass(kw_only=True)
class FeatureImportanceOverweight(BuiltIn):
    """A few features carry most of an XGBoost model. It is judged every 10 rounds."""

    threshold: float = 0.8
    nfeatures: int = 3
    tensor_regex: str = ".*feature_importance/weight"

    def __post_init__(self) -> None:
        self.require(threshold=(0, 1), nfeatures=(1, inf))

    @property
    def needs(self) -> Sequence[Need]:
        return [by_regex("feature_importance/*", self.tensor_regex, every=EVERY)]

    def on_step(self, step: Step) -> Iterator[Alert]:
        tensors = step.tensors()
        names = list(filter(self.needs[0].covers, tensors))
        if not names or step.step < EVERY:  # the first trees can use only a few features
            self.abstain("no feature importances seen")
            return
        for name in names:
            shares = of_first_rank(tensors[name])
            top = np.argsort(-shares)[: self.nfeatures]
            if len(shares) > self.nfeatures and shares[top].sum() > self.threshold:
                yield self.alert(
                    step,
                    f"the features {top.tolist()} have {shares[top].sum():.0%} of {name}, "
                    f"as of round {step.step}\n"
                    "Check that none of them leaks the label.",
                    key=name,
                    tensor=name,
                )
