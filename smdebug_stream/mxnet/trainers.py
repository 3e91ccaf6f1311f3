"""Follows Gluon's `Trainer`, whose `step` exchanges the gradients and then updates the weights.

| As | The gradients are recorded as | The phase becomes |
|---|---|---|
| the exchange begins | local_gradients | sync, or optimizer if there is no other rank |
| the update begins | gradients | optimizer |
| the update ends | | input, of the next step |

Horovod's `DistributedOptimizer` exchanges inside the update of a plain `Trainer`, a parameter at a
time. Each of the `gradients` is then recorded as its own exchange ends.
"""

from __future__ import annotations

from typing import Any

from mxnet import gluon, nd

from ..rank.horovod import group_of
from ..rank.recorder import Recorder
from ..rank.step.block import Block
from .tensors import Tensors, is_trained


class Trainers:
    def __init__(self, recorder: Recorder, tensors: Tensors) -> None:
        self._recorder = recorder
        self._tensors = tensors
        self._unexchanged: dict[int, Any] = {}
        """The parameters that the update under way has yet to exchange, by their index in it."""

    def on_exchange(self, trainer: Any) -> None:
        block = self._tensors.begin("train")
        group = self._group(trainer)
        self._recorder.data_group = group or self._recorder.data_group
        self._tensors.replicas.update((parameter.name, group) for parameter in trainer._params)
        self._tensors.record_weights(block, trainer._params)
        for parameter in _trained(trainer).values():
            on_each_device = parameter.list_grad()
            for gradient in on_each_device:
                self._tensors.record(block, f"local_gradients/{parameter.name}", gradient)
            self._tensors.tap.offer("gradient", parameter, on_each_device[0])
        self._recorder.enter("sync" if group else "optimizer")

    def on_update(self, trainer: Any) -> None:
        block = self._recorder.train
        if block is None:
            return
        if _exchanges_in_update(trainer) and self._group(trainer):
            self._unexchanged = _trained(trainer)
            return
        for parameter in _trained(trainer).values():
            self._record_exchanged(block, parameter, by_horovod=_is_horovods(trainer))
        self._recorder.enter("optimizer")

    def on_exchanged(self, index: int | list[int]) -> None:
        """Horovod's optimizer has exchanged these parameters' gradients, and will apply them."""
        block = self._recorder.train
        if block is None or not self._unexchanged:
            return
        for each in index if isinstance(index, list | tuple) else [index]:
            if each in self._unexchanged:
                self._record_exchanged(block, self._unexchanged.pop(each), by_horovod=True)
        if not self._unexchanged:
            self._recorder.enter("optimizer")

    def on_update_end(self, trainer: Any) -> None:
        self._unexchanged = {}
        counts = self._recorder.counter.optimizer_stepped(trainer)
        if counts and self._recorder.train is not None:
            self._recorder.end_step()

    def weights_finite(self) -> bool:
        """Those of the trainer that counts the steps."""
        trainer = self._recorder.counter.optimizer
        parameters = _trained(trainer).values() if isinstance(trainer, gluon.Trainer) else []
        return all(nd.contrib.isfinite(each.list_data()[0]).min() for each in parameters)

    def _record_exchanged(self, block: Block, parameter: Any, by_horovod: bool) -> None:
        """A key-value store may keep the sum to itself, and leave each rank's own gradient."""
        replicas = self._tensors.replicas.get(parameter.name, "") if by_horovod else ""
        name = f"gradients/{parameter.name}"
        self._tensors.record(block, name, parameter.list_grad()[0], replicas=replicas)

    def _group(self, trainer: Any) -> str:
        """The ranks with which it exchanges, through Horovod or a key-value store, or ""."""
        world = self._recorder.start().world
        if world == 1:
            return ""
        for exchanger in (trainer, trainer._optimizer):
            if _is_horovods(exchanger):
                return group_of(getattr(exchanger, "_process_set", None), world)
        return group_of(None, world) if "dist" in getattr(trainer._kvstore, "type", "") else ""


def _exchanges_in_update(trainer: Any) -> bool:
    """A key-value store that holds the optimizer has called it before the trainer's update."""
    return _is_horovods(trainer._optimizer) and not trainer._update_on_kvstore


def _trained(trainer: Any) -> dict[int, Any]:
    """By the index under which the optimizer knows each."""
    return {index: each for index, each in enumerate(trainer._params) if is_trained(each)}


def _is_horovods(thing: Any) -> bool:
    return any(cls.__module__.startswith("horovod.") for cls in type(thing).__mro__)
