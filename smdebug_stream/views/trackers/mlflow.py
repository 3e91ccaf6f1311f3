"""Sends to MLflow, as a child of the script's run. That run gets only tags, and no metric."""

from __future__ import annotations

import html
import os
import time
from collections.abc import Mapping, Sequence

from mlflow import MlflowClient
from mlflow.entities import Metric, RunTag
from mlflow.exceptions import MlflowException

from .summary import name_of
from .tracker import PREFIX, Notice, Outcome, Point

DEFAULT_EXPERIMENT = "0"
_NO_SUCH_RUN = ("RESOURCE_DOES_NOT_EXIST", "INVALID_PARAMETER_VALUE", "NOT_FOUND")


class MlflowTracker:
    """A run on the server that MLFLOW_TRACKING_URI names."""

    def __init__(self, run: str, scripts_run: Mapping[str, str]) -> None:
        self._client = MlflowClient()
        self._parent = scripts_run.get("id") or os.environ.get("MLFLOW_RUN_ID", "")
        experiment = self._experiment_of(self._parent)
        if not experiment:
            self._parent, experiment = "", self._configured_experiment()
        tags = {f"{PREFIX}.run": run} | (
            {"mlflow.parentRunId": self._parent} if self._parent else {}
        )
        name = f"{name_of(run)}-{PREFIX}"
        self._id = self._client.create_run(experiment, tags=tags, run_name=name).info.run_id

    def link(self, scripts_run: Mapping[str, str]) -> None:
        if self._experiment_of(scripts_run["id"]):
            self._parent = scripts_run["id"]
            self._client.set_tag(self._id, "mlflow.parentRunId", self._parent)

    def log(self, points: Sequence[Point]) -> None:
        metrics = [
            Metric(f"{PREFIX}/{name}", value, int(1000 * point.time), point.step)
            for point in points
            for name, value in point.values.items()
        ]
        self._client.log_batch(self._id, metrics, synchronous=True)

    def notify(self, notice: Notice) -> None:
        self._tag({f"incident.{notice.alert.incident}": f"{notice.title}\n{notice.text}"})

    def finish(self, outcome: Outcome) -> None:
        self.log([Point(0, time.time(), outcome.totals)])
        self._tag({**outcome.fields, "run_id": self._id})
        description = f"<pre>{html.escape(outcome.text)}</pre>"  # or it is read as Markdown
        self._client.set_tag(self._id, "mlflow.note.content", description)
        self._client.set_terminated(self._id)

    def _tag(self, values: Mapping[str, str | int]) -> None:
        tags = [RunTag(f"{PREFIX}.{key}", str(value)) for key, value in values.items()]
        self._client.log_batch(self._id, tags=tags, synchronous=True)
        if self._parent and self._experiment_of(self._parent):
            self._client.log_batch(self._parent, tags=tags, synchronous=True)

    def _experiment_of(self, run_id: str) -> str:
        """Empty if this server has no such run, or it has been deleted."""
        try:
            info = self._client.get_run(run_id).info if run_id else None
        except MlflowException as error:
            if error.error_code in _NO_SUCH_RUN:
                return ""
            raise
        return str(info.experiment_id) if info and info.lifecycle_stage == "active" else ""

    def _configured_experiment(self) -> str:
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME")
        if not name:
            return os.environ.get("MLFLOW_EXPERIMENT_ID", DEFAULT_EXPERIMENT)
        known = self._client.get_experiment_by_name(name)
        return str(known.experiment_id if known else self._client.create_experiment(name))
