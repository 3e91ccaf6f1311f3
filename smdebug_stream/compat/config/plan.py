"""Decides, from a hook's arguments, which collections to save at a step, and what of a tensor."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..exceptions import SMDebugTypeError
from ..modes import ModeKeys
from .collection import Collection
from .reductions import ReductionConfig, check_reduction_config
from .save_config import DEFAULT_INTERVAL, SaveConfig

NEVER_REDUCED = ("losses", "metrics", "sm_metrics", "feature_importance", "average_shap")
"""The collections that the hook's `reduction_config` doesn't apply to."""
WHOLE = ReductionConfig(save_raw_tensor=True)


@dataclass(frozen=True, kw_only=True)
class FrameworkDefaults:
    """smdebug's defaults for one framework: its built-in collections and its save interval."""

    collections: Mapping[str, tuple[str, ...]]
    """The built-in collections, with their patterns."""
    always: tuple[str, ...]
    """Those that are saved without being asked for."""
    interval: int = DEFAULT_INTERVAL
    sets_mode: bool = False
    """Whether the mode follows the job by itself, and not `set_mode`."""
    has_batches: bool = True
    """Whether a job has batches of evaluation beside its training steps."""
    has_reductions: bool = True
    """Whether the hook's `reduction_config` applies. If not, it is ignored with a warning."""


TORCH_DEFAULTS = FrameworkDefaults(
    collections={
        "weights": ("^(?!gradient).*weight",),
        "biases": ("^(?!gradient).*bias",),
        "gradients": ("^gradient",),
        "losses": ("[Ll]oss_(?!input).*output",),
    },
    always=("losses",),
)
"""PyTorch's defaults. MXNet's differ only in the pattern for losses."""


class SaveSpec(NamedTuple):
    """What to save of one tensor: its values, its shape, and which reductions."""

    whole: bool = True
    shape: bool = False
    operations: tuple[str, ...] = ()
    """The reductions, such as "abs_max"."""


def as_names(names: str | Iterable[Any]) -> list[str]:
    """Flatten one collection's name, or nested lists of names, into a list."""
    if isinstance(names, str):
        return [names]
    if not isinstance(names, Iterable):
        raise SMDebugTypeError(f"a collection's name must be text, not {names!r:.60}")
    return [name for each in names if each is not None for name in as_names(each)]


class SavePlan:
    """A hook's arguments that say what to save, and the collections that follow from them.

    The hook exposes these attributes as its own. smdebug's scripts assign to them at any time, and
    a change holds from the next step on. The plan is pickled with the hook.
    """

    save_config: SaveConfig
    """For the collections that have none of their own, as is `reduction_config`."""
    reduction_config: ReductionConfig
    include_collections: list[str]
    """The names of the saved collections, including those that the framework always saves."""
    include_regex: str | Iterable[str] | None = None
    """As the script gave it. The patterns in force are those of the collection "default"."""
    save_all = False
    save_all_workers = False
    """Whether every rank saves, and not only rank 0."""
    dry_run = False
    tensorboard_dir: str | None = None

    def __init__(self, defaults: FrameworkDefaults, **settings: Any) -> None:
        self.defaults = defaults
        built_in = {"default": (), "all": (), **defaults.collections}
        self.collections = {name: Collection(name, patterns) for name, patterns in built_in.items()}
        unset = dict.fromkeys(("save_config", "reduction_config", "include_collections"))
        for name, value in (unset | settings).items():
            setattr(self, name, value)

    def __setattr__(self, name: str, value: Any) -> None:
        """Validate a setting, and bring the collections in line with it."""
        if name == "save_config":
            value = SaveConfig.parse(value or SaveConfig(save_interval=self.defaults.interval))
        elif name == "reduction_config":
            check_reduction_config(value)
            if value and not self.defaults.has_reductions:
                text = "XGBoost's values are saved whole, so reduction_config is ignored"
                warnings.warn(text, stacklevel=3)
                value = None
            value = value or ReductionConfig(save_raw_tensor=True)
        elif name == "include_collections":
            names = [*self.defaults.always, *as_names(value or ())]
            if self.include_regex:
                names.append("default")
            value = [self.get(each).name for each in dict.fromkeys(names)]
        elif name == "include_regex" and (value or self.include_regex):
            self._set_patterns("default", value)
        elif name == "save_all" and (value or self.save_all):
            self._set_patterns("all", ".*" if value else None)
        is_flag = name in ("save_all", "save_all_workers", "dry_run")
        super().__setattr__(name, bool(value) if is_flag else value)

    @property
    def is_default(self) -> bool:
        """Whether it saves only the collections that are always saved."""
        return not self.save_all and set(self.include_collections) == set(self.defaults.always)

    def get(self, name: str) -> Collection:
        if name not in self.collections:
            self.collections[name] = Collection(name)
        return self.collections[name]

    def saved(self) -> list[Collection]:
        return [
            collection
            for name, collection in self.collections.items()
            if self.save_all or name in self.include_collections
        ]

    def due(self, mode: ModeKeys, mode_step: int) -> list[Collection]:
        """The collections that are saved at a step."""
        return [
            collection
            for collection in self.saved()
            if self._steps(collection, mode).should_save_step(mode, mode_step)
        ]

    def save_spec(self, name: str, due: Iterable[Collection]) -> SaveSpec | None:
        """All that any of these collections wants of the tensor, or None if they want nothing."""
        configs = [self._reductions(collection) for collection in due if name in collection]
        operations = [operation for config in configs for operation in config.operations]
        spec = SaveSpec(
            whole=any(config.save_raw_tensor for config in configs),
            shape=any(config.save_shape for config in configs),
            operations=tuple(dict.fromkeys(operations)),
        )
        return spec if any(spec) else None

    def custom(self) -> list[Collection]:
        """The saved collections whose members the user chose."""
        return [collection for collection in self.saved() if self._is_custom(collection)]

    def to_json(self) -> dict[str, Any]:
        """Each collection's settings, with the hook's filled in where it has none."""
        described = {}
        for name, collection in self.collections.items():
            settings = collection.to_json_dict()
            settings["reduction_config"] = self._reductions(collection).to_json_dict()
            settings["save_config"] = (collection.save_config or self.save_config).to_json_dict()
            described[name] = settings
        return described

    def _set_patterns(self, name: str, patterns: Any) -> None:
        """Save a collection with these patterns or, with none, stop saving it."""
        self.get(name).include_regex = patterns
        if patterns and name not in self.include_collections:
            self.include_collections.append(name)
        elif not patterns and name in self.include_collections:
            self.include_collections.remove(name)

    def _is_custom(self, collection: Collection) -> bool:
        if collection.name == "default":
            return bool(collection.include_regex)
        return collection.name != "all" and collection.name not in self.defaults.collections

    def _steps(self, collection: Collection, mode: ModeKeys) -> SaveConfig:
        own = collection.save_config
        return own if own and own.mode_save_configs[mode] else self.save_config

    def _reductions(self, collection: Collection) -> ReductionConfig:
        if collection.reduction_config:
            return collection.reduction_config
        return WHOLE if collection.name in NEVER_REDUCED else self.reduction_config
