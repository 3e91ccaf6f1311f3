"""Records a step's gradients at the right moments, and divides them by the loss scale.

A *local* gradient is read as autograd finishes it. All gradients are read again, once, when they
are *final*: after the exchange, and before anything unscales or clips them.

On a GPU, a launch for each local gradient costs the host more than all else. So where nothing is
known to change them before the backward pass ends, they *wait*, and one launch then reads them all.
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
    def __init__(self, recorder: Recorder, parameters: Parameters, reader: TensorReader) -> None:
        self._recorder = recorder
        self._parameters = parameters
        self._reader = reader
        self.unread = False
        """Whether they have changed since they were last read as final."""
        self._scale_slot: int | None = None
        self.may_wait = False
        self._waiting = Pairs([], [])
        self._versions: list[int] = []
        """Those that the waiting parameters' gradients had."""
        self._have_changed_waiting = False
        self._at_end_of_pass = guard.hook(self.read_waiting)

    def step_begins(self) -> None:
        self._scale_slot = None

    def pass_begins(self, leaves_them_alone: bool) -> None:
        """`leaves_them_alone` says that the exchange writes to no gradient until the pass ends."""
        self._waiting, self._versions = Pairs([], []), []
        is_safe = leaves_them_alone and not self._have_changed_waiting
        self.may_wait = is_safe and self._reader.uses_a_device()

    def use_scale(self, block: Block, scale: torch.Tensor) -> None:
        """The scale is measured like any tensor, so that nothing waits for its device."""
        if self._scale_slot is None:
            self._scale_slot = self._reader.measure(block, DISCARD, scale)

    def unscale(self, block: Block, slots: list[int]) -> None:
        if self._scale_slot is not None:
            block.scaled.setdefault(self._scale_slot, []).extend(slots)

    def read_local(self, block: Block, parameter: Parameter, tensor: torch.Tensor) -> None:
        self.unread = True
        if self.may_wait:
            is_first = not self._versions
            if self.join_waiting(parameter, tensor, may_be_first=True):
                if is_first:  # it comes before DDP's, which writes the averages
                    Variable._execution_engine.queue_callback(self._at_end_of_pass)
                return
            self.read_waiting()  # or the order would be wrong
        slot = self._parameters.record_local_gradient(block, parameter, tensor)
        if self._scale_slot is not None and slot is not None:
            self.unscale(block, [slot])

    def join_waiting(
        self, parameter: Parameter, tensor: torch.Tensor, may_be_first: bool = False
    ) -> bool:
        """Whether it has. Whoever brings the first must see to it that they are read."""
        if not (self._versions or may_be_first):
            return False
        gradient = tensor.grad
        has_other_hooks = len(tensor._post_accumulate_grad_hooks or ()) > 1
        if gradient is None or has_other_hooks or gradient.is_sparse:
            return False
        self._versions.append(gradient._version)
        self._waiting.parameters.append(parameter)
        self._waiting.tensors.append(tensor)
        return True

    def read_waiting(self) -> None:
        (parameters, tensors), versions = self._waiting, self._versions
        self._waiting, self._versions = Pairs([], []), []
        block = self._recorder.train
        if block is None or not parameters:
            return
        pairs = Pairs(parameters, [tensor.grad for tensor in tensors])
        present = [None if gradient is None else gradient._version for gradient in pairs.tensors]
        if present != versions:
            self._have_changed_waiting = True
            pairs = pairs.where(list(map(operator.eq, present, versions)))
        self.unscale(block, self._parameters.record_local_gradients(block, pairs))

    def read_arriving(self, block: Block, parameter: Parameter, gradient: torch.Tensor) -> None:
        """Those of a step's several passes are merged, as none holds the others."""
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
