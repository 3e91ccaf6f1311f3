"""Reads a booster's metrics, trees, feature importance and predictions after a round.

It calls nothing that is collective, so workers may differ in what they read.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..rank import arrays
from ..rank.adapter import Tap
from ..rank.recorder import Recorder
from ..rank.step.block import Block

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


@dataclass(frozen=True, kw_only=True)
class Extras:
    """The data sets and parameters that a script may give its hook, since a booster lacks them."""

    train_data: Any = None
    """For SHAP values."""
    validation_data: Any = None
    """For predictions and labels."""
    parameters: Mapping[str, Any] | None = None


class Round:
    """Records one boosting round into its block, and offers the values at the tap."""

    def __init__(self, recorder: Recorder, block: Block, tap: Tap) -> None:
        self._recorder = recorder
        self._block = block
        self._tap = tap

    def record(self, model: Any, log: Log, extras: Extras) -> None:
        self._metrics(log)
        if extras.parameters:
            self._tap.offer("parameters", None, extras.parameters)
        if not hasattr(model, "get_dump"):  # it stands for the folds of a cross-validation
            return
        step = self._block.step
        routine = step % (EARLY_INTERVAL if step < EARLY_ROUNDS else LATE_INTERVAL) == 0
        if routine or self._is_asked_for("feature_importance/weight", "importance"):
            self._importance(model)
        if (routine or self._is_asked_for("trees/depth", "trees")) and _has_trees(model):
            self._trees(model)
        if extras.validation_data is not None:
            if routine or self._is_asked_for("outputs/predictions", "predictions"):
                self._predictions(model, extras.validation_data)
        if extras.train_data is not None and self._is_asked_for("shap/average", "shap"):
            self._shap(model, extras.train_data)

    def _is_asked_for(self, name: str, role: str) -> bool:
        """Whether a rule or the configuration wants this name, or the tap's listener this role."""
        wanted = self._block.wanted
        return bool(wanted and wanted(name)) or self._tap.wants(role)

    def _metrics(self, log: Log) -> None:
        """Record the metrics. The first data set gives the loss, the last the validation loss."""
        if not log:
            self._recorder.note("XGBoost was given no `evals`, so there are no metrics.")
        for position, (data, metrics) in enumerate(log.items()):
            losses = []
            for metric, history in metrics.items():
                value = np.ravel(history[-1])[0]  # in a cross-validation, a mean and its spread
                self._measure(f"scalars/{data}-{metric}", value)
                self._tap.offer("metric", f"{data}-{metric}", value)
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
                    self._tap.offer("importance", (kind, feature), share)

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
        self._tap.offer("predictions", None, predictions)
        labels = data.get_label()
        self._measure("inputs/target", labels)
        self._tap.offer("labels", None, labels)

    def _shap(self, model: Any, data: Any) -> None:
        """Record SHAP values: a column per feature, then the bias. Each class has its own rows."""
        shap = model.predict(data, pred_contribs=True)
        rows = shap.reshape(-1, shap.shape[-1])
        self._measure("shap/average", np.abs(rows[:, :-1]).mean(axis=0))
        self._measure("shap/full", shap[..., :-1])
        signed = rows.mean(axis=0, dtype=np.float64).astype(shap.dtype)
        for column, feature in enumerate([*_features(model), "bias"]):
            self._tap.offer("average_shap", feature, signed[column])
            self._tap.offer("full_shap", feature, shap[..., column])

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
