"""Attaches the monitor to a script that `run` started, when and if the script begins to train.

This runs as every Python process of the job starts, so it imports next to nothing.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

from .rank.imports import quietly, when_imported


def _watch_for_optimizers(module: ModuleType) -> None:
    """A PyTorch process trains if it makes or loads an optimizer."""
    attached = False

    def attach() -> None:
        from .pytorch.hook import attach

        attach()

    def wrap(method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            nonlocal attached
            result = method(*args, **kwargs)
            if not attached:
                attached = True
                quietly(attach)
            return result

        return wrapper

    for name in ("__init__", "__setstate__"):
        setattr(module.Optimizer, name, wrap(getattr(module.Optimizer, name)))


def install() -> None:
    when_imported("torch.optim.optimizer", _watch_for_optimizers)
