"""smdebug's hook for XGBoost, and its names for a booster's values."""

from __future__ import annotations

import math
import os
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import xgboost

from ..rank.recorder import Recorder
from ..rank.step.block import Block, held
from ..xgboost.adapter import RecordingCallback, XGBoostAdapter
from ..xgboost.rounds import Extras, Node
from .config.plan import WHOLE, Dialect
from .config.reductions import ReductionConfig
from .exceptions import SMDebugValueError
from .hook import CollectingHook, HookRegistry
from .saving.saver import Saver


class Hook(CollectingHook, RecordingCallback):
    """A callback for `xgboost.train`.

    hook = Hook("runs/a", validation_data=held_out)
    xgboost.train(parameters, data, evals=[(data, "train")], callbacks=[hook])
    """

    _framework = XGBoostAdapter.framework
    dialect = Dialect(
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
            extras = Extras(
                train_data=self.train_data,
                validation_data=self.validation_data,
                parameters=self.hyperparameters,
            )
            self._adapter.record_round(model, evals_log, extras)
        return False

    def after_training(self, model: Any) -> Any:
        if self._saver:
            self._saver.flush()
        return model

    def __getstate__(self) -> dict[str, Any]:
        left_out = dict.fromkeys(("hyperparameters", "train_data", "validation_data"))
        return super().__getstate__() | left_out

    def _reductions_in_force(self, given: ReductionConfig) -> ReductionConfig:
        if given is not WHOLE:
            text = "XGBoost's values are saved whole, so reduction_config is ignored"
            warnings.warn(text, stacklevel=3)
        return WHOLE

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


_STEMS = {
    "importance": ("feature_importance/",),
    "trees": ("trees/",),
    "predictions": ("predictions", "labels"),
    "shap": ("average_shap/", "full_shap/"),
}
"""For each costly thing that the adapter can compute, how the names of its values begin."""


class _XGBoostListener:
    """Gives the adapter's values smdebug's names, such as `trees/Gain`, and saves them."""

    def __init__(self, saver: Saver) -> None:
        self._saver = saver

    def begin(self, block: Block) -> None:
        """Everything comes through the tap."""

    def wants(self, role: str, source: Any) -> bool:
        """A collection whose members the user chose may ask for anything."""
        due = self._saver.current.due
        if not due:
            return False
        if any(collection in due for collection in self._saver.plan.custom()):
            return True
        return any(stem in collection for collection in due for stem in _STEMS[role])

    def take(self, role: str, source: Any, value: Any) -> None:
        if role == "parameters":
            for name, given in value.items():
                self._offer(f"hyperparameters/{name}", given if np.isscalar(given) else str(given))
        elif role == "trees":
            for column, cells in _tree_table(value).items():
                self._offer(f"trees/{column}", cells)
        elif role == "metric":
            self._offer(source, value)
        elif role == "importance":
            kind, feature = source
            self._offer(f"feature_importance/{kind}/{feature}", value)
        elif role in ("average_shap", "full_shap"):
            self._offer(f"{role}/{source}", value)
        else:
            self._offer(role, value)

    def _offer(self, name: str, value: Any) -> None:
        self._saver.offer(name, lambda: held(np.atleast_1d(np.array(value))))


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
