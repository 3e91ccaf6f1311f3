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
from ..modes import ModeKeys
from . import json_files as files
from .collection import Collection, patterns
from .reductions import ReductionConfig
from .save_config import STEP_KEYS, SaveConfig

DEFAULT_OUT = "/opt/ml/output/tensors"
_TOP_KEYS = {
    "LocalPath": files.text,
    **dict.fromkeys(("HookParameters", "CollectionConfigurations", "S3Path", "S3OutputPath")),
}
_STEP_KEYS = {
    prefix + key: files.wholes if key == "save_steps" else files.whole
    for prefix in ("", *(f"{mode.name.lower()}." for mode in ModeKeys))
    for key in STEP_KEYS
}
_REDUCTION_KEYS = {
    "reductions": files.texts,
    "save_raw_tensor": files.flag,
    "save_shape": files.flag,
}
_SHARED_KEYS = {**_STEP_KEYS, **_REDUCTION_KEYS, "include_regex": files.texts}
_HOOK_FLAGS = ("save_all", "export_tensorboard", "dry_run")
_HOOK_KEYS = {
    **_SHARED_KEYS,
    **dict.fromkeys(_HOOK_FLAGS, files.flag),
    "include_workers": files.one_of("one", "all"),
    "tensorboard_dir": files.text,
}
_ENTRY_KEYS = {"CollectionName": files.text, "CollectionParameters": None}
_COLLECTION_KEYS = {**_SHARED_KEYS, "save_histogram": files.flag}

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
        arguments = {
            "out_dir": top.get("LocalPath", DEFAULT_OUT),
            "save_config": SaveConfig.from_dict(steps),
            "reduction_config": _reductions(given),
            "include_regex": patterns(given.get("include_regex")),
            "include_collections": [collection.name for collection in collections],
            "include_workers": given.get("include_workers", "one"),
            **{key: given.get(key, False) for key in _HOOK_FLAGS},
        }
    arguments["tensorboard_dir"] = given.get("tensorboard_dir") or _tensorboard_dir()
    return arguments, collections


def _parameters_by_collection(top: Mapping[str, Any], path: str) -> dict[str, dict[str, Any]]:
    """A collection that is listed twice gets the parameters of both."""
    listed = top.get("CollectionConfigurations", [])
    entries = listed if isinstance(listed, list) else [listed]
    found: dict[str, dict[str, Any]] = {}
    for index, item in enumerate(entries):
        where = f"CollectionConfigurations[{index}]"
        entry = files.section(item, _ENTRY_KEYS, where, path)
        if "CollectionName" not in entry:
            raise Error(f"{where} has no CollectionName")
        parameters = files.section(entry.get("CollectionParameters"), _COLLECTION_KEYS, where, path)
        found.setdefault(entry["CollectionName"], {}).update(parameters)
    return found


def _collection(name: str, given: Mapping[str, Any], hook_steps: Steps) -> Collection:
    has_own_steps = any(key in given for key in _STEP_KEYS)
    try:
        return Collection(
            name,
            given.get("include_regex"),
            reduction_config=_reductions(given),
            save_config=SaveConfig.from_dict(_steps(given, hook_steps)) if has_own_steps else None,
            save_histogram=given.get("save_histogram", True),
        )
    except Error as error:
        raise Error(f"the collection {name!r}: {error}") from None


def _steps(given: Mapping[str, Any], defaults: Steps) -> Steps:
    """Key by key, "train.save_interval" beats "save_interval", which beats the default."""
    steps = {mode: dict(arguments) for mode, arguments in defaults.items()}
    for mode, arguments in steps.items():
        for prefix in ("", f"{mode.name.lower()}."):
            arguments |= {key: given[prefix + key] for key in STEP_KEYS if prefix + key in given}
    return steps


def _reductions(given: Mapping[str, Any]) -> ReductionConfig | None:
    if not any(key in given for key in _REDUCTION_KEYS):
        return None
    defaults = {"save_raw_tensor": "reductions" not in given}
    listed = ",".join(given.get("reductions", ()))
    return ReductionConfig.from_dict({**defaults, **given, "reductions": listed})


def _tensorboard_dir() -> str | None:
    """Where a SageMaker job was told to put TensorBoard's files."""
    path = files.located("TENSORBOARD_CONFIG_FILE_PATH", "tensorboardoutputconfig.json")
    if not os.path.exists(path):
        return None
    with files.reading(path) as content:
        keys = {"LocalPath": files.text, "S3OutputPath": None}
        return files.section(content, keys, "the top level", path).get("LocalPath") or None
