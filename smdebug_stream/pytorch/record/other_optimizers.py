"""Tells the run of optimizers that train other weights than the one that counts the steps does."""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from typing import Any

from torch.optim import Optimizer

from ...rank.recorder import Recorder
from ..model import module_registry
from ..model.layers import Parameter
from ..model.models import Models
from ..model.naming import tensors_of

MAX_NAMED = 256


class OtherOptimizers:
    """Sends the event `other_optimizers`, with the weights whose optimizer has never stepped."""

    def __init__(self, recorder: Recorder, models: Models) -> None:
        self._recorder = recorder
        self._models = models
        self._have_counted = weakref.WeakValueDictionary[int, Optimizer]()
        self._checked: tuple[int, int, list[Parameter]] | None = None
        """The counting optimizer's id, how many had stepped, and the parameters, at that time."""
        self._sent: dict[str, Any] | None = None

    def step_ends(self, counting: Optimizer, have_stepped: Mapping[int, Optimizer]) -> None:
        """`have_stepped` has, by id, every optimizer that ever has."""
        state = id(counting), len(have_stepped), self._models.parameters
        # In a GAN's first step, the second optimizer has not had its turn.
        if state == self._checked or not self._recorder.step:
            return
        self._checked = state
        self._have_counted[id(counting)] = counting
        own = _tensor_ids(counting)
        of_others: set[int] = set()
        updated: set[int] = set()
        for optimizer in module_registry.optimizers():
            held = _tensor_ids(optimizer)
            if id(optimizer) in have_stepped:
                updated |= held
            if id(optimizer) not in self._have_counted and held.isdisjoint(own):
                of_others |= held
        others = [each for each in self._models.parameters if id(each.get()) in of_others]
        unstepped = [each.path for each in others if id(each.get()) not in updated]
        data = {"unstepped": unstepped[:MAX_NAMED]}
        if (others or self._sent) and data != self._sent:
            self._sent = data
            self._recorder.emit("other_optimizers", data)


def _tensor_ids(optimizer: Optimizer) -> set[int]:
    return set(map(id, tensors_of(optimizer)))
