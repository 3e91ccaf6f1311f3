"""Begins and ends training steps, for the handlers of all events. `loop.py` has the states."""

from __future__ import annotations

import sys
from types import FrameType
from typing import Any

from torch.nn import Module
from torch.optim import Optimizer

from ..rank.adapter import Adapter
from ..rank.block import Block
from ..rank.liveness import Work
from ..rank.phases import Timeline
from ..rank.recorder import Recorder
from . import streams
from .cuda_clock import CudaClock
from .gradients import Gradients
from .loop import Loop
from .models import Models
from .origin.tracer import Tracer
from .parameters import Parameters
from .skipping import Skipping

FIRST_STEPS = 3
"""If one of these has no forward pass that we see, the summary says so."""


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
        self._versions: int | None = None
        """Those of the weights, from a backward pass's end until an optimizer is seen."""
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
        if self._models.stale:
            self.search()
        if recorder.clock.name != CudaClock.name and (gpu := self._parameters.gpu()) is not None:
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
        self._gradients.step_begins()
        self._parameters.step_begins(block)
        self.skipping.step_begins()

    # Ending

    def end(self, skipped: bool = False) -> None:
        if self._loop.backward_depth:  # an optimizer that steps from a gradient's hook
            self._postponed_skip = skipped
            return
        if not self._loop.called and self._recorder.step < FIRST_STEPS:
            lacking = "inputs" if self._loop.has_taps else "inputs and layer outputs"
            self._recorder.note(f"No call of the model was seen, so {lacking} are not recorded.")
        if block := self._recorder.train:
            self.skipping.step_ends(block, scaler_has_skipped=skipped)
            skipped |= block.signals.get("update_withheld", False)
        self.forget_step()
        self._recorder.end_step(skipped)

    def forget_step(self) -> None:
        self._postponed_skip = None
        self._versions = None
        self._gradients.unread = False
        self.tracer.forget()
        self._loop.step_ended()

    def end_if_postponed(self) -> None:
        if self._postponed_skip is not None:
            self.end(self._postponed_skip)

    def on_graph_replay(self, /, *_: Any, **__: Any) -> None:
        """It may be a whole step, unseen. That is progress, once the device has run it."""
        recorder = self._recorder
        timeline = Timeline(CudaClock(streams.cuda.current_device()))
        recorder.pulse.expect(Work(recorder.step, recorder.pulse.mode, timeline))

    # A compiled optimizer calls no hook. Its step shows afterwards, in the weights' versions.

    def watch_for_unseen_update(self) -> None:
        self._versions = self._parameters.versions()

    def update_is_seen(self) -> None:
        self._versions = None

    def end_if_updated_unseen(self) -> None:
        before = self._versions
        self._versions = None
        if before is not None and before != self._parameters.versions():
            self._gradients.read_final()
            self.skipping.cannot("is compiled")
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
