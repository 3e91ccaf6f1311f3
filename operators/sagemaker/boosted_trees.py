"""Rules for XGBoost: `create_xgboost_report`, `feature_importance_overweight`, `tree_depth`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from smdebug_stream import Alert, Need, Step

from .._built_in import BuiltIn, parameter
from .._choosing_tensors import by_regex
from .._steps import of_first_rank

REPORT_EVERY = 5
CHECK_EVERY = 10


@dataclass(kw_only=True)
class CreateXgboostReport(BuiltIn):
    """Saves what `smdebug-stream report` shows of an XGBoost model, every 5 rounds.

    Its only alert is an `info` that tells how to make the report.
    """

    @property
    def needs(self) -> Sequence[Need]:
        return [Need("feature_importance/*", every=REPORT_EVERY)]

    def on_step(self, step: Step) -> Iterator[Alert]:
        if not step.tensors("feature_importance/*"):
            self.abstain("no XGBoost model seen")
            return
        message = (
            "the report has this model's metrics and feature importances: "
            "smdebug-stream report RUN --out FILE"
        )
        yield self.alert(step, message, key="report", severity="info")


@dataclass(kw_only=True)
class FeatureImportanceOverweight(BuiltIn):
    """Finds an XGBoost model that relies on a few features. It checks every 10 rounds."""

    threshold: float = parameter(0.8, at_least=0, at_most=1)
    nfeatures: int = parameter(3, at_least=1)
    tensor_regex: str = ".*feature_importance/weight"

    @property
    def needs(self) -> Sequence[Need]:
        return [by_regex("feature_importance/*", self.tensor_regex, every=CHECK_EVERY)]

    def on_step(self, step: Step) -> Iterator[Alert]:
        tensors = step.tensors()
        names = list(filter(self.needs[0].covers, tensors))
        if not names or step.step < CHECK_EVERY:  # the first trees can use only a few features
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


@dataclass(kw_only=True)
class TreeDepth(BuiltIn):
    """Finds that XGBoost's new trees stay shallower than `depth`.

    They find no split that helps, so further rounds add little.
    """

    depth: int = 4

    def on_step(self, step: Step) -> Iterator[Alert]:
        if "trees/depth" not in step:
            self.abstain("no trees seen")
            return
        deepest = np.nanmax(step["trees/depth"].max)
        if deepest < self.depth:
            yield self.alert(
                step,
                f"the trees of round {step.step} are only {deepest:.0f} deep\n"
                "Stop earlier, or lower gamma.",
                key="depth",
                tensor="trees/depth",
            )
