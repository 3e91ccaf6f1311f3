"""Tells a model's state from the other things that scripts save, such as predictions or a cache."""

from __future__ import annotations

import dataclasses
import sys
from collections import deque
from collections.abc import Callable
from itertools import islice
from typing import Any, Literal

Contents = Literal["weights", "optimizer"]

MAX_ITEMS = 32
"""How many items of one container are looked at."""
MAX_CONTAINERS = 32


def contents_of(saved: object, is_a_weight: Callable[[str], bool]) -> Contents | None:
    """Whether an object holds weights, only an optimizer's state, or neither.

    `is_a_weight` is asked about the keys under which there are tensors.
    """
    torch = sys.modules["torch"]
    found: Contents | None = None
    containers = deque([[("", saved)]])
    for _ in range(MAX_CONTAINERS):
        for key, value in containers.popleft() if containers else ():
            kind = type(value)  # `isinstance` would run the code of a proxy
            if issubclass(kind, torch.nn.Module | torch.nn.Parameter):
                return "weights"
            if issubclass(kind, torch.Tensor):
                if type(key) is str and is_a_weight(key):
                    return "weights"
            elif issubclass(kind, torch.optim.Optimizer) or _is_optimizer_state(value):
                found = "optimizer"
            elif items := _first_items(value):
                containers.append(items)
    return found


def _is_optimizer_state(value: Any) -> bool:
    return type(value) is dict and "param_groups" in value


def _first_items(value: Any) -> list[tuple[Any, Any]]:
    kind = type(value)
    if issubclass(kind, dict):
        return list(islice(dict.items(value), MAX_ITEMS))
    if issubclass(kind, list | tuple):
        return list(enumerate(islice(value, MAX_ITEMS)))
    return _first_items(getattr(value, "__dict__", None)) if dataclasses.is_dataclass(kind) else []
