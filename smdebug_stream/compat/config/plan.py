"""Decides, from a hook's arguments, which collections to save at a step, and what of a tensor."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..modes import ModeKeys
from .collection import Collection
from .reductions import ReductionConfig
from .save_config import DEFAULT_INTERVAL, SaveConfig

NEVER_REDUCED = ("losses", "metrics", "sm_metrics", "feature_importance", "average_shap")
"""The collections that the hook's `reduction_config` doesn't apply to."""
WHOLE = ReductionConfig(save_raw_tensor=True)


@dataclass(frozen=True, kw_only=True)
class Dialect:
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


LAYERED = Dialect(
    collections={
        "weights": ("^(?!gradient).*weight",),
        "biases": ("^(?!gradient).*bias",),
        "gradients": ("^gradient",),
        "losses": ("[Ll]oss_(?!input).*output",),
    },
    always=("losses",),
)
"""For frameworks that name tensors after layers: PyTorch and, with other losses, MXNet."""


class SaveSpec(NamedTuple):
    """What to save of one tensor: its values, its shape, and which reductions."""

    whole: bool = True
    shape: bool = False
    operations: tuple[str, ...] = ()
    """The reductions, such as "abs_max"."""


@dataclass
class Plan:
    """A hook's choices of what to save. They are pickled with the hook."""

    dialect: Dialect
    save_config: SaveConfig
    """For the collections that have none of their own, as is `reduction_config`."""
    reduction_config: ReductionConfig = field(default_factory=lambda: WHOLE)
    save_all: bool = False
    all_workers: bool = False
    """Whether every rank saves, and not only rank 0."""
    dry_run: bool = False
    include_regex: str | Iterable[str] | None = None
    """As the script gave it. The patterns in force are those of the collection "default"."""
    tensorboard_dir: str | None = None

    def __post_init__(self) -> None:
        built_in = {"default": (), "all": (), **self.dialect.collections}
        self.collections = {name: Collection(name, patterns) for name, patterns in built_in.items()}
        self.included = list(self.dialect.always)
        """The names of the collections that are saved. A script may change this very list."""

    @property
    def is_default(self) -> bool:
        """Whether it saves only the collections that are always saved."""
        return not self.save_all and set(self.included) == set(self.dialect.always)

    def get(self, name: str) -> Collection:
        if name not in self.collections:
            self.collections[name] = Collection(name)
        return self.collections[name]

    def include(self, names: Iterable[str]) -> None:
        for name in names:
            self.get(name)
            if name not in self.included:
                self.included.append(name)

    def set_patterns(self, name: str, patterns: str | Iterable[str] | None) -> None:
        """Save a collection of these patterns or, with none, leave it out."""
        self.get(name).include_regex = patterns  # type: ignore[assignment]
        if patterns:
            self.include([name])
        elif name in self.included:
            self.included.remove(name)

    def saved(self) -> list[Collection]:
        return [
            collection
            for name, collection in self.collections.items()
            if self.save_all or name in self.included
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

    def _is_custom(self, collection: Collection) -> bool:
        if collection.name == "default":
            return bool(collection.include_regex)
        return collection.name != "all" and collection.name not in self.dialect.collections

    def _steps(self, collection: Collection, mode: ModeKeys) -> SaveConfig:
        own = collection.save_config
        return own if own and own.mode_save_configs[mode] else self.save_config

    def _reductions(self, collection: Collection) -> ReductionConfig:
        if collection.reduction_config:
            return collection.reduction_config
        return WHOLE if collection.name in NEVER_REDUCED else self.reduction_config
