"""smdebug's collections: named groups of tensors, each with its own save steps and reductions."""

from __future__ import annotations

import json
import re
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from ..exceptions import SMDebugValueError
from .reductions import ReductionConfig, check_reduction_config
from .save_config import SaveConfig


class CollectionKeys:
    """The names of the built-in collections. No framework has them all."""

    DEFAULT = "default"
    ALL = "all"
    WEIGHTS = "weights"
    BIASES = "biases"
    GRADIENTS = "gradients"
    LOSSES = "losses"
    INPUTS = "inputs"
    OUTPUTS = "outputs"
    LAYERS = "layers"
    OPTIMIZER_VARIABLES = "optimizer_variables"
    METRICS = "metrics"
    SM_METRICS = "sm_metrics"
    TENSORFLOW_SUMMARIES = "tensorflow_summaries"
    HYPERPARAMETERS = "hyperparameters"
    PREDICTIONS = "predictions"
    LABELS = "labels"
    TREES = "trees"
    FEATURE_IMPORTANCE = "feature_importance"
    AVERAGE_SHAP = "average_shap"
    FULL_SHAP = "full_shap"


def patterns(given: str | Iterable[str] | None) -> list[str]:
    """One regular expression or several, as a list of ones that are all valid."""
    listed = [given] if isinstance(given, str) else list(given or ())
    for pattern in listed:
        try:
            re.compile(pattern)
        except (re.error, TypeError) as error:
            raise SMDebugValueError(f"{pattern!r} is not a regular expression: {error}") from None
    return listed


class Collection:
    """A group of tensors to save: those listed by name, and those whose name matches a pattern."""

    include_regex: list[str]
    tensor_names: set[str]
    save_config: SaveConfig | None

    def __init__(
        self,
        name: str,
        include_regex: str | Iterable[str] | None = None,
        tensor_names: Iterable[str] | None = None,
        reduction_config: ReductionConfig | None = None,
        save_config: Any = None,
        save_histogram: bool = True,
    ) -> None:
        self.name = name
        self.save_histogram = save_histogram
        self.include_regex = include_regex  # type: ignore[assignment]
        self.tensor_names = tensor_names  # type: ignore[assignment]
        self.reduction_config = reduction_config
        self.save_config = save_config
        self.modules: list[tuple[Callable[[], Any], str]] = []
        """Weak references to PyTorch modules, each with "input" or "output". The hook turns them
        into patterns once it knows the modules' names."""

    def __setattr__(self, name: str, value: Any) -> None:
        """Scripts assign to these attributes, so they are checked and put in one form here."""
        if name == "include_regex":
            value = patterns(value)
        elif name == "tensor_names":
            value = {value} if isinstance(value, str) else set(value or ())
        elif name == "save_config" and value is not None:
            value = SaveConfig.parse(value)
        elif name == "reduction_config":
            check_reduction_config(value)
        super().__setattr__(name, value)

    def __contains__(self, name: str) -> bool:
        if name in self.tensor_names:
            return True
        return any(re.search(pattern, name) for pattern in self.include_regex)

    def include(self, t: str | Iterable[str]) -> None:
        """Add a pattern, or several."""
        for pattern in patterns(t):
            if pattern not in self.include_regex:
                self.include_regex.append(pattern)

    def add_tensor_name(self, tname: str) -> None:
        self.tensor_names.add(tname)

    def remove_tensor_name(self, tname: str) -> None:
        self.tensor_names.discard(tname)

    def has_tensor_name(self, tname: str) -> bool:
        return tname in self.tensor_names

    def add_module_tensors(self, module: Any, inputs: bool = False, outputs: bool = True) -> None:
        """Add what goes into or comes out of a PyTorch module."""
        for side in _sides(inputs, outputs):
            self.modules.append((weakref.ref(module), side))

    def add_block_tensors(self, block: Any, inputs: bool = False, outputs: bool = True) -> None:
        """Add what goes into or comes out of a Gluon block."""
        for side in _sides(inputs, outputs):
            self.include(f"^{re.escape(block.name)}_{side}_")

    def add_keras_layer(self, layer: Any, inputs: bool = False, outputs: bool = True) -> None:
        """Add what goes into or comes out of a Keras layer."""
        for side in _sides(inputs, outputs):
            self.include(f"^{re.escape(layer.name)}/{side}s")

    def add(self, arg: Any) -> None:
        """Add a Keras variable, or a list of them."""
        variables = arg if isinstance(arg, list | tuple | set) else [arg]
        for variable in variables:
            path = getattr(variable, "path", None) or variable.name.removesuffix(":0")
            layer_and_name = "/".join(path.split("/")[-2:])
            self.include(f"weights/{re.escape(layer_and_name)}:0$")

    def to_json_dict(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "include_regex": list(self.include_regex),
            "tensor_names": sorted(self.tensor_names),
            "reduction_config": self.reduction_config and self.reduction_config.to_json_dict(),
            "save_config": self.save_config and self.save_config.to_json_dict(),
            "save_histogram": self.save_histogram,
        }

    def to_json(self) -> str:
        return json.dumps(self.to_json_dict())

    @classmethod
    def from_dict(cls, params: Mapping[str, Any]) -> Collection:
        arguments = dict(params)
        if reductions := params.get("reduction_config"):
            arguments["reduction_config"] = ReductionConfig.from_dict(reductions)
        return cls(**arguments)

    @classmethod
    def from_json(cls, json_str: str) -> Collection:
        return cls.from_dict(json.loads(json_str))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"modules": []}  # weak references can't be pickled

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Collection) and self.to_json_dict() == other.to_json_dict()

    def __hash__(self) -> int:
        return hash(self.name)

    def __repr__(self) -> str:
        return f"<Collection {self.name} of {self.include_regex + sorted(self.tensor_names)}>"


def _sides(inputs: bool, outputs: bool) -> list[str]:
    wanted = {"input": inputs, "output": outputs}
    return [side for side in wanted if wanted[side]]
