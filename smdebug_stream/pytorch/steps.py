"""Begins and ends training steps, for the handlers of all events. `loop.py` has the states."""

from __future__ import annotations

import math
import sys
import weakref
from types import FrameType
from typing import Any

import torch
from torch.nn import Module
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from ..rank.adapter import Adapter
from ..rank.lifecycle.heartbeat import Work
from ..rank.recorder import Recorder
from ..rank.step.block import Block
from ..rank.step.phases import Timeline
from .loop import Loop
from .model.models import Models
from .model.naming import tensors_of
from .record.gradients import Gradients
from .record.parameters import Parameters
from .replay.tracer import Tracer
from .skipping import Skipping
from .tensors import streams
from .tensors.cuda_clock import CudaClock
from .unseen_updates import UnseenUpdates

FIRST_STEPS = 3
"""If one of these has no forward pass that we see, the summary says so."""
PATIENCE = 51
"""At this many steps of other optimizers, the one that counts steps is taken to be out of use."""
STEPS_OF_A_START = 5
"""An optimizer that first steps within these works beside the counting one, as a twin's does."""


class Steps:
    def __init__(
        self,
        adapter: Adapter,
        recorder: Recorder,
        loop: Loop,
        models: Models,
        parameters: Parameters,
        gradients: Gradients,
        tracer: Tracer,
        skipping: Skipping,
    ) -> None:
        self.tracer = tracer
        self.skipping = skipping
        self._adapter = adapter
        self._recorder = recorder
        self._loop = loop
        self._models = models
        self._parameters = parameters
        self._gradients = gradients
        self.unseen = UnseenUpdates(models)
        self.have_stepped = weakref.WeakValueDictionary[int, Optimizer]()
        """By id."""
        self._postponed_skip: bool | None = None
        """Set if the step is to end with the backward pass: whether it was skipped."""

    def search(self, called: Module | None = None) -> None:
        """Bring the tables of layers and parameters up to date."""
        self._models.search(called)
        if self._recorder.train is not None:
            self._parameters.hook_all()

    # Beginning

    def begin(self) -> Block:
        """The open training step, which is opened if need be."""
        recorder = self._recorder
        self.end_if_updated_unseen()
        if recorder.stop_due and not optimizer_depth():
            recorder.stop_if_due()
        if recorder.train is not None:
            return recorder.begin_train(self._adapter)
        with recorder.error_guard("finding the models"):
            if self._models.stale:
                self.search()
            is_on_host = recorder.clock.name != CudaClock.name
            if is_on_host and (gpu := self._parameters.gpu()) is not None:
                recorder.end_side()
                recorder.use_clock(CudaClock(gpu))
        block = recorder.begin_train(self._adapter)
        self._prepare(block)
        return block

    def begin_with_backward(self) -> Block:
        """Like `begin`. A backward pass shows that what looked like evaluation was training."""
        if self._recorder.forced_mode is None:
            block = self._recorder.side_was_training(self._adapter)
            if block is not None:
                for layer in self._loop.called:
                    layer.trains_in_eval_mode = True
                block.drop_loss()
                self._prepare(block)
        return self.begin()

    def _prepare(self, block: Block) -> None:
        self._loop.called.clear()
        with self._recorder.error_guard("beginning a step"):
            self.skipping.step_begins()
            self._gradients.step_begins()
            self._parameters.step_begins(block)

    # Which optimizer ends the step

    def optimizer_begins(self, optimizer: Optimizer) -> None:
        if self._is_a_successor(optimizer):
            self._recorder.counter.expect_another()
        self.have_stepped[id(optimizer)] = optimizer

    def _is_a_successor(self, optimizer: Optimizer) -> bool:
        """As after a resume in this process: it is new, and holds a copy of the counting one's."""
        if id(optimizer) in self.have_stepped or self._recorder.step < STEPS_OF_A_START:
            return False
        counting = self._recorder.counter.optimizer
        return isinstance(counting, Optimizer) and _shapes(counting) == _shapes(optimizer)

    def count(self, optimizer: Any) -> bool:
        """Count the step of an optimizer or an engine, and say if it ends the training step."""
        # Optimizers that step during the backward pass are many: one for each parameter.
        patience = math.inf if self._loop.backward_depth else PATIENCE
        return self._recorder.counter.optimizer_stepped(optimizer, patience, _train_the_same)

    # Ending

    def end(self, skipped: bool = False) -> None:
        if self._loop.backward_depth:  # an optimizer that steps from a gradient's hook
            self._postponed_skip = skipped
            return
        if not self._loop.called and self._recorder.step < FIRST_STEPS:
            lacking = "inputs" if self._loop.has_taps else "inputs and layer outputs"
            self._recorder.note(f"No call of the model was seen, so {lacking} are not recorded.")
        if block := self._recorder.train:
            with self._recorder.error_guard("skipping a step"):
                self.skipping.step_ends(scaler_has_skipped=skipped)
            skipped |= block.signals.get("update_withheld", False)
        self.forget_step()
        self._recorder.end_step(skipped)

    def forget_step(self) -> None:
        self._postponed_skip = None
        self._gradients.unread = False
        with self._recorder.error_guard("ending a step"):
            self._loop.step_ended()
            self.unseen.forget()
            self.tracer.forget()

    def end_if_postponed(self) -> None:
        if self._postponed_skip is not None:
            self.end(self._postponed_skip)

    def on_graph_replay(self, /, *_: Any, **__: Any) -> None:
        """It may be a whole step, unseen. That is progress, once the device has run it."""
        recorder = self._recorder
        timeline = Timeline(CudaClock(streams.cuda.current_device()), recorder.own_time)
        recorder.heartbeat.expect(Work(recorder.step, recorder.heartbeat.mode, timeline))

    def end_if_updated_unseen(self) -> None:
        """End the step if its weights have been updated with no hook called."""
        with self._recorder.error_guard("looking for an update"):
            if updaters := self.unseen.take():
                self._end_unseen(updaters)

    def _end_unseen(self, updaters: list[Optimizer | None]) -> None:
        ends = None in updaters
        self.skipping.weights_changed_unseen(have_no_optimizer=ends)
        for optimizer in filter(None, updaters):
            self.optimizer_begins(optimizer)
            ends |= self.count(optimizer)
        if ends:
            with self._recorder.error_guard("reading the gradients"):
                self._gradients.read_final()
            self.end()


def optimizer_depth() -> int:
    """How many calls of `Optimizer.step` are under way on this thread."""
    depth = 0
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        in_torchs_module = frame.f_globals.get("__name__") == Optimizer.__module__
        if in_torchs_module and frame.f_code.co_name == "wrapper":
            depth += 1
        frame = frame.f_back
    return depth


def _shapes(optimizer: Optimizer) -> list[torch.Size]:
    return [tensor.shape for tensor in tensors_of(optimizer) if not is_lazy(tensor)]


def _train_the_same(one: Any, other: Any) -> bool:
    first = _first_parameter(one)
    return first is not None and first is _first_parameter(other)


def _first_parameter(optimizer: Any) -> torch.Tensor | None:
    groups = optimizer.param_groups if isinstance(optimizer, Optimizer) else ()
    return next((tensor for group in groups for tensor in group["params"]), None)
