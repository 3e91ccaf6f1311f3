"""The adapter for XGBoost. One boosting round is a training step.

It calls nothing that is collective, so workers may differ in what they read.

Its tap offers the latest round's nodes, each with its tree's number, in the role "trees". All else
has the role "value", and one of these names as its source:

    hyperparameters/<name>, <data>-<metric>       at every round
    predictions, labels                           of the held-out data
    feature_importance/<kind>/<feature>           that feature's share
    average_shap/<feature>, full_shap/<feature>   its signed mean, and its column; also for "bias"

All but the first row are costly. They are computed at any round at which the listener `wants` the
first part of their name, such as "trees/".
"""

from __future__ import annotations

import json
import re
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import xgboost

from ..rank import arrays, patching, process
from ..rank.adapter import Adapter, TensorTap
from ..rank.recorder import Recorder
from ..rank.step.block import StepBlock

NEURAL_FRAMEWORKS = ("torch", "tensorflow", "mxnet")
IMPORTANCES = ("weight", "gain", "cover", "total_gain", "total_cover")
LINEAR_IMPORTANCES = ("weight",)
# Reading the trees costs more the more there are, so it becomes rarer.
EARLY_ROUNDS = 1000
EARLY_INTERVAL = 10
LATE_INTERVAL = 100
_LOSS = re.compile("loss|loglik|rmse|rmsle|mae|mape|mphe|deviance")
"""Matches the name of a metric for which lower is better."""

Log = Mapping[str, Mapping[str, Any]]
"""By data set and metric, the value at each round so far."""
Node = dict[str, Any]
"""A tree's node, as XGBoost dumps it in JSON."""


class RecordingCallback(xgboost.callback.TrainingCallback):
    """The base of callbacks that call `record_round` themselves, so that our patch doesn't.

    Its attributes hold what a script may give its hook, since a booster lacks them.
    """

    hyperparameters: Mapping[str, Any] | None = None
    train_data: Any = None
    """For SHAP values."""
    validation_data: Any = None
    """For predictions and labels."""


def attach() -> None:
    """Watch every booster that this process trains with no hook, for the run that started it."""
    patching.apply("xgboost.round", _then_record)


def _then_record(original: patching.Function) -> patching.Function:
    def wrapper(self: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(self, model, *args, **kwargs)
        recorder = process.recorder() if _is_left_to_us(self) else None
        if recorder:
            recorder.adapter(XGBoostAdapter).record_round(model, self.history)
        return result

    return wrapper


def _is_left_to_us(callbacks: Any) -> bool:
    """Whether the patch should record these rounds.

    Beside a neural network a booster is a helper, whose rounds must not count as steps.
    """
    if callbacks.is_cv or any(name in sys.modules for name in NEURAL_FRAMEWORKS):
        return False
    return not any(isinstance(callback, RecordingCallback) for callback in callbacks.callbacks)


class XGBoostAdapter(Adapter):
    """Records each boosting round as a training step."""

    framework = "xgboost"

    def __init__(self, recorder: Recorder) -> None:
        self.tap = TensorTap()
        self._recorder = recorder

    def weights_finite(self) -> bool:
        """A booster has no weights that are measured."""
        return True

    def record_round(self, model: Any, log: Log, hook: RecordingCallback | None = None) -> None:
        """Record a finished round. Only a round that a hook reports is offered at the tap."""
        recorder = self._recorder
        if not recorder.active:
            return
        with recorder.timed("following XGBoost"):
            recorder.timeline.rename("optimizer")  # all the time since the last round went on this
            block = recorder.begin_train(self)
            if _is_first_round(log):
                recorder.counter.start_over()
            reader = _RoundReader(recorder, block, self.tap if hook else TensorTap())
            reader.record(model, log, hook or RecordingCallback())
        with recorder.timed("ending a round"):
            recorder.end_step()
        recorder.stop_if_due()


def _is_first_round(log: Log) -> bool:
    return any(len(history) == 1 for metrics in log.values() for history in metrics.values())


class _RoundReader:
    """Reads a booster's metrics, trees, feature importance and predictions after one round."""

    def __init__(self, recorder: Recorder, block: StepBlock, tap: TensorTap) -> None:
        self._recorder = recorder
        self._block = block
        self._tap = tap

    def record(self, model: Any, log: Log, hook: RecordingCallback) -> None:
        self._metrics(log)
        if hook.hyperparameters and self._tap.open:
            for name, given in hook.hyperparameters.items():
                self._offer(f"hyperparameters/{name}", given if np.isscalar(given) else str(given))
        if not hasattr(model, "get_dump"):  # it stands for the folds of a cross-validation
            return
        step = self._block.step
        routine = step % (EARLY_INTERVAL if step < EARLY_ROUNDS else LATE_INTERVAL) == 0
        if routine or self._is_asked_for("feature_importance/weight", "feature_importance/"):
            self._importance(model)
        if (routine or self._is_asked_for("trees/depth", "trees/")) and _has_trees(model):
            self._trees(model)
        if hook.validation_data is not None:
            if routine or self._is_asked_for("outputs/predictions", "predictions", "labels"):
                self._predictions(model, hook.validation_data)
        if hook.train_data is not None:
            if self._is_asked_for("shap/average", "average_shap/", "full_shap/"):
                self._shap(model, hook.train_data)

    def _is_asked_for(self, name: str, *offered_as: str) -> bool:
        """Whether a rule or the configuration wants `name`, or the listener one of the others."""
        wanted = self._block.wanted
        if wanted and wanted(name):
            return True
        return any(self._tap.wants("value", each) for each in offered_as)

    def _metrics(self, log: Log) -> None:
        """Record the metrics. The first data set gives the loss, the last the validation loss."""
        if not log:
            self._recorder.note("XGBoost was given no `evals`, so there are no metrics.")
        for position, (data, metrics) in enumerate(log.items()):
            losses = []
            for metric, history in metrics.items():
                value = np.ravel(history[-1])[0]  # in a cross-validation, a mean and its spread
                self._measure(f"scalars/{data}-{metric}", value)
                self._offer(f"{data}-{metric}", value)
                if _LOSS.search(metric):
                    losses.append(value)
            if losses and position == 0:
                self._measure("losses/loss", losses[0])
            elif losses and position == len(log) - 1:
                self._measure("losses/validation", losses[0])

    def _importance(self, model: Any) -> None:
        features = _features(model)
        for kind in IMPORTANCES if _has_trees(model) else LINEAR_IMPORTANCES:
            scores = model.get_score(importance_type=kind)
            # A linear booster has a signed score for each class.
            shares = np.array([np.abs(scores.get(feature, 0.0)).sum() for feature in features])
            shares /= shares.sum() or 1
            self._measure(f"feature_importance/{kind}", shares)
            for feature, share in zip(features, shares, strict=True):
                if feature in scores:
                    self._offer(f"feature_importance/{kind}/{feature}", share)

    def _trees(self, model: Any) -> None:
        """Record the latest round's trees: one for each class or parallel tree."""
        dumps = model.get_dump(with_stats=True, dump_format="json")
        per_round = len(dumps) // max(model.num_boosted_rounds(), 1)
        depths, leaves, nodes = [], [], []
        for number in range(len(dumps) - per_round, len(dumps)):
            tree = list(_walk(json.loads(dumps[number])))
            depths.append(max(depth for depth, _ in tree))
            leaves.append(sum("leaf" in node for _, node in tree))
            nodes += [(number, node) for _, node in tree]
        self._measure("trees/depth", depths)
        self._measure("trees/leaves", leaves)
        self._tap.offer("trees", None, nodes)

    def _predictions(self, model: Any, data: Any) -> None:
        predictions = model.predict(data)
        self._measure("outputs/predictions", predictions)
        self._offer("predictions", predictions)
        labels = data.get_label()
        self._measure("inputs/target", labels)
        self._offer("labels", labels)

    def _shap(self, model: Any, data: Any) -> None:
        """Record SHAP values: a column per feature, then the bias. Each class has its own rows."""
        shap = model.predict(data, pred_contribs=True)
        rows = shap.reshape(-1, shap.shape[-1])
        self._measure("shap/average", np.abs(rows[:, :-1]).mean(axis=0))
        self._measure("shap/full", shap[..., :-1])
        signed = rows.mean(axis=0, dtype=np.float64).astype(shap.dtype)
        for column, feature in enumerate([*_features(model), "bias"]):
            self._offer(f"average_shap/{feature}", signed[column])
            self._offer(f"full_shap/{feature}", shap[..., column])

    def _offer(self, name: str, value: Any) -> None:
        self._tap.offer("value", name, value)

    def _measure(self, name: str, value: Any) -> None:
        collection = name.partition("/")[0]
        if self._recorder.capture.every.get(collection) != 0:
            arrays.record(self._recorder, self._block, name, np.asarray(value))


def _features(model: Any) -> list[str]:
    return model.feature_names or [f"f{column}" for column in range(model.num_features())]


def _has_trees(model: Any) -> bool:
    booster = json.loads(model.save_config())["learner"]["gradient_booster"]
    return bool(booster["name"] != "gblinear")


def _walk(node: Node, depth: int = 0) -> Iterator[tuple[int, Node]]:
    yield depth, node
    for child in node.get("children", ()):
        yield from _walk(child, depth + 1)
