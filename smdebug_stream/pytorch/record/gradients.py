"""Records a step's gradients at the right moments, and divides them by the loss scale.

A *local* gradient is this rank's own, and is read as autograd finishes it. All gradients are read
again, once, when they are *final*: after the all-reduce, and before anything unscales or clips
them.

On a GPU, a kernel launch for each local gradient costs the host more than all else. So where
nothing is known to change them before the backward pass ends, they are *deferred*, and one launch
then reads them all.
"""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch.autograd import Variable

from ...rank.recorder import Recorder
from ...rank.step.block import DISCARD, Block
from .. import guard
from ..model.layers import Parameter
from ..tensors.reader import TensorReader
from .parameters import Pairs, Parameters


class Gradients:
    """Decides when each gradient is read, and tracks the loss scale to divide it by."""

    def __init__(self, recorder: Recorder, parameters: Parameters, reader: TensorReader) -> None:
        self._recorder = recorder
        self._parameters = parameters
        self._reader = reader
        self.unread = False
        """Whether they have changed since they were last read as final."""
        self._scale_slot: int | None = None
        self.may_defer = False
        self._deferred = Pairs([], [])
        self._versions: list[int] = []
        """The version counter of each deferred gradient, to detect a change before it is read."""
        self._changed_while_deferred = False
        self._at_end_of_pass = guard.hook(self.read_deferred)

    def step_begins(self) -> None:
        self._scale_slot = None

    def pass_begins(self, leaves_them_alone: bool) -> None:
        """`leaves_them_alone` says that the exchange writes to no gradient until the pass ends."""
        self._deferred, self._versions = Pairs([], []), []
        is_safe = leaves_them_alone and not self._changed_while_deferred
        self.may_defer = is_safe and self._reader.uses_a_device()

    def use_scale(self, block: Block, scale: torch.Tensor) -> None:
        """Note the loss scale. It is read like any tensor, so nothing waits for its device."""
        if self._scale_slot is None:
            self._scale_slot = self._reader.measure(block, DISCARD, scale)

    def unscale(self, block: Block, slots: list[int]) -> None:
        if self._scale_slot is not None:
            block.scaled.setdefault(self._scale_slot, []).extend(slots)

    def read_local(self, block: Block, parameter: Parameter, tensor: torch.Tensor) -> None:
        self.unread = True
        if self.may_defer:
            is_first = not self._versions
            if self.defer(parameter, tensor, may_be_first=True):
                if is_first:  # it comes before DDP's, which writes the averages
                    Variable._execution_engine.queue_callback(self._at_end_of_pass)
                return
            self.read_deferred()  # or the order would be wrong
        slot = self._parameters.record_local_gradient(block, parameter, tensor)
        if self._scale_slot is not None and slot is not None:
            self.unscale(block, [slot])

    def defer(self, parameter: Parameter, tensor: torch.Tensor, may_be_first: bool = False) -> bool:
        """Try to defer this gradient. Whoever defers the first schedules `read_deferred`."""
        if not (self._versions or may_be_first):
            return False
        gradient = tensor.grad
        has_other_hooks = len(tensor._post_accumulate_grad_hooks or ()) > 1
        if gradient is None or has_other_hooks or gradient.is_sparse:
            return False
        self._versions.append(gradient._version)
        self._deferred.parameters.append(parameter)
        self._deferred.tensors.append(tensor)
        return True

    def read_deferred(self) -> None:
        (parameters, tensors), versions = self._deferred, self._versions
        self._deferred, self._versions = Pairs([], []), []
        block = self._recorder.train
        if block is None or not parameters:
            return
        pairs = Pairs(parameters, [tensor.grad for tensor in tensors])
        present = [None if gradient is None else gradient._version for gradient in pairs.tensors]
        if present != versions:
            self._changed_while_deferred = True
            pairs = pairs.where(list(map(operator.eq, present, versions)))
        self.unscale(block, self._parameters.record_local_gradients(block, pairs))

    def read_arriving(self, block: Block, parameter: Parameter, gradient: torch.Tensor) -> None:
        """Record one pass's gradient. These don't accumulate, so their rows are merged."""
        self.unread = True
        slot = self._parameters.measure_local_gradient(block, parameter, gradient)
        if slot is not None:
            self.unscale(block, [slot])

    def on_output_gradient(
        self, block: Block, name: str, entry: int, gradient: torch.Tensor
    ) -> None:
        if block is not self._recorder.train:
            return
        slot = self._reader.measure(block, entry, gradient)
        if slot is not None:
            self.unscale(block, [slot])
            self._reader.keep(block, name, entry, gradient)

    def on_changed(self, /, *_: Any, **__: Any) -> None:
        self.unread = True

    def read_final(self, /, *_: Any, **__: Any) -> None:
        block = self._recorder.train
        if self.unread and block is not None:
            self.unread = False
            alone = self._recorder.world == 1
            self.unscale(block, self._parameters.record_gradients(block, alone))
