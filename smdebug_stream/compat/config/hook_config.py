"""Reads smdebug's debughookconfig.json, which looks like this:

{
    "LocalPath": "runs/a",
    "HookParameters": {"save_interval": "100", "eval.save_interval": "10"},
    "CollectionConfigurations": [
        {"CollectionName": "weights", "CollectionParameters": {"reductions": "mean,abs_max"}}
    ]
}
"""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from ...errors import Error
from ...rules import binding
from ..modes import ModeKeys
from . import json_files as files
from .collection import Collection, patterns
from .reductions import ReductionConfig
from .save_config import STEP_KEYS, SaveConfig, SaveConfigMode

DEFAULT_OUT = "/opt/ml/output/tensors"
_TOP_KEYS = ("LocalPath", "HookParameters", "CollectionConfigurations", "S3Path", "S3OutputPath")
_MODE_PREFIXES = {mode: f"{mode.name.lower()}." for mode in ModeKeys}
_STEP_KEYS = [prefix + key for prefix in ("", *_MODE_PREFIXES.values()) for key in STEP_KEYS]
_REDUCTION_KEYS = ("reductions", "save_raw_tensor", "save_shape")
_SHARED_KEYS = (*_STEP_KEYS, *_REDUCTION_KEYS, "include_regex")
_HOOK_FLAGS = ("save_all", "export_tensorboard", "dry_run")
_HOOK_KEYS = (*_SHARED_KEYS, *_HOOK_FLAGS, "include_workers", "tensorboard_dir")
_COLLECTION_KEYS = (*_SHARED_KEYS, "save_histogram")

Steps = dict[ModeKeys, dict[str, Any]]
"""For each mode, the arguments of its `SaveConfigMode`."""


def default_path() -> str:
    return files.located("SMDEBUG_CONFIG_FILE_PATH", "debughookconfig.json")


def turned_off() -> bool:
    return not files.flag(os.environ.get("USE_SMDEBUG") or True, "USE_SMDEBUG")


def load(path: str, interval: int) -> tuple[dict[str, Any], list[Collection]]:
    """The hook's arguments, and what the file says of each collection.

    `interval` is the framework's default for `save_interval`.
    """
    with files.reading(path) as content:
        top = files.section(content, _TOP_KEYS, "the top level", path)
        given = files.section(top.get("HookParameters"), _HOOK_KEYS, "HookParameters", path)
        steps = _steps(given, {mode: {"save_interval": interval} for mode in ModeKeys})
        collections = [
            _collection(name, parameters, steps)
            for name, parameters in _parameters_by_collection(top, path).items()
        ]
        workers = files.text(given.get("include_workers", "one"), "include_workers")
        arguments = {
            "out_dir": files.text(top.get("LocalPath", DEFAULT_OUT), "LocalPath"),
            "save_config": _save_config(steps),
            "reduction_config": _reductions(given),
            "include_regex": patterns(files.listed(given.get("include_regex", ""))),
            "include_collections": [collection.name for collection in collections],
            "include_workers": binding.choose(workers, ("one", "all"), "value", "include_workers"),
            "tensorboard_dir": files.text(given.get("tensorboard_dir", ""), "tensorboard_dir"),
        }
        for key in _HOOK_FLAGS:
            arguments[key] = files.flag(given.get(key, False), key)
    arguments["tensorboard_dir"] = arguments["tensorboard_dir"] or _tensorboard_dir()
    return arguments, collections


def _parameters_by_collection(top: Mapping[str, Any], path: str) -> dict[str, dict[str, Any]]:
    """A collection that is listed twice gets the parameters of both."""
    listed = top.get("CollectionConfigurations", [])
    entries = listed if isinstance(listed, list) else [listed]
    found: dict[str, dict[str, Any]] = {}
    for index, item in enumerate(entries):
        where = f"CollectionConfigurations[{index}]"
        entry = files.section(item, ("CollectionName", "CollectionParameters"), where, path)
        if "CollectionName" not in entry:
            raise Error(f"{where} has no CollectionName")
        parameters = files.section(entry.get("CollectionParameters"), _COLLECTION_KEYS, where, path)
        name = files.text(entry["CollectionName"], f"{where}.CollectionName")
        found.setdefault(name, {}).update(parameters)
    return found


def _collection(name: str, given: Mapping[str, Any], hook_steps: Steps) -> Collection:
    has_own_steps = any(key in given for key in _STEP_KEYS)
    try:
        return Collection(
            name,
            files.listed(given.get("include_regex", "")),
            reduction_config=_reductions(given),
            save_config=_save_config(_steps(given, hook_steps)) if has_own_steps else None,
            save_histogram=files.flag(given.get("save_histogram", True), "save_histogram"),
        )
    except Error as error:
        raise Error(f"the collection {name!r}: {error}") from None


def _steps(given: Mapping[str, Any], defaults: Steps) -> Steps:
    """Key by key, "train.save_interval" beats "save_interval", which beats the default."""
    plain = _step_arguments(given, prefix="")
    return {
        mode: defaults[mode] | plain | _step_arguments(given, prefix)
        for mode, prefix in _MODE_PREFIXES.items()
    }


def _step_arguments(given: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    arguments: dict[str, Any] = {}
    for argument in STEP_KEYS:
        key = prefix + argument
        if key not in given:
            continue
        if argument == "save_steps":
            arguments[argument] = [files.whole(step, key) for step in files.listed(given[key])]
        else:
            arguments[argument] = files.whole(given[key], key)
    return arguments


def _save_config(steps: Steps) -> SaveConfig:
    return SaveConfig({mode: SaveConfigMode(**arguments) for mode, arguments in steps.items()})


def _reductions(given: Mapping[str, Any]) -> ReductionConfig | None:
    if not any(key in given for key in _REDUCTION_KEYS):
        return None
    whole = given.get("save_raw_tensor", "reductions" not in given)
    return ReductionConfig.from_dict(
        {
            "reductions": ",".join(files.listed(given.get("reductions", ""))),
            "save_raw_tensor": files.flag(whole, "save_raw_tensor"),
            "save_shape": files.flag(given.get("save_shape", False), "save_shape"),
        }
    )


def _tensorboard_dir() -> str | None:
    """Where a SageMaker job was told to put TensorBoard's files."""
    path = files.located("TENSORBOARD_CONFIG_FILE_PATH", "tensorboardoutputconfig.json")
    if not os.path.exists(path):
        return None
    with files.reading(path) as content:
        given = files.section(content, ("LocalPath", "S3OutputPath"), "the top level", path)
        return files.text(given.get("LocalPath", ""), "LocalPath") or None
