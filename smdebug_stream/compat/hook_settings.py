"""Exposes a hook's arguments as attributes, which smdebug's scripts read back and assign to.

They are kept in the hook's plan, so a change holds from the next step on.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Iterable
from typing import Any, ClassVar

from ..rank.hook import BaseHook
from .config.plan import LAYERED, WHOLE, Dialect, Plan
from .config.reductions import ReductionConfig
from .config.save_config import SaveConfig
from .exceptions import SMDebugTypeError


def one_or_several(names: str | Iterable[Any]) -> list[str]:
    """Flatten one name, or nested lists of names, into a list."""
    if isinstance(names, str):
        return [names]
    if not isinstance(names, Iterable):
        raise SMDebugTypeError(f"a collection's name must be text, not {names!r:.60}")
    return [name for each in names if each is not None for name in one_or_several(each)]


class HookSettings(BaseHook):
    """The base class that gives a hook `save_config`, `include_regex` and the like."""

    dialect: ClassVar[Dialect] = LAYERED
    out_dir: str | None = None

    @functools.cached_property
    def _plan(self) -> Plan:
        """For a subclass that assigns to an attribute before it calls the constructor."""
        return self._default_plan()

    def _default_plan(self) -> Plan:
        return Plan(self.dialect, SaveConfig(save_interval=self.dialect.interval))

    @property
    def save_config(self) -> SaveConfig:
        return self._plan.save_config

    @save_config.setter
    def save_config(self, given: Any) -> None:
        usual = SaveConfig(save_interval=self.dialect.interval)
        self._plan.save_config = SaveConfig.parse(given or usual)

    @property
    def reduction_config(self) -> ReductionConfig:
        if self._plan.reduction_config is WHOLE:  # the script may change what it gets
            self._plan.reduction_config = ReductionConfig(save_raw_tensor=True)
        return self._plan.reduction_config

    @reduction_config.setter
    def reduction_config(self, given: ReductionConfig | None) -> None:
        if not isinstance(given, ReductionConfig | None):
            raise SMDebugTypeError(f"reduction_config must be a ReductionConfig, not {given!r:.60}")
        self._plan.reduction_config = self._reductions_in_force(given or WHOLE)

    def _reductions_in_force(self, given: ReductionConfig) -> ReductionConfig:
        return given

    @property
    def include_collections(self) -> list[str]:
        """With those that the framework always saves."""
        return self._plan.included

    @include_collections.setter
    def include_collections(self, given: str | Iterable[str] | None) -> None:
        names = one_or_several(given or ())
        plan = self._plan
        plan.included = list(self.dialect.always)
        plan.include(names)
        if plan.include_regex:
            plan.include(["default"])

    @property
    def include_regex(self) -> str | Iterable[str] | None:
        return self._plan.include_regex

    @include_regex.setter
    def include_regex(self, given: str | Iterable[str] | None) -> None:
        if given or self._plan.include_regex:
            self._plan.set_patterns("default", given)
        self._plan.include_regex = given

    @property
    def save_all(self) -> bool:
        return self._plan.save_all

    @save_all.setter
    def save_all(self, given: bool) -> None:
        if given or self._plan.save_all:
            self._plan.set_patterns("all", ".*" if given else None)
        self._plan.save_all = bool(given)

    @property
    def save_all_workers(self) -> bool:
        """Whether `include_workers` is "all"."""
        return self._plan.all_workers

    @save_all_workers.setter
    def save_all_workers(self, given: bool) -> None:
        self._plan.all_workers = bool(given)

    @property
    def dry_run(self) -> bool:
        return self._plan.dry_run

    @dry_run.setter
    def dry_run(self, given: bool) -> None:
        self._plan.dry_run = bool(given)

    @property
    def tensorboard_dir(self) -> str | None:
        return self._plan.tensorboard_dir

    @tensorboard_dir.setter
    def tensorboard_dir(self, given: str | os.PathLike[str] | None) -> None:
        if given:
            self._export_tensorboard(given)

    def _export_tensorboard(self, directory: str | os.PathLike[str] | None) -> None:
        """By default into the run's own folder."""
        if self._recorder:
            run = self._recorder.location  # not known under `run`, whose bus chooses the same
            self._recorder.profiler.export_tensorboard(directory or (run and f"{run}/tensorboard"))
        usual = self.out_dir and os.path.join(self.out_dir, "tensorboard")
        self._plan.tensorboard_dir = os.fspath(directory) if directory else usual
