"""Finds a rank's training state: all the tensors and numbers that a snapshot must hold.

That is the models' weights and persistent buffers, those of their copies such as a moving average,
each optimizer's parameters and state, and the loss scalers. The learning rate and the other
settings that schedulers write are left out, so that the schedule goes on.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple

import torch
from torch.nn import Module
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from ...errors import Error
from ..model.layers import own_parameters, tensors_of
from ..model.models import Models
from ..parallel import horovod
from ..parallel.groups import ShardsByPlace
from ..parallel.torch_distributed import FSDP_WRAPPED, fsdp_shards

MAX_COPIES = 2
"""Of the copies of a model, the latest so many are held. A sweep may keep all its models."""
MAX_DEPTH = 4
"""How deep an optimizer's attributes are searched for tensors, such as master weights."""
NOT_STATE = frozenset("params param_names lr betas momentum weight_decay eps".split())
"""Keys of a group of parameters that a return leaves as they are."""
_OPTIMIZERS_OWN = ("state", "param_groups", "defaults")


class CannotRestore(Error):
    """A set-up that a snapshot can't hold. Its text completes "--roll-back does not work with"."""


class StateTensor(NamedTuple):
    """A tensor that a return overwrites in place."""

    tensor: torch.Tensor
    kind: Literal["weight", "other"]
    """A weight must still be there. Anything else is left alone if its shape has changed."""


class TrainingState:
    """Lists the training state as it is now. It keeps nothing of the script's alive."""

    def __init__(self, models: Models) -> None:
        self.scalers = weakref.WeakValueDictionary[int, Any]()
        self._models = models

    def layout(self) -> object:
        """A value that changes with the model or its optimizers. None while a weight is lazy."""
        return self._models.cached(_layout)

    def optimizers(self) -> list[Optimizer]:
        return self._models.optimizers()

    def check(self) -> None:
        """Raise `CannotRestore` for a set-up whose state is elsewhere."""
        if any(map(horovod.is_adasum, self.optimizers())):
            raise CannotRestore("Horovod's Adasum")
        if any(FSDP_WRAPPED in module._modules for _, module in self._layers()):
            raise CannotRestore("FSDP 1, only with `fully_shard`")

    def tensors(self) -> dict[str, StateTensor]:
        """By name, all but the optimizers' own state. A tensor may have several names."""
        found: dict[str, StateTensor] = {}

        def add(name: str, tensor: Any, kind: Literal["weight", "other"] = "other") -> None:
            if isinstance(tensor, torch.Tensor) and not is_lazy(tensor):
                found[name] = StateTensor(tensor, kind)

        for parameter in self._models.parameters:
            add(f"the weight {parameter.path}", parameter.get(), "weight")
        for path, module in self._layers():
            for name, buffer in _persistent_buffers(module):
                add(f"the buffer {path}.{name}" if path else f"the buffer {name}", buffer)
        for copy in self._models.copies()[-MAX_COPIES:]:
            for name, tensor in _state_of(copy):
                add(f"{name} of the model's copy at {id(copy):#x}", tensor)
        for optimizer in self.optimizers():
            whose = f"the {type(optimizer).__name__} at {id(optimizer):#x}"
            for place, tensor in enumerate(tensors_of(optimizer)):
                add(f"parameter {place} of {whose}", tensor, "weight")
            own = {key: each for key, each in vars(optimizer).items() if key not in _OPTIMIZERS_OWN}
            for name, tensor in _tensors_in(own, "", MAX_DEPTH):
                add(f"{name[1:]} of {whose}", tensor)
        for key, scaler in self.scalers.items():
            add(f"the loss scale at {key:#x}", scaler._scale)
            add(f"the loss scale's counter at {key:#x}", scaler._growth_tracker)
        return found

    def weight_names(self) -> dict[int, str]:
        """By the id of the weight."""
        return {id(each.get()): each.path for each in self._models.parameters}

    def zero_gradients(self) -> None:
        """After a return they may still hold the harm."""
        for tensor, kind in self.tensors().values():
            if kind == "weight" and tensor.is_leaf and tensor.grad is not None:
                tensor.grad.data.zero_()

    def _layers(self) -> Iterator[tuple[str, Module]]:
        for layer in self._models.layers.values():
            if (module := layer.module()) is not None:
                yield layer.path, module


def parts_of(tensor: torch.Tensor) -> list[torch.Tensor]:
    """The plain tensors that hold this one's values on this rank, as a DTensor's shard does.

    They share its memory, but not its version counter, so autograd doesn't see a write to them.
    """
    if hasattr(tensor, "__tensor_flatten__"):
        inner = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
        return [part for each in inner if isinstance(each, torch.Tensor) for part in parts_of(each)]
    if tensor.is_meta or tensor.is_quantized:
        return []
    values = tensor.data
    if type(values) is not torch.Tensor or values.layout != torch.strided:
        kind = type(tensor).__name__ if values.layout == torch.strided else "sparse tensor"
        raise CannotRestore(f"a model or an optimizer that holds a {kind}")
    if 0 in values.stride():  # an expanded tensor, which can't be written to as it is
        values = values[tuple(slice(None if stride else 1) for stride in values.stride())]
    return [values]


def _layout(models: Models) -> object:
    weights = [each.get() for each in models.parameters]
    if any(each is not None and is_lazy(each) for each in weights):
        return None
    sizes = [(id(each), len(tensors_of(each))) for each in models.optimizers()]
    return sizes, [each.path for each in models.parameters]


def _persistent_buffers(module: Module) -> Iterator[tuple[str, torch.Tensor | None]]:
    """Those that a checkpoint would hold. The others are caches."""
    for name, buffer in module._buffers.items():
        if name not in module._non_persistent_buffers_set:
            yield name, buffer


def _state_of(model: Module) -> Iterator[tuple[str, torch.Tensor | None]]:
    shards: ShardsByPlace = {}
    for module in model.modules():
        shards |= fsdp_shards(module)
    for path, module in model.named_modules():
        own = [(name, get()) for name, get, _ in own_parameters(module, shards)]
        for name, tensor in [*own, *_persistent_buffers(module)]:
            yield f"{path}.{name}".removeprefix("."), tensor


def _tensors_in(value: Any, path: str, depth: int) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(value, torch.Tensor):
        yield path, value
    elif depth and isinstance(value, Mapping):
        for place, (key, item) in enumerate(value.items()):
            yield from _tensors_in(item, f"{path}.{key if type(key) is str else place}", depth - 1)
    elif depth and isinstance(value, list | tuple):
        for place, item in enumerate(value):
            yield from _tensors_in(item, f"{path}.{place}", depth - 1)
