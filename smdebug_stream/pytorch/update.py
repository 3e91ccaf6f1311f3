"""Handles the hooks of optimizers and loss scalers, which end training steps.

An *engine* is a library object, such as DeepSpeed's, that runs the optimizer for the script.
`loop.py` has the states.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.optim import Optimizer

from ..rank.recorder import Recorder
from ..rank.step.block import DISCARD, Block
from .loop import Loop
from .model.models import Models
from .parallel import RESOLVERS
from .record import optimizers
from .record.gradients import Gradients
from .record.loop_signals import LoopSignals
from .record.parameters import Parameters
from .steps import Steps, optimizer_depth
from .tensors.reader import TensorReader


class Update:
    """Records the final gradients and the optimizer's state, and ends the training step."""

    def __init__(
        self,
        recorder: Recorder,
        loop: Loop,
        models: Models,
        steps: Steps,
        parameters: Parameters,
        gradients: Gradients,
        reader: TensorReader,
        signals: LoopSignals,
    ) -> None:
        self._recorder = recorder
        self._loop = loop
        self._models = models
        self._steps = steps
        self._parameters = parameters
        self._gradients = gradients
        self._reader = reader
        self._signals = signals
        self._step_before_scaler = 0
        self._others = optimizers.OtherOptimizers(recorder, models)

    def on_optimizer_grew(self, optimizer: Optimizer, /, *_: Any, **__: Any) -> None:
        self._models.add_optimizer(optimizer)
        self._models.stale = True

    def on_optimizer(self, optimizer: Optimizer, args: Any, keywords: Any) -> None:
        if _is_internal_step():
            return
        recorder = self._recorder
        self._steps.unseen.forget()
        with recorder.error_guard("reading the optimizer"):
            self._models.add_optimizer(optimizer)
            self._steps.optimizer_begins(optimizer)
            if recorder.train is None and recorder.counter.may_count(optimizer):
                self._steps.begin()
            self._signals.optimizer_begins(optimizer)
            if recorder.train is not None and not self._loop.backward_depth:
                self._record_start(recorder.train, optimizer)
        if self._loop.backward_depth:
            recorder.cannot_skip("an optimizer that steps during the backward pass")
        else:
            self._steps.skipping.optimizer_begins(optimizer, args, keywords)

    def _record_start(self, block: Block, optimizer: Optimizer) -> None:
        recorder = self._recorder
        self._signals.unused.check()
        if recorder.counter.may_count(optimizer):
            optimizers.record_state(optimizer, block, self._reader)
        if not any(resolver.exchanges_in_step(optimizer) for resolver in RESOLVERS):
            self._gradients.read_final()
        only_waits = any(resolver.exchanges_updates(optimizer) for resolver in RESOLVERS)
        recorder.enter("sync" if only_waits else "optimizer")

    def on_optimizer_end(self, optimizer: Optimizer) -> None:
        if _is_internal_step():
            return
        recorder = self._recorder
        self._steps.skipping.optimizer_ends(optimizer)
        self._steps.unseen.forget()
        block = recorder.train
        if block is not None:
            self._gradients.read_final()  # a closure may have run in the meantime
            self._parameters.record_optimizer(block, optimizer)
            self._record_skip(block, optimizer)
            if self._steps.count(optimizer):
                self._others.step_ends(optimizer, self._steps.have_stepped)
                self._signals.step_ends(block, optimizer)
                self._steps.end()
        if recorder.stop_due and optimizer_depth() <= 1:  # one that wraps this must finish first
            recorder.stop_if_due()

    def _record_skip(self, block: Block, optimizer: Optimizer) -> None:
        """Record whether a GradScaler has skipped a fused optimizer's update.

        It always calls such an optimizer, and passes a `found_inf` tensor that cancels the update.
        """
        found_inf = getattr(optimizer, "found_inf", None)
        if isinstance(found_inf, torch.Tensor):
            block.skipped_if += self._reader.measure_all(
                block, [(DISCARD, found_inf)], hashed=False
            )

    def on_scaler_step(self, /, *_: Any, **__: Any) -> None:
        self._step_before_scaler = self._recorder.step
        self._gradients.read_final()

    def on_scaler_step_end(self, scaler: Any, /, optimizer: Optimizer, *_: Any, **__: Any) -> None:
        if _is_internal_step():
            return
        recorder = self._recorder
        is_still_open = recorder.train is not None and recorder.step == self._step_before_scaler
        if is_still_open and scaler.is_enabled() and recorder.counter.may_count(optimizer):
            self._steps.end(skipped=True)
            recorder.stop_if_due()

    def on_engine_step(self, engine: Any, /, *_: Any, **__: Any) -> None:
        self._steps.unseen.forget()
        if not any(resolver.has_loss_scaler(engine) for resolver in RESOLVERS):
            self._recorder.cannot_skip("DeepSpeed, unless it scales the loss, as in fp16")
        self._signals.engine_begins(self._steps.begin(), engine)
        self._gradients.read_final()
        self._recorder.enter("optimizer")

    def on_engine_step_end(self, engine: Any) -> None:
        """End the step. A stop waits for the next forward pass, since the engine has more to do."""
        if self._steps.count(engine):
            self._steps.end(any(resolver.scaler_has_skipped(engine) for resolver in RESOLVERS))

    def end_after_error(self, optimizer: Any) -> None:
        """End the step although `on_optimizer_end` or `on_engine_step_end` has raised."""
        if self._recorder.train is not None and self._steps.count(optimizer):
            self._steps.end()

    def on_joined_step(self, /, *_: Any, **__: Any) -> None:
        """Count a step that this rank, out of data, only shadows under `DDP.join`."""
        self._recorder.end_step()


def _is_internal_step() -> bool:
    return any(resolver.is_stepping_by_itself() for resolver in RESOLVERS)
