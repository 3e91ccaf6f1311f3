"""Sees the numbers that a script gives to W&B, TensorBoard, MLflow, Trainer or Lightning.

A rank stores them with its own steps (`saved_values.py`), and any other process hands them to its
`Observer`. Text and media are never read.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from . import patching, tracker_runs
from .patching.dynamo import not_compiled

MAX_NAMES = 1000
MAX_DEPTH = 4
TOO_MANY = f"Of the metrics that the script logs, only the first {MAX_NAMES:,} are recorded."

Numbers = Iterable[tuple[str, Any]]
"""Names, each with a float, or with a tensor that is on a device."""


def _mlflow_batch(call: Mapping[str, Any]) -> dict[str, Any]:
    metrics = call.get("metrics")
    listed: Iterable[Any] = metrics if isinstance(metrics, list | tuple) else ()
    return {metric.key: metric.value for metric in listed}


LOGGERS: dict[str, Callable[[Mapping[str, Any]], Any]] = {
    "logged.wandb": lambda call: call.get("data"),
    "logged.tensorboard": lambda call: {call.get("tag"): call.get("scalar_value")},
    "logged.tensorboard_group": lambda call: {call.get("main_tag"): call.get("tag_scalar_dict")},
    "logged.mlflow": lambda call: {call.get("key"): call.get("value")},
    "logged.mlflow_batch": _mlflow_batch,
    "logged.trainer": lambda call: call.get("logs"),
    "logged.lightning": lambda call: call.get("metrics"),
}
"""For each row of `patching/table.py`, what a call logs, given its arguments by name."""

_thread = threading.local()
_listener: Callable[[Numbers], None] | None = None


def listen(listener: Callable[[Numbers], None]) -> None:
    """Have each call's numbers given to this function, in place of an earlier one."""
    global _listener
    _listener = listener
    for row in LOGGERS:
        patching.apply(row, functools.partial(wrap_logger, row, None))


def wrap_logger(
    row: str, fallback: Callable[[Numbers], None] | None, original: patching.Function
) -> patching.Function:
    """Report the outermost call alone, since Trainer passes its metrics on to W&B.

    `fallback` gets the numbers while there is no listener.
    """
    names = list(inspect.signature(original).parameters)

    @not_compiled
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if _is_compiling():
            return original(*args, **kwargs)
        arguments = dict(zip(names, args, strict=False)) | kwargs
        if row.startswith("logged.mlflow"):
            tracker_runs.note_mlflow_run(arguments.get("run_id"))
        if getattr(_thread, "is_logging", False):
            return original(*args, **kwargs)
        if listener := _listener or fallback:
            with contextlib.suppress(Exception):
                listener(_numbers_of_call(row, arguments))
        _thread.is_logging = True
        try:
            return original(*args, **kwargs)
        finally:
            _thread.is_logging = False

    return wrapper


@not_compiled
def _is_compiling() -> bool:
    compiler = sys.modules.get("torch.compiler")
    return compiler is not None and bool(compiler.is_compiling())


def _numbers_of_call(row: str, arguments: Mapping[str, Any]) -> Numbers:
    """It is lazy, so that they are read inside the listener's error guard."""
    yield from _numbers(LOGGERS[row](arguments), "", 0)


def _numbers(metrics: Any, prefix: str, depth: int) -> Iterator[tuple[str, Any]]:
    """Each single number in a nested mapping. One on a device stays a tensor: `item` would wait."""
    if not isinstance(metrics, Mapping) or depth == MAX_DEPTH:
        return
    torch = sys.modules.get("torch")
    for key, value in metrics.items():
        if not isinstance(key, str):
            continue
        if torch and type(value) in (torch.Tensor, torch.nn.Parameter):
            if value.numel() != 1 or value.layout != torch.strided:
                continue
            if not value.is_cpu:
                yield prefix + key, value
                continue
            value = value.item()
        elif isinstance(value, np.ndarray | np.generic) and value.size == 1:
            value = value.item()
        if isinstance(value, float) or (isinstance(value, int) and value.bit_length() < 1000):
            yield prefix + key, float(value)
        else:
            yield from _numbers(value, f"{prefix}{key}/", depth + 1)
