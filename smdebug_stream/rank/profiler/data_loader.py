"""Times the waits for PyTorch's DataLoader."""

from __future__ import annotations

import functools
import sys
import time
from collections.abc import Callable
from typing import Any

from .. import patching

Arguments = dict[str, Any] | None
Listener = Callable[[str, float, Arguments], None]
"""Gets the span's name, its start and its arguments, as it ends. It lets no error out."""
_listeners: list[Listener] = []


def listen(listener: Listener) -> None:
    _listeners.append(listener)
    patching.apply("profiler.loader_start", functools.partial(_timed, "start", _workers))
    patching.apply("profiler.loader_wait", functools.partial(_timed, "wait", lambda _: None))


def forget(listener: Listener) -> None:
    if listener in _listeners:
        _listeners.remove(listener)


def _workers(loader: Any) -> Arguments:
    return {"workers": getattr(loader, "num_workers", 0)}


def _timed(
    name: str, describe: Callable[[Any], Arguments], original: patching.Function
) -> patching.Function:
    torch = sys.modules["torch"]

    def timed(self: Any) -> Any:
        if torch.compiler.is_compiling() or not _listeners:
            return original(self)
        began = time.time()
        result = original(self)
        for listener in _listeners:
            listener(name, began, describe(self))
        return result

    return timed
