"""Handles the hooks of backward passes, and of waits for other ranks. `loop.py` has the states."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from ..rank.adapter import Tap
from ..rank.recorder import Recorder
from ..rank.step.block import DISCARD, Block
from ..rank.step.phases import Timestamp
from . import guard
from .loop import Loop
from .model.layers import Parameter
from .model.models import Models
from .parallel import RESOLVERS
from .record.gradients import Gradients
from .record.loop_signals import LoopSignals
from .record.parameters import Parameters
from .steps import Steps
from .tensors.reader import TensorReader, leaves


class BackwardPass:
    """Records the loss and the gradients of a backward pass, and times its phases."""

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
        tap: Tap,
    ) -> None:
        self._recorder = recorder
        self._loop = loop
        self._models = models
        self._steps = steps
        self._parameters = parameters
        self._gradients = gradients
        self._reader = reader
        self._signals = signals
        self._tap = tap
        self._loss_is_scaled = False
        self._arrived = signals.unused.arrived
        self._expected = 0
        """How many gradients the last pass finished."""
        self._last_gradient: Timestamp | None = None
        """When the latest gradient was finished. Under DDP, the rest of the pass is the all-reduce.
        """

    def on_scale(self, scaler: Any, /, *_: Any, **__: Any) -> None:
        """A GradScaler has scaled a loss."""
        if scaler.is_enabled() and scaler._scale is not None and not self._loop.backward_depth:
            block = self._steps.begin_with_backward()
            self._gradients.use_scale(block, scaler._scale)
            self._loss_is_scaled = True

    def on_engine_backward(self, engine: Any, /, *_: Any, **__: Any) -> None:
        for resolver in RESOLVERS:
            if scale := resolver.loss_scale(engine):
                block = self._steps.begin_with_backward()
                self._gradients.use_scale(block, torch.from_numpy(np.array(scale)))
                self._loss_is_scaled = True

    def on_backward(self, tensors: Any = None, *_: Any, **__: Any) -> None:
        self._steps.end_if_updated_unseen()
        self._loop.backward_depth += 1
        if self._loop.backward_depth > 1:
            return
        self._loop.forward_ended()
        self._arrived.clear()
        self._last_gradient = None
        if self._models.stale:
            self._steps.search()
        if not self._models.parameters:
            return
        block = self._steps.begin_with_backward()
        self._parameters.hook_unsharded()
        self._gradients.pass_begins(self._exchange_leaves_gradients_alone())
        if self._gradients.may_defer and not self._tap.open and self._last_is_known():
            guard.set_gradient_fast_path(self._on_gradient_fast)
        self._recorder.enter("backward")
        self._record_loss(block, tensors)
        self._loss_is_scaled = False
        self._signals.backward_begins(block, self._recorder.counter.optimizer)
        self._steps.tracer.backward_begins(block, tensors)

    def _exchange_leaves_gradients_alone(self) -> bool:
        ddps = [ddp for known in self._models.ddps if (ddp := known()) is not None]
        if not ddps:
            return self._recorder.world == 1
        return len(ddps) == 1 and any(resolver.copies_gradients(ddps[0]) for resolver in RESOLVERS)

    def _last_is_known(self) -> bool:
        """Whether every pass finishes the same number of gradients, so that the last is recognised.

        Under DDP, the last gradient marks where the wait for the all-reduce begins.
        """
        ddps = (known() for known in self._models.ddps)
        return not any(getattr(ddp, "find_unused_parameters", False) for ddp in ddps)

    def _on_gradient_fast(self, parameter: Parameter, tensor: torch.Tensor) -> bool:
        """A cheaper `on_gradient`, for a deferred gradient that is neither first nor last."""
        is_last = len(self._arrived) + 1 >= self._expected
        if is_last or not self._gradients.defer(parameter, tensor):
            return False
        self._arrived.append(parameter)
        return True

    def _record_loss(self, block: Block, roots: Any) -> None:
        entry = self._recorder.names.loss
        if "losses" not in block.collections or block.loss_named or entry == DISCARD:
            return
        losses = [(entry, root) for _, root in leaves(roots) if root.numel() == 1]
        slots = self._reader.measure_all(block, losses, hashed=False)
        block.loss += slots
        if self._loss_is_scaled:
            self._gradients.unscale(block, slots)

    def on_gradient(self, parameter: Parameter, tensor: torch.Tensor) -> None:
        """Autograd has finished the gradient of `tensor`."""
        recorder = self._recorder
        block = recorder.train
        if block is None:
            return
        if self._tap.open:
            self._tap.offer("gradient", tensor, tensor.grad)
        self._gradients.read_local(block, parameter, tensor)
        self._arrived.append(parameter)
        if self._models.ddps:
            self._last_gradient = recorder.timeline.now(self._last_gradient)
            if len(self._arrived) == (self._expected or self._parameters.hooked):
                recorder.heartbeat.phase = "sync"  # should the rank hang now, it is in the exchange

    def on_arriving_gradient(self, parameter: Parameter, gradient: torch.Tensor | None) -> None:
        """Record a sharded parameter's gradient of this pass, before FSDP or DeepSpeed takes it."""
        block = self._recorder.train
        if block is not None and gradient is not None:
            slot = len(block.entries)
            self._gradients.read_arriving(block, parameter, gradient)
            self._steps.tracer.on_sharded_gradient(block, parameter, slot)

    def on_backward_end(self) -> None:
        loop, recorder = self._loop, self._recorder
        loop.backward_depth = max(loop.backward_depth - 1, 0)
        if loop.backward_depth:
            return
        guard.set_gradient_fast_path(None)
        if recorder.train is None:
            return
        self._gradients.unread = True
        self._expected = len(self._arrived)
        self._steps.unseen.watch(recorder.counter.optimizer)
        ddps = [ddp for known in self._models.ddps if (ddp := known()) is not None]
        if ddps and self._last_gradient is not None:
            recorder.enter("sync", self._last_gradient)
        self._last_gradient = None
        recorder.enter("optimizer")
        recorder.heartbeat.phase = "input"
        self._steps.tracer.backward_ends(recorder.train)
        if self._has_exchanged(ddps):
            self._gradients.read_final()
        self._steps.end_if_postponed()

    def end_after_error(self) -> None:
        """Leave the BACKWARD state although `on_backward_end` has raised."""
        self._loop.backward_depth = 0
        self._steps.end_if_postponed()

    def _has_exchanged(self, ddps: list[Any]) -> bool:
        """Whether the gradients have been all-reduced. Under DDP's `no_sync` they haven't."""
        parameters = self._models.parameters
        first = parameters[0] if parameters else None
        if first and first.shard and first.shard.gradient:  # not until its engine steps
            return False
        if first and first.sharded_over:
            return True
        return any(getattr(ddp, "require_backward_grad_sync", True) for ddp in ddps)

    def on_wait(self, /, *_: Any, **__: Any) -> None:
        """The rank begins to wait for its peers."""
        self._loop.interrupted.append(self._recorder.timeline.phase)
        self._recorder.enter("sync")

    def on_wait_end(self, /, *_: Any, **__: Any) -> None:
        if self._loop.interrupted:
            self._recorder.enter(self._loop.interrupted.pop())
