"""smdebug's `SaveConfig`, which says at which steps a collection is saved."""

from __future__ import annotations

import json
import operator
from collections.abc import Iterable, Mapping
from typing import Any

from ..exceptions import SMDebugTypeError, SMDebugValueError
from ..modes import ModeKeys, as_mode

DEFAULT_INTERVAL = 500
STEP_KEYS = ("save_interval", "start_step", "end_step", "save_steps")


def _whole(value: Any, name: str, lowest: int = 0) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise SMDebugTypeError(f"{name} must be a whole number, not {value!r:.60}") from None
    if number < lowest:
        raise SMDebugValueError(f"{name} must be {lowest} or more, not {number}")
    return number


class SaveConfigMode:
    """Which steps of one mode are saved.

    They are those in `save_steps`, and the multiples of `save_interval` from `start_step` on and
    before `end_step`.
    """

    def __init__(
        self,
        save_interval: int | None = None,
        start_step: int | None = None,
        end_step: int | None = None,
        save_steps: Iterable[int] | None = None,
    ) -> None:
        if save_interval is None:
            save_interval = DEFAULT_INTERVAL
        self.save_interval = _whole(save_interval, "save_interval", lowest=1)
        self.start_step = 0 if start_step is None else _whole(start_step, "start_step")
        self.end_step = None if end_step is None else _whole(end_step, "end_step")
        if not isinstance(save_steps, Iterable | None):
            raise SMDebugTypeError(f"save_steps must be a list of steps, not {save_steps!r:.60}")
        listed = () if save_steps is None else save_steps
        self.save_steps = [_whole(step, "each of save_steps") for step in listed]

    def should_save_step(self, step_num: int) -> bool:
        if step_num in self.save_steps:
            return True
        within = self.start_step <= step_num and (self.end_step is None or step_num < self.end_step)
        return within and step_num % self.save_interval == 0

    def to_json_dict(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in STEP_KEYS}

    @classmethod
    def from_dict(
        cls, params: Mapping[str, Any], default_values: Mapping[str, Any] | None = None
    ) -> SaveConfigMode:
        return cls(**{**(default_values or {}), **params})

    def __eq__(self, other: object) -> bool:
        return isinstance(other, SaveConfigMode) and vars(self) == vars(other)

    def __repr__(self) -> str:
        return f"SaveConfigMode({', '.join(f'{key}={value}' for key, value in vars(self).items())})"


class SaveConfig:
    """Which steps are saved, as a `SaveConfigMode` for each mode.

    If a collection's `SaveConfig` leaves out a mode, the hook's `SaveConfig` applies to it.
    """

    def __init__(
        self,
        mode_save_configs: Mapping[Any, SaveConfigMode | None] | None = None,
        save_interval: int | None = None,
        start_step: int | None = None,
        end_step: int | None = None,
        save_steps: Iterable[int] | None = None,
    ) -> None:
        if not isinstance(mode_save_configs, Mapping | None):
            raise SMDebugTypeError(
                "SaveConfig's first argument is a dict by mode; name the others: save_interval=…"
            )
        self.mode_save_configs: dict[ModeKeys, SaveConfigMode | None] = dict.fromkeys(ModeKeys)
        if mode_save_configs is None:
            steps = SaveConfigMode(save_interval, start_step, end_step, save_steps).to_json_dict()
            mode_save_configs = {mode: SaveConfigMode(**steps) for mode in ModeKeys}
        for mode, config in mode_save_configs.items():
            if config is not None:
                self.set_save_config(mode, config)

    def get_save_config(self, mode: ModeKeys) -> SaveConfigMode:
        return self.mode_save_configs[mode] or SaveConfigMode()

    def set_save_config(self, mode: ModeKeys, save_config_mode: SaveConfigMode) -> None:
        if not isinstance(save_config_mode, SaveConfigMode):
            raise SMDebugTypeError(f"a mode needs a SaveConfigMode, not {save_config_mode!r:.60}")
        self.mode_save_configs[as_mode(mode)] = save_config_mode

    def should_save_step(self, mode: ModeKeys, step_num: int) -> bool:
        return self.get_save_config(mode).should_save_step(step_num)

    def to_json_dict(self) -> dict[str, Any]:
        return {
            mode.name: config and config.to_json_dict()
            for mode, config in self.mode_save_configs.items()
        }

    def to_json(self) -> str:
        return json.dumps(self.to_json_dict())

    @classmethod
    def from_dict(
        cls, params: Mapping[Any, Any], default_values: Mapping[str, Any] | None = None
    ) -> SaveConfig:
        by_mode = dict(params)
        for mode, config in params.items():
            if isinstance(config, Mapping):
                by_mode[mode] = SaveConfigMode.from_dict(config, default_values)
        return cls(by_mode)

    @classmethod
    def from_json(cls, json_str: str) -> SaveConfig:
        return cls.from_dict(json.loads(json_str))

    @classmethod
    def parse(cls, obj: Any) -> SaveConfig:
        """From None, a `SaveConfig`, a `SaveConfigMode` for all modes, or a dict by mode."""
        if isinstance(obj, SaveConfigMode):
            return cls(dict.fromkeys(ModeKeys, obj))
        if isinstance(obj, Mapping):
            return cls.from_dict(obj)
        if not isinstance(obj, SaveConfig | None):
            raise SMDebugTypeError(
                f"save_config must be a SaveConfig, a SaveConfigMode or a dict, not {obj!r:.60}"
            )
        return obj or cls()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, SaveConfig) and vars(self) == vars(other)

    def __repr__(self) -> str:
        return f"SaveConfig({self.mode_save_configs})"
