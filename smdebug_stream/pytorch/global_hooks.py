"""Keeps our hooks on all modules out of the way of `torch.compile` and `torch.export`."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

from torch.utils.hooks import RemovableHandle

from ..rank import patching

_handles: list[RemovableHandle] = []


def add(*handles: RemovableHandle) -> None:
    """Take note of hooks that have been registered for all modules."""
    warnings.filterwarnings(
        "ignore", r"Using `torch.compile\(module\)` when there are global hooks"
    )
    _handles.extend(handles)
    patching.apply("torch.export", _without_hooks)


def _without_hooks(original: patching.Function) -> patching.Function:
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        with contextlib.ExitStack() as stack:
            for handle in _handles:
                stack.enter_context(_temporarily_removed(handle))
            return original(*args, **kwargs)

    return wrapper


@contextlib.contextmanager
def _temporarily_removed(handle: RemovableHandle) -> Iterator[None]:
    """Take a hook off for a while. It returns to its old place among the script's own hooks."""
    hooks = handle.hooks_dict_ref()
    if hooks is None or handle.id not in hooks:
        yield
        return
    order = list(hooks)
    later = order[order.index(handle.id) + 1 :]
    function = hooks.pop(handle.id)
    try:
        yield
    finally:
        hooks[handle.id] = function
        for key in later:
            if key in hooks:
                hooks.move_to_end(key)
