"""Follows optimizers and loss scalers, which end training steps. `loop.py` has the states."""

from __future__ import annotations

import math
import weakref
from typing import Any

import torch
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from ..rank.block import DISCARD, Block
from ..rank.recorder import Recorder
from . import optimizer_state
from .gradients import Gradients
from .loop import Loop
from .loop_signals import LoopSignals
from .models import Models
from .naming import tensors_of
from .parallel import RESOLVERS
from .parameters import Parameters
from .probe import Probe
from .steps import Steps, optimizer_depth

PATIENCE = 51
"""At this many steps of other optimizers, the one that counts steps is taken to be out of use."""
STEPS_OF_A_START = 5
"""An optimizer that first steps within these works beside the counting one, as a twin's does."""


class Update:
    def __init__(
        self,
        recorder: Recorder,
        loop: Loop,
        models: Models,
        steps: Steps,
        parameters: Parameters,
        gradients: Gradients,
        probe: Probe,
        signals: LoopSignals,
    ) -> None:
        self._recorder = recorder
        self._loop = loop
        self._models = models
        self._steps = steps
        self._parameters = parameters
        self._gradients = gradients
        self._probe = probe
        self._signals = signals
        self._step_before_scaler = 0
        self._have_stepped = weakref.WeakValueDictionary[int, Optimizer]()

    def on_optimizer_grew(self, optimizer: Optimizer, /, *_: Any, **__: Any) -> None:
        self._models.meet_optimizer(optimizer)
        self._models.stale = True

    def on_optimizer(self, optimizer: Optimizer, args: Any, keywords: Any) -> None:
        if _is_a_librarys_step():
            return
        recorder = self._recorder
        self._models.meet_optimizer(optimizer)
        self._steps.update_is_seen()
        self._signals.optimizer_begins(optimizer)
        if self._is_a_successor(optimizer):
            recorder.counter.expect_another()
        self._have_stepped[id(optimizer)] = optimizer
        if recorder.train is None and recorder.counter.may_count(optimizer):
            self._steps.begin()
        if self._loop.backward_depth:
            self._steps.skipping.cannot("steps during the backward pass")
        if recorder.train is None or self._loop.backward_depth:
            return
        self._signals.unused.check()
        if recorder.counter.may_count(optimizer):
            optimizer_state.read(optimizer, recorder.train, self._probe)
        if not any(resolver.exchanges_in_step(optimizer) for resolver in RESOLVERS):
            self._gradients.read_final()
        only_waits = any(resolver.exchanges_updates(optimizer) for resolver in RESOLVERS)
        recorder.enter("sync" if only_waits else "optimizer")
        self._steps.skipping.optimizer_begins(recorder.train, optimizer, args, keywords)

    def _is_a_successor(self, optimizer: Optimizer) -> bool:
        """As after a resume in this process: it is new, and holds a copy of the counting one's."""
        if id(optimizer) in self._have_stepped or self._recorder.step < STEPS_OF_A_START:
            return False
        counting = self._recorder.counter.optimizer
        return isinstance(counting, Optimizer) and _shapes(counting) == _shapes(optimizer)

    def on_optimizer_end(self, optimizer: Optimizer, *_: Any) -> None:
        if _is_a_librarys_step():
            return
        recorder = self._recorder
        self._steps.update_is_seen()
        self._steps.skipping.optimizer_ends(optimizer)
        block = recorder.train
        if block is not None:
            self._gradients.read_final()  # a closure may have run in the meantime
            self._parameters.record_optimizer(block, optimizer)
            self._record_skip(block, optimizer)
            # Optimizers that step during the backward pass are many: one for each parameter.
            patience = math.inf if self._loop.backward_depth else PATIENCE
            if recorder.counter.optimizer_stepped(optimizer, patience, _train_the_same):
                self._signals.step_ends(block, optimizer)
                self._steps.end()
        if recorder.stop_due and optimizer_depth() <= 1:  # one that wraps this must finish first
            recorder.stop_if_due()

    def _record_skip(self, block: Block, optimizer: Optimizer) -> None:
        """A GradScaler always calls a fused optimizer, and tells it in a tensor to do nothing."""
        found_inf = getattr(optimizer, "found_inf", None)
        if isinstance(found_inf, torch.Tensor):
            block.skipped_if += self._probe.measure_all(block, [(DISCARD, found_inf)], hashed=False)

    def on_scaler_step(self, /, *_: Any, **__: Any) -> None:
        self._step_before_scaler = self._recorder.step
        self._gradients.read_final()

    def on_scaler_step_end(self, scaler: Any, /, optimizer: Optimizer, *_: Any, **__: Any) -> None:
        if _is_a_librarys_step():
            return
        recorder = self._recorder
        is_still_open = recorder.train is not None and recorder.step == self._step_before_scaler
        if is_still_open and scaler.is_enabled() and recorder.counter.may_count(optimizer):
            self._steps.end(skipped=True)
            recorder.stop_if_due()

    def on_engine_step(self, engine: Any, /, *_: Any, **__: Any) -> None:
        self._steps.update_is_seen()
        self._steps.skipping.cannot("DeepSpeed steps")
        self._signals.engine_begins(self._steps.begin(), engine)
        self._gradients.read_final()
        self._recorder.enter("optimizer")

    def on_engine_step_end(self, engine: Any, /, *_: Any, **__: Any) -> None:
        """The engine has more to do, so a stop waits for the next forward pass."""
        if self._recorder.counter.optimizer_stepped(engine, PATIENCE):
            self._steps.end(any(resolver.scaler_has_skipped(engine) for resolver in RESOLVERS))

    def on_joined_step(self, /, *_: Any, **__: Any) -> None:
        """Out of data, this rank shadows its peers under `DDP.join`. Its count must keep up."""
        self._recorder.end_step()


def _is_a_librarys_step() -> bool:
    return any(resolver.is_stepping_by_itself() for resolver in RESOLVERS)


def _shapes(optimizer: Optimizer) -> list[torch.Size]:
    return [tensor.shape for tensor in tensors_of(optimizer) if not is_lazy(tensor)]


def _train_the_same(one: Optimizer, other: Optimizer) -> bool:
    first = _first_parameter(one)
    return first is not None and first is _first_parameter(other)


def _first_parameter(optimizer: Optimizer) -> torch.Tensor | None:
    tensors = (tensor for group in optimizer.param_groups for tensor in group["params"])
    return next(tensors, None)
