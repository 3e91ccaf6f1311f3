"""The `create_xgboost_report` rule: records feature importances for the report."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from smdebug_stream import Alert, Need, Step

from .._built_in import BuiltIn

EVERY = 5


@dataclass(kw_only=True)
class CreateXgboostReport(BuiltIn):
    """Saves what `smdebug-stream report` shows of an XGBoost model, every 5 rounds.

    It says so, and never alarms.
    """

    @property
    def needs(self) -> Sequence[Need]:
        return [Need("feature_importance/*", every=EVERY)]

    def on_step(self, step: Step) -> Iterator[Alert]:
        if not step.tensors("feature_importance/*"):
            self.abstain("no XGBoost model seen")
            return
        message = (
            "the report has this model's metrics and feature importances: "
            "smdebug-stream report RUN --out FILE"
        )
        yield self.alert(step, message, key="report", severity="info")
