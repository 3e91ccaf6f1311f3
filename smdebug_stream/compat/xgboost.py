"""smdebug's hook for XGBoost, and its names for a booster's values."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import xgboost

from ..rank.recorder import Recorder
from ..rank.step.block import wrap_array
from ..xgboost.adapter import Node, RecordingCallback, XGBoostAdapter
from .config.plan import FrameworkDefaults
from .exceptions import SMDebugValueError
from .hook import CollectingHook, HookRegistry
from .saving.saver import Saver, SaverListener


class Hook(CollectingHook, RecordingCallback):
    """A callback for `xgboost.train`.

    hook = Hook("runs/a", validation_data=held_out)
    xgboost.train(parameters, data, evals=[(data, "train")], callbacks=[hook])
    """

    _framework = XGBoostAdapter.framework
    _defaults = FrameworkDefaults(
        collections={
            "metrics": (r"^[^/]+-[^/]+$",),
            "losses": (r"^[^/]+-(?!(auc|aucpr|map|ndcg|pre)\b)[^/-]+$",),
            "predictions": ("^predictions$",),
            "labels": ("^labels$",),
            "hyperparameters": ("^hyperparameters/",),
            "feature_importance": ("^feature_importance/",),
            "average_shap": ("^average_shap/",),
            "trees": ("^trees/",),
            "full_shap": ("^full_shap/",),
        },
        always=("metrics",),
        interval=10,
        has_batches=False,
        has_reductions=False,
    )
    _adapter: XGBoostAdapter | None = None

    def __init__(
        self,
        out_dir: str | os.PathLike[str] | None = None,
        *args: Any,
        hyperparameters: Mapping[str, Any] | None = None,
        train_data: Any = None,
        validation_data: Any = None,
        **kwargs: Any,
    ) -> None:
        """SHAP values come from `train_data`, and predictions and labels from `validation_data`.

        Each is a `DMatrix`, or a pair of a path and "csv" or "libsvm".
        """
        self.hyperparameters = hyperparameters
        self.train_data = train_data
        self.validation_data = validation_data
        super().__init__(out_dir, *args, **kwargs)

    @classmethod
    def hook_from_config(cls, json_config_path: str | None = None) -> Hook:
        return cls.create_from_json_file(json_config_path)

    def before_training(self, model: Any) -> Any:
        self._activate()
        # On every worker, and now: making a DMatrix is a collective call.
        self.train_data = _matrix(self.train_data)
        self.validation_data = _matrix(self.validation_data)
        return model

    def after_iteration(self, model: Any, epoch: int, evals_log: Any) -> bool:
        """Returns False, which tells XGBoost to go on."""
        if self._adapter:
            self._adapter.record_round(model, evals_log, self)
        return False

    def after_training(self, model: Any) -> Any:
        self._flush()
        return model

    def _attach(self, recorder: Recorder, saver: Saver) -> None:
        self._adapter = recorder.adapter(XGBoostAdapter)
        saver.listen(self._adapter.tap, _XGBoostListener(saver))


def _matrix(data: Any) -> Any:
    if not isinstance(data, tuple):
        return data
    path = os.path.expanduser(data[0])
    kind = str(data[1]).lower().removeprefix("text/").removeprefix("x-")
    if kind == "csv":
        return xgboost.DMatrix(f"{path}?format=csv&label_column=0")
    if kind == "libsvm":
        return xgboost.DMatrix(f"{path}?format=libsvm")
    raise SMDebugValueError(f"the format of {path} must be 'csv' or 'libsvm', not {data[1]!r}")


class _XGBoostListener(SaverListener):
    """Saves the adapter's values, and its trees as smdebug's columns, such as `trees/Gain`."""

    def wants(self, role: str, source: str) -> bool:
        """Whether a due collection may have names that begin with `source`. A custom one may."""
        custom = self._saver.plan.custom()
        return any(source in each or each in custom for each in self._saver.current.due)

    def take(self, role: str, source: str, value: Any) -> None:
        if role == "trees":
            for column, cells in _tree_table(value).items():
                self._offer(f"trees/{column}", cells)
        else:
            self._offer(source, value)

    def _offer(self, name: str, value: Any) -> None:
        self._saver.offer(name, lambda: wrap_array(np.atleast_1d(np.array(value))))


_NO_VALUE = "nan"
"""In a column of text, where a node has no such thing."""


def _tree_table(numbered: list[tuple[int, Node]]) -> dict[str, list[Any]]:
    """A booster's trees as smdebug saves them: the columns of `Booster.trees_to_dataframe()`.

    There is a row for each node, in the order of trees and then of nodes.
    """
    rows = [_tree_row(tree, node) for tree, node in numbered]
    rows.sort(key=lambda row: (row["Tree"], row["Node"]))
    return {column: [row[column] for row in rows] for column in rows[0]} if rows else {}


def _tree_row(tree: int, node: Node) -> dict[str, Any]:
    def link(key: str) -> str:
        return f"{tree}-{node[key]}" if key in node else _NO_VALUE

    condition = node.get("split_condition", math.nan)
    is_categorical = isinstance(condition, list)
    return {
        "Tree": tree,
        "Node": node["nodeid"],
        "ID": link("nodeid"),
        "Feature": str(node.get("split", "Leaf")),
        "Split": math.nan if is_categorical else float(condition),
        "Yes": link("yes"),
        "No": link("no"),
        "Missing": link("missing"),
        "Gain": float(node["gain"] if "gain" in node else node["leaf"]),
        "Cover": float(node.get("cover", math.nan)),
        "Category": ",".join(map(str, condition)) if is_categorical else _NO_VALUE,
    }


_hooks = Hook._registry = HookRegistry(Hook.create_from_json_file)
get_hook = _hooks.get
set_hook = _hooks.set
del_hook = _hooks.delete
