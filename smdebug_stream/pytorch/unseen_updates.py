"""Notices updates that call no hook: those of a compiled optimizer, and those made by hand.

They show afterwards, in the versions of the weights that had gradients.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from itertools import islice
from typing import NamedTuple

from torch.optim import Optimizer

from .model.layers import Parameter
from .model.models import Models
from .model.naming import tensors_of

WEIGHTS_WATCHED = 8
"""Of each optimizer."""

_Reference = Callable[[], Optimizer | None]
"""A weak one. For the weights that no optimizer holds, it gives None."""


class _Watch(NamedTuple):
    optimizer: _Reference
    ends_steps: bool
    versions: list[tuple[Parameter, int]]

    def has_stepped(self) -> bool:
        """A script may clamp a weight or two between its backward passes, which is no update."""
        changed = 0
        for parameter, version in self.versions:
            tensor = parameter.get()
            # A model may be freed right after its last step.
            changed += self.ends_steps if tensor is None else tensor._version != version
        return changed > len(self.versions) / 2


class UnseenUpdates:
    def __init__(self, models: Models) -> None:
        self._models = models
        self._table: list[Parameter] | None = None
        """The one that `_groups` was made from."""
        self._groups: list[tuple[_Reference, list[Parameter]]] = []
        self._watches: list[_Watch] = []

    def watch(self, counting: object) -> None:
        """Note the versions, as a backward pass ends. `counting` ends the steps, if it is known."""
        if self._table is not self._models.parameters:
            self._table = self._models.parameters
            self._groups = list(_by_optimizer(self._models))
        self._watches = [
            _Watch(optimizer, counting in (None, optimizer()), _versions(parameters))
            for optimizer, parameters in self._groups
        ]

    def forget(self) -> None:
        self._watches = []

    def take(self) -> list[Optimizer | None]:
        """The optimizers that have stepped since `watch`. None stands for an update by hand."""
        watches, self._watches = self._watches, []
        return [watch.optimizer() for watch in watches if watch.has_stepped()]


def _by_optimizer(models: Models) -> Iterator[tuple[_Reference, list[Parameter]]]:
    left = {id(each.get()): each for each in models.parameters if each.optimized}
    for optimizer in models.optimizers():
        own = [left.pop(id(tensor)) for tensor in tensors_of(optimizer) if id(tensor) in left]
        yield weakref.ref(optimizer), own
    yield lambda: None, list(left.values())


def _versions(parameters: list[Parameter]) -> list[tuple[Parameter, int]]:
    """Of the last few that have gradients."""
    found = (
        (each, tensor._version)
        for each in reversed(parameters)
        if (tensor := each.get()) is not None and tensor.is_leaf and tensor.grad is not None
    )
    return list(islice(found, WEIGHTS_WATCHED))
