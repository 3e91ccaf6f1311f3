"""A copy of a model that can be run again without the model's noticing.

It shares the weights' memory, but not their gradients or versions. It has its own buffers, lists
and counters, and no hook, wrapper or compiled code.
"""

from __future__ import annotations

import copy
from collections import OrderedDict, deque
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn import Module

from ..model import wrappers
from ..tensors.addresses import PLAIN

_BOUND_TO_THE_MODEL = ("forward", "_compiled_call_impl")
_CONTAINERS = (list, dict, set, deque)
_EXCHANGES_UNSEEN = ("horovod.", "smdistributed.")
"""Libraries whose layers reach other ranks without going through torch's dispatcher."""


def can_stand_in_for(module: Module) -> bool:
    """Whether all its weights are whole on this rank, just now."""
    for _, layer in _layers(module, "", set()):
        if type(layer).__module__.startswith(_EXCHANGES_UNSEEN):
            return False
        if isinstance(layer, torch.jit.ScriptModule):
            return False
        for tensor in _own_parameters(layer).values():
            is_whole = tensor is None or (type(tensor) in PLAIN and _has_cells(tensor))
            if not is_whole:
                return False
    return True


class ModelCopy:
    def __init__(self, module: Module, path: str) -> None:
        layers = list(_layers(module, path, set()))
        self._copies = {id(layer): object.__new__(type(layer)) for _, layer in layers}
        self._tensors: dict[int, torch.Tensor] = {}
        self.is_altered = any(map(_has_additions, module.modules()))
        """Whether the model runs code that the copy doesn't."""
        for _, layer in layers:
            self._fill(self._copies[id(layer)], layer)
        self.model = self._copies[id(wrappers.core(module))]
        self.layers = [(own_path, self._copies[id(layer)]) for own_path, layer in layers]
        self.trained = [each for each in self._tensors.values() if each.requires_grad]

    def _fill(self, own: Module, layer: Module) -> None:
        state = vars(own)
        for name, value in vars(layer).items():
            if _holds_hooks(name):
                state[name] = OrderedDict()
            elif name == "_parameters":
                state[name] = {
                    key: self._like(each) for key, each in _own_parameters(layer).items()
                }
            elif name == "_buffers":
                state[name] = {key: _cloned(each) for key, each in value.items()}
            elif name not in _BOUND_TO_THE_MODEL:
                state[name] = self._like(value)

    def _like(self, value: Any, is_nested: bool = False) -> Any:
        if isinstance(value, Module):
            return self._copies.get(id(wrappers.core(value)), value)
        if isinstance(value, torch.Tensor) and type(value) in PLAIN:
            if id(value) not in self._tensors:
                self._tensors[id(value)] = value.data.requires_grad_(value.requires_grad)
            return self._tensors[id(value)]
        if is_nested:
            return value
        if type(value) in (list, tuple):
            return type(value)(self._like(each, is_nested=True) for each in value)
        if type(value) in (dict, OrderedDict):
            return type(value)((key, self._like(each, True)) for key, each in value.items())
        return copy.copy(value) if isinstance(value, _CONTAINERS) else value


def _layers(module: Module, path: str, seen: set[int]) -> Iterator[tuple[str, Module]]:
    core = wrappers.core(module)
    if id(core) not in seen:
        seen.add(id(core))
        yield path, core
        for name, child in wrappers.children(core):
            yield from _layers(child, f"{path}.{name}".strip("."), seen)


def _has_additions(layer: Module) -> bool:
    own = vars(layer)
    is_patched = any(own.get(name) for name in _BOUND_TO_THE_MODEL)
    return is_patched or any(own[name] for name in own if _holds_hooks(name))


def _holds_hooks(name: str) -> bool:
    return name.startswith(("_forward_", "_backward_")) and "hooks" in name


def _own_parameters(layer: Module) -> dict[str, Any]:
    """Under ZeRO 3, `_parameters[name]` would gather one from all ranks."""
    return dict(dict.items(layer._parameters))


def _has_cells(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and tensor.untyped_storage().nbytes() > 0


def _cloned(buffer: torch.Tensor | None) -> torch.Tensor | None:
    return None if buffer is None else buffer.detach().clone()
