"""Says which layers and parameters a step reads. `rank/step/budget.py` chooses the periods.

Some tensors never wait for their turn:

- A model's own output, which shows whether the forward pass came out finite.
- The last trained parameter, so that every step has a weight and a gradient, and always the same.
- A tensor that is to be saved in full.
- The output of a layer that gathers sharded weights, since a NaN there must be replayed at once.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.nn.parameter import is_lazy

from ...rank.checkpoints.wrappers import has_used_a_checkpoint
from ...rank.recorder import Recorder
from ...rank.step.block import StepBlock
from ...rank.step.phases import HostClock
from ..model.layers import Layer, Parameter
from ..model.models import Models
from ..parallel.torch_distributed import is_fully_sharded
from ..tensors.reader import local

MAX_SMALL_TENSORS, MAX_SMALL_BYTES = 48, 2 << 20
"""A group within both takes about the least that the default budget allows, so it is read whole.

Its size decides and not a clock, so that a small model's run is the same on any machine.
"""
STEPS_AFTER_A_CHANGE = 3
"""Everything is read for so many steps after a new model, a new optimizer or a checkpoint."""


class Schedule:
    """The rotation of one set of models. It is made again whenever their tables are."""

    def __init__(self, models: Models) -> None:
        tensors = [each.get() for each in models.parameters]
        trained = [
            parameter
            for parameter, tensor in zip(models.parameters, tensors, strict=True)
            if parameter.optimized and tensor is not None and tensor.requires_grad
        ]
        self.fixed = (trained or models.parameters)[-1:]
        """The parameter that is read at every step, if there is any."""
        self.weights_are_small = _is_small(len(tensors), sum(map(_bytes_of, tensors)))
        self.outputs = self.output_bytes = 0
        """Of the outputs that have been seen."""
        self.unread: dict[tuple[int, int], set[int]] = {}
        """A cache of `Rotation.unread_modules`, by period and turn."""


class Rotation:
    """Plans each block with the budget, and picks the tensors that are due in it."""

    def __init__(self, recorder: Recorder, models: Models) -> None:
        self._recorder = recorder
        self._models = models
        self._planned: Schedule | None = None
        """That of the last training step."""

    def plan(self, block: StepBlock) -> None:
        recorder, schedule = self._recorder, self._models.cached(Schedule)
        is_training = block.mode == "train"
        if is_training and (schedule is not self._planned or has_used_a_checkpoint()):
            self._planned = schedule
            recorder.budget.read_all(block.step, STEPS_AFTER_A_CHANGE)
            if isinstance(recorder.clock, HostClock) and recorder.capture.trace_origin is not False:
                self._models.cached(_always_read_gathering_layers)
        small = ["weights", "gradients"] if schedule.weights_are_small else []
        if _is_small(schedule.outputs, schedule.output_bytes):
            small.append("outputs")
        block.account = recorder.budget.begin_step(
            block.index, is_training, recorder.capture, recorder.clock, small
        )

    def parameters(self, block: StepBlock, collection: str) -> list[Parameter]:
        """The parameters whose "weights" or "gradients" the block reads, in the models' order."""
        everyone, turn = self._models.parameters, block.account.weights
        if turn.every == 1 or collection in self._recorder.capture.every:
            return everyone
        due = everyone[turn.due :: turn.every]
        due += [each for each in self._models.cached(Schedule).fixed if each not in due]
        if wanted := block.wanted:
            chosen = set(due)
            due = [
                each for each in everyone if each in chosen or wanted(f"{collection}/{each.path}")
            ]
        return due

    def add_output(self, layer: Layer, tensor: torch.Tensor) -> None:
        """Count an output that is read for the first time. From now on its layer takes turns."""
        schedule = self._models.cached(Schedule)
        schedule.outputs += 1
        schedule.output_bytes += _bytes_of(tensor)
        schedule.unread.clear()
        layer.is_seen = True

    def unread_modules(self, block: StepBlock) -> set[int]:
        """The ids of the inner modules from which this block records nothing."""
        turn = block.account.outputs
        if block.wanted or "output_gradients" in block.collections:
            return set()
        if "outputs" not in block.collections:
            return set(self._models.inner)
        known = self._models.cached(Schedule).unread
        if (turn.every, turn.due) not in known:
            known[turn.every, turn.due] = {
                key
                for key, layer in self._models.inner.items()
                if layer.takes_turns and layer.is_seen and layer.index % turn.every != turn.due
                if not layer.counts_tokens
            }
        return known[turn.every, turn.due]


def _is_small(tensors: int, size: int) -> bool:
    return tensors <= MAX_SMALL_TENSORS and size <= MAX_SMALL_BYTES


def _bytes_of(tensor: Any) -> int:
    if tensor is None or is_lazy(tensor):
        return 0
    return int(local(tensor).numel() * tensor.dtype.itemsize)


def _always_read_gathering_layers(models: Models) -> None:
    """Of a model with sharded weights, let only the layers inside innermost FSDP units rotate.

    Such a unit can be replayed as a whole when it returns. Any other layer can only by itself.
    """
    if not any(each.sharded_over for each in models.sharded):
        return
    modules = (layer.module() for layer in models.layers.values())
    units = [each for each in modules if each is not None and is_fully_sharded(each)]
    covered: set[int] = set()
    for unit in units:
        _, *inside = unit.modules()
        if not any(map(is_fully_sharded, inside)):
            covered.update(map(id, inside))
    for key, layer in models.layers.items():
        layer.takes_turns = key in covered
