"""Records the numbers that a script gives to W&B, TensorBoard, MLflow, Trainer or Lightning.

Each becomes `scalars/<name>` in the step that is under way or has just ended, whatever step the
script gives its tracker. Text and media are never read.
"""

from __future__ import annotations

import inspect
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from ...rank import patching
from ...rank.hook import save_value
from ...rank.recorder import Recorder
from ...rank.step.block import StepBlock
from ..compiler import not_compiled
from ..tensors.dtypes import PLAIN
from ..tensors.reader import TensorReader

MAX_NAMES = 1000
MAX_DEPTH = 4
TOO_MANY = f"Of the metrics that the script logs, only the first {MAX_NAMES:,} are recorded."

Metrics = Callable[[Mapping[str, Any]], Any]
"""Given a call's arguments by name, returns what it logs, as a mapping."""


def _mlflow_batch(call: Mapping[str, Any]) -> dict[str, Any]:
    metrics = call.get("metrics")
    listed: Iterable[Any] = metrics if isinstance(metrics, list | tuple) else ()
    return {metric.key: metric.value for metric in listed}


LOGGERS: dict[str, Metrics] = {
    "logged.wandb": lambda call: call.get("data"),
    "logged.tensorboard": lambda call: {call.get("tag"): call.get("scalar_value")},
    "logged.tensorboard_group": lambda call: {call.get("main_tag"): call.get("tag_scalar_dict")},
    "logged.mlflow": lambda call: {call.get("key"): call.get("value")},
    "logged.mlflow_batch": _mlflow_batch,
    "logged.trainer": lambda call: call.get("logs"),
    "logged.lightning": lambda call: call.get("metrics"),
}
"""For each row of `rank/patching/table.py`, how to read a call."""

_thread = threading.local()


def reporting(metrics: Metrics, report: Callable[[Metrics, Any], None]) -> patching.Wrap:
    """Make a wrapper that reports the outermost call alone: Trainer passes its metrics to W&B."""

    def wrap(original: patching.Function) -> patching.Function:
        names = list(inspect.signature(original).parameters)

        @not_compiled
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or getattr(_thread, "is_logging", False):
                return original(*args, **kwargs)
            report(metrics, dict(zip(names, args, strict=False)) | kwargs)
            _thread.is_logging = True
            try:
                return original(*args, **kwargs)
            finally:
                _thread.is_logging = False

        return wrapper

    return wrap


class LoggedMetrics:
    """Saves the numbers of each call. One that goes to several trackers is saved once."""

    def __init__(self, recorder: Recorder, reader: TensorReader) -> None:
        self._recorder = recorder
        self._reader = reader
        self._latest: dict[str, tuple[int, Any]] = {}
        """By name, the step count and the value that were last saved."""

    def on_call(self, metrics: Metrics, arguments: Mapping[str, Any]) -> None:
        recorder = self._recorder
        if threading.get_ident() != recorder.heartbeat.thread:  # a tracker's own system metrics
            return
        begun = recorder.step + (recorder.train is not None)
        for name, value in _numbers(metrics(arguments), "", 0):
            if name not in self._latest and len(self._latest) == MAX_NAMES:
                recorder.note(TOO_MANY)
                continue
            is_on_device = isinstance(value, torch.Tensor)
            saved = begun, None if is_on_device else value
            if is_on_device or self._latest.get(name) != saved:
                self._latest[name] = saved
                save_value(recorder, "scalars", name, value, self._add)

    def _add(self, block: StepBlock, entry: int, value: Any) -> None:
        if isinstance(value, torch.Tensor):
            self._reader.measure_saved(block, entry, value.detach().clone())
        else:
            block.add_array(entry, np.array(value))


def _numbers(metrics: Any, prefix: str, depth: int) -> Iterator[tuple[str, float | torch.Tensor]]:
    """Each single number in a nested mapping. One on a device stays a tensor: `item` would wait."""
    if not isinstance(metrics, Mapping) or depth == MAX_DEPTH:
        return
    for key, value in metrics.items():
        if not isinstance(key, str):
            continue
        if type(value) in PLAIN and value.numel() == 1 and value.layout == torch.strided:
            value = value.item() if value.is_cpu else value
        elif isinstance(value, np.ndarray | np.generic) and value.size == 1:
            value = value.item()
        elif isinstance(value, torch.Tensor):
            continue
        if isinstance(value, torch.Tensor):
            yield prefix + key, value
        elif isinstance(value, float) or (isinstance(value, int) and value.bit_length() < 1000):
            yield prefix + key, float(value)
        else:
            yield from _numbers(value, f"{prefix}{key}/", depth + 1)
