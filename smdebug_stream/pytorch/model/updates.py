"""Tells which optimizer is updating the weights, and detects updates that call no hook.

A compiled optimizer calls no hook, nor does a script that updates its weights by hand. Both show
afterwards, in the version counters of the weights that had gradients.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Iterator
from itertools import islice
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from ..parallel import deepspeed, horovod
from .layers import Parameter, tensors_of
from .models import Models

WEIGHTS_WATCHED = 8
"""How many of each optimizer's weights are watched for updates that call no hook."""

_Reference = Callable[[], Optimizer | None]
"""A weak reference to an optimizer. For the weights that no optimizer holds, it returns None."""


class WeightVersions(NamedTuple):
    """The version counters of some of an optimizer's weights, as a backward pass ended."""

    optimizer: _Reference
    ends_steps: bool
    versions: list[tuple[Parameter, int]]

    def have_changed(self) -> bool:
        """Whether most have changed. Clamping a weight or two between passes is no update."""
        changed = 0
        for parameter, version in self.versions:
            tensor = parameter.get()
            # A model may be freed right after its last step.
            changed += self.ends_steps if tensor is None else tensor._version != version
        return changed > len(self.versions) / 2


def weight_versions(models: Models, counting: object) -> list[WeightVersions]:
    """Read the versions for each optimizer. `counting` is the one that ends steps, if known."""
    return [
        WeightVersions(optimizer, counting in (None, optimizer()), _versions(parameters))
        for optimizer, parameters in models.cached(_by_optimizer)
    ]


def _by_optimizer(models: Models) -> list[tuple[_Reference, list[Parameter]]]:
    left = {id(each.get()): each for each in models.parameters if each.optimized}
    groups: list[tuple[_Reference, list[Parameter]]] = []
    for optimizer in models.optimizers():
        own = [left.pop(id(tensor)) for tensor in tensors_of(optimizer) if id(tensor) in left]
        groups.append((weakref.ref(optimizer), own))
    return [*groups, (lambda: None, list(left.values()))]


def _versions(parameters: list[Parameter]) -> list[tuple[Parameter, int]]:
    """The version counters of the last few parameters that have gradients."""
    found = (
        (each, tensor._version)
        for each in reversed(parameters)
        if (tensor := each.get()) is not None and tensor.is_leaf and tensor.grad is not None
    )
    return list(islice(found, WEIGHTS_WATCHED))


def optimizer_depth() -> int:
    """How many calls of `Optimizer.step` are under way on this thread."""
    return sum(caller == (Optimizer.__module__, "wrapper") for caller in _callers())


def is_internal_step() -> bool:
    """Whether Horovod or DeepSpeed is stepping an optimizer for its own ends, not the script's."""
    if "horovod.torch" not in sys.modules and "deepspeed" not in sys.modules:
        return False
    return any(
        (module, function) in horovod.STEPPERS or module.startswith(deepspeed.RUNTIME)
        for module, function in _callers()
    )


def _callers() -> Iterator[tuple[str, str]]:
    """The module and function of each frame on this thread's stack."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield str(frame.f_globals.get("__name__")), frame.f_code.co_name
        frame = frame.f_back


def have_same_shapes(one: Any, other: Optimizer) -> bool:
    """Whether `one` is an optimizer too, and the parameters of both have the same shapes."""
    return isinstance(one, Optimizer) and _shapes(one) == _shapes(other)


def _shapes(optimizer: Optimizer) -> list[torch.Size]:
    return [tensor.shape for tensor in tensors_of(optimizer) if not is_lazy(tensor)]


def train_the_same(one: Any, other: Any) -> bool:
    """Whether two optimizers have the same first parameter."""
    first = _first_parameter(one)
    return first is not None and first is _first_parameter(other)


def _first_parameter(optimizer: Any) -> torch.Tensor | None:
    groups = optimizer.param_groups if isinstance(optimizer, Optimizer) else ()
    return next((tensor for group in groups for tensor in group["params"]), None)
