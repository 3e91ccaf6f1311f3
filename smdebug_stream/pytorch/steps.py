"""Opens and ends training steps, on behalf of the hooks' handlers. `loop.py` has the states."""

from __future__ import annotations

import math
import sys
import weakref
from collections.abc import Callable, Iterator
from itertools import islice
from types import FrameType
from typing import Any, NamedTuple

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
from .model.layers import Parameter, tensors_of
from .model.models import Models
from .record.gradients import Gradients
from .record.parameters import Parameters
from .replay.tracer import Tracer
from .skipping import Skipping
from .tensors import streams
from .tensors.streams import CudaClock

FIRST_STEPS = 3
"""If one of these has no forward pass that we see, the summary says so."""
PATIENCE = 51
"""After this many steps of other optimizers alone, one of them becomes the counting optimizer."""
STARTUP_STEPS = 5
"""An optimizer that first steps within these trains a second model, and replaces no other."""
WEIGHTS_WATCHED = 8
"""How many of each optimizer's weights are watched for updates that call no hook."""

_Reference = Callable[[], Optimizer | None]
"""A weak reference to an optimizer. For the weights that no optimizer holds, it returns None."""


class Steps:
    """Opens and ends training steps, and decides which optimizer's `step()` ends one."""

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
        """By id, every optimizer that has stepped."""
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
                recorder.end_inference()
                recorder.use_clock(CudaClock(gpu))
        block = recorder.begin_train(self._adapter)
        self._prepare(block)
        return block

    def begin_with_backward(self) -> Block:
        """Like `begin`. A backward pass shows that what looked like evaluation was training."""
        if self._recorder.forced_mode is None:
            block = self._recorder.inference_was_training(self._adapter)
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
        """Whether this optimizer replaces the counting one, as after a resume in this process.

        It does if it is new, and its parameters have the same shapes.
        """
        if id(optimizer) in self.have_stepped or self._recorder.step < STARTUP_STEPS:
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
        """Count a CUDA graph's replay as progress once it has run. It may be a whole step."""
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


class _Watch(NamedTuple):
    """The version counters of some of an optimizer's weights, as a backward pass ended."""

    optimizer: _Reference
    ends_steps: bool
    versions: list[tuple[Parameter, int]]

    def has_stepped(self) -> bool:
        """Whether most have changed. Clamping a weight or two between passes is no update."""
        changed = 0
        for parameter, version in self.versions:
            tensor = parameter.get()
            # A model may be freed right after its last step.
            changed += self.ends_steps if tensor is None else tensor._version != version
        return changed > len(self.versions) / 2


class UnseenUpdates:
    """Detects weight updates that call no hook: a compiled optimizer's, and those made by hand.

    They show afterwards, in the version counters of the weights that had gradients.
    """

    def __init__(self, models: Models) -> None:
        self._models = models
        self._table: list[Parameter] | None = None
        """The table of parameters that `_groups` was made from."""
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
    """The version counters of the last few parameters that have gradients."""
    found = (
        (each, tensor._version)
        for each in reversed(parameters)
        if (tensor := each.get()) is not None and tensor.is_leaf and tensor.grad is not None
    )
    return list(islice(found, WEIGHTS_WATCHED))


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
