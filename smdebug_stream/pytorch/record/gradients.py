"""Records a backward pass's loss and gradients, and divides them by the loss scale.

A *local* gradient is this rank's own, and is read as autograd finishes it. All gradients are read
again, once, when they are *final*: after the all-reduce, and before anything unscales or clips
them.

Reading each local gradient by itself costs the host more than all else. So on a GPU, or when the
budget is tight, they are *deferred* if nothing is known to change them before the backward pass
ends, and are then read together. With a tight budget and a single rank, even the hooks are removed,
once they have shown that every pass gives every parameter a gradient, and in which order.
"""

from __future__ import annotations

import operator
import time
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import torch
from torch.autograd import Variable
from torch.compiler import is_compiling

from ...rank.adapter import TensorTap
from ...rank.patching.dynamo import not_compiled
from ...rank.recorder import Recorder
from ...rank.step.block import DISCARD, StepBlock
from ...rank.step.phases import Timestamp
from .. import guard
from ..model.layers import Parameter
from ..model.models import Models
from ..parallel.torch_distributed import copies_gradients
from ..replay.tracer import Tracer
from ..tensors.reader import leaves
from .gradient_use import LostPasses, ScaledClipping
from .parameters import Parameters, ParameterTensors, with_tensors

_local_slot = operator.attrgetter("local_slot")
_hooks_of = operator.attrgetter("_post_accumulate_grad_hooks")


class PassOrder:
    """What hooks have shown of the backward passes through the current models."""

    def __init__(self, _: Models) -> None:
        self.parameters: list[Parameter] = []
        """All of them, in the order in which their gradients are finished. Empty until known."""
        self.needs_hooks = False
        """Whether a pass has left a parameter out, or something has taken a gradient away."""


class Gradients:
    """Hooks the parameters' gradients, and reads each one at the right moment."""

    def __init__(
        self, recorder: Recorder, parameters: Parameters, tracer: Tracer, tap: TensorTap
    ) -> None:
        self._recorder = recorder
        self._parameters = parameters
        self._models = parameters.models
        self._reader = parameters.reader
        self._rotation = parameters.rotation
        self._tracer = tracer
        self._tap = tap
        self.lost_passes = LostPasses(recorder, self._reader)
        self.clipping = ScaledClipping(self._reader)
        self.unread = False
        """Whether the gradients have changed since they were last read as final."""
        self.arrived: list[Parameter] = []
        """The parameters whose gradients the latest backward pass has finished."""
        self._sharded_arrived: list[Parameter] = []
        self._exchanged: set[Parameter] = set()
        """Those whose gradients were read as final, before the step's latest backward pass."""
        self._has_read_final = self._has_left_some_out = False
        self._hooked = 0
        """How many parameters have a hook on their finished gradient."""
        self._without_hooks = False
        """Whether this step reads the local gradients as each backward pass ends."""
        self._unhooked = ParameterTensors([], [])
        """The parameters to read then."""
        self._has_local = False
        """Whether this step has recorded a local gradient."""
        self._expected = 0
        """How many gradients the last pass finished."""
        self._last_arrival: Timestamp | None = None
        """When the latest one was finished. Under DDP, the rest of the pass is the all-reduce."""
        self._scale_slot: int | None = None
        self._loss_is_scaled = False
        self._may_defer = False
        self._deferred = ParameterTensors([], [])
        self._versions: list[int] = []
        """The version counter of each deferred gradient, to detect a change before it is read."""
        self._changed_while_deferred = False
        self._fast_until = 0
        """Until this many gradients have arrived, a hook may defer one without `on_gradient`."""
        self._final_entries: dict[int, int] = {}
        """A cache for `_reuse_local`: by a local gradient's entry, that of the final one."""

    # Hooks

    def step_begins(self, block: StepBlock) -> None:
        self._scale_slot = None
        self._has_local = self._has_read_final = self._has_left_some_out = False
        self._exchanged.clear()
        for parameter in self._models.parameters:
            parameter.local_slot = None
        order = self._models.cached(PassOrder)
        is_regular = order.parameters and not (order.needs_hooks or self._changed_while_deferred)
        if not (is_regular and block.account.rotates) or self._tap.open:
            self.register_hooks()
        elif not self._without_hooks:
            self._models.remove_hooks()
            self._without_hooks = True

    def register_hooks(self) -> None:
        """Hook the trainable parameters. It runs each step: one may be unfrozen or replaced."""
        hooked = 0
        self._without_hooks = False
        for parameter, tensor in zip(*with_tensors(self._models.parameters), strict=True):
            if parameter.shard or parameter.sharded_over:
                continue
            if not (tensor.requires_grad and tensor.is_leaf):
                continue
            present = tensor._post_accumulate_grad_hooks or ()
            if parameter.hook is None or parameter.hook.id not in present:
                parameter.hook = tensor.register_post_accumulate_grad_hook(self._hook(parameter))
            hooked += 1
        self._hooked = hooked

    def _hook(self, parameter: Parameter) -> Callable[..., None]:
        @not_compiled
        def smdebug_stream_hook(tensor: torch.Tensor) -> None:
            if is_compiling():
                return
            is_in_the_middle = len(self.arrived) < self._fast_until and self._versions
            if is_in_the_middle and guard.try_fast_path(self._defer, parameter, tensor):
                self.arrived.append(parameter)
            else:
                guard.run(self.on_gradient, (parameter, tensor))

        return torch.utils.hooks.unserializable_hook(smdebug_stream_hook)

    def _hook_sharded(self) -> None:
        """Hook sharded parameters' gathered tensors, which exist once backward begins."""
        for parameter in self._models.sharded:
            whole = parameter.shard.whole() if parameter.shard else None
            if whole is None or not whole.requires_grad:
                continue
            if parameter.hook is None or parameter.hook.id not in (whole._backward_hooks or ()):
                hook = guard.hook(self.on_sharded_gradient, parameter)
                parameter.hook = whole.register_hook(hook)

    # The loss and its scale

    def use_scale(self, block: StepBlock, scale: torch.Tensor) -> None:
        """Note the scale of the next loss. It is read like any tensor, so no device is awaited."""
        self._loss_is_scaled = True
        if self._scale_slot is None:
            self._scale_slot = self._reader.measure(block, DISCARD, scale)

    def _unscale(self, block: StepBlock, slots: list[int]) -> None:
        if self._scale_slot is not None:
            block.scaled.setdefault(self._scale_slot, []).extend(slots)

    def record_loss(self, block: StepBlock, roots: Any) -> None:
        """Record the single values that a backward pass starts from as the step's loss."""
        is_scaled, self._loss_is_scaled = self._loss_is_scaled, False
        self.clipping.are_scaled = is_scaled
        entry = self._recorder.names.loss
        if "losses" not in block.collections or block.loss_named or entry == DISCARD:
            return
        losses = [root for _, root in leaves(roots) if root.numel() == 1]
        slots = self._reader.measure_many(block, [entry] * len(losses), losses)
        block.loss += slots
        if is_scaled:
            self._unscale(block, slots)

    # Local gradients

    def last_finished(self) -> Parameter | None:
        """The parameter whose gradient the latest backward pass finished last, if hooks told."""
        return self.arrived[-1] if self.arrived and not self._without_hooks else None

    def pass_begins(self, block: StepBlock) -> None:
        if self._without_hooks:
            self._unhooked = with_tensors(self._models.cached(PassOrder).parameters)
            if not any(map(_hooks_of, self._unhooked.tensors)):
                return
            self._unhooked = ParameterTensors([], [])
            self.register_hooks()  # one of the script's may change a gradient
        if self._has_read_final and self._recorder.world > 1:
            self._exchanged.update(self.arrived, self._sharded_arrived)
        self.arrived.clear()
        self._sharded_arrived.clear()
        self._last_arrival = None
        self._deferred, self._versions = ParameterTensors([], []), []
        self._hook_sharded()
        ddps = self._models.live_ddps()
        if ddps:
            are_left_alone = len(ddps) == 1 and copies_gradients(ddps[0])
        else:
            are_left_alone = self._recorder.world == 1
        is_safe = are_left_alone and not self._changed_while_deferred
        self._may_defer = is_safe and (block.account.rotates or self._reader.uses_a_device())
        # `on_gradient` must see the last gradient, at which DDP's wait for the all-reduce begins.
        is_count_fixed = not any(getattr(ddp, "find_unused_parameters", False) for ddp in ddps)
        if self._may_defer and is_count_fixed and not self._tap.open:
            self._fast_until = self._expected - 1

    def on_gradient(self, parameter: Parameter, tensor: torch.Tensor) -> None:
        """Autograd has finished the gradient of `tensor`."""
        recorder = self._recorder
        block = recorder.train
        if block is None:
            return
        gradient = tensor.grad
        if self._tap.open:
            self._tap.offer("gradient", tensor, gradient)
        self.unread = True
        if self._may_defer and self._defer(parameter, tensor):
            if len(self._versions) == 1:  # this comes before DDP's, which writes the averages
                Variable._execution_engine.queue_callback(guard.hook(self._read_deferred))
        else:
            if self._versions:
                self._read_deferred()  # or the order would be wrong
            if gradient is not None:
                slot = parameter.local_slot = self._read_local(block, parameter, gradient)
                if slot is not None:
                    block.superseding.append(slot)
        self.arrived.append(parameter)
        if self._models.ddps:
            self._last_arrival = recorder.timeline.now(self._last_arrival)
            if len(self.arrived) == (self._expected or self._hooked):
                recorder.heartbeat.phase = "sync"  # should the rank hang now, it is in the exchange

    def on_sharded_gradient(self, parameter: Parameter, gradient: torch.Tensor | None) -> None:
        """Record one pass's gradient, before FSDP or DeepSpeed takes it. Passes are merged."""
        block = self._recorder.train
        if block is not None and gradient is not None:
            first_slot = len(block.entries)
            self.unread = True
            self._sharded_arrived.append(parameter)
            self._read_local(block, parameter, gradient)
            self._tracer.on_sharded_gradient(block, parameter, first_slot)

    def on_output_gradient(self, block: StepBlock, entry: int, gradient: torch.Tensor) -> None:
        if block is not self._recorder.train:
            return
        slot = self._reader.measure(block, entry, gradient)
        if slot is not None:
            self._unscale(block, [slot])
            self._reader.keep(block, entry, gradient)

    def _read_local(
        self, block: StepBlock, parameter: Parameter, gradient: torch.Tensor
    ) -> int | None:
        if "local_gradients" not in block.collections:
            return None
        entry = self._parameters.entry("local_gradients", parameter, gradient)
        if entry == DISCARD:
            return None
        if block.wanted:
            self._reader.keep(block, entry, gradient)
        slot = self._reader.measure(block, entry, gradient)
        self._has_local |= slot is not None
        if slot is not None and self._scale_slot is not None:
            self._unscale(block, [slot])
        return slot

    def _defer(self, parameter: Parameter, tensor: torch.Tensor) -> bool:
        """Queue this tensor's gradient for `_read_deferred`, unless it can't wait."""
        gradient = tensor.grad
        has_other_hooks = len(tensor._post_accumulate_grad_hooks or ()) > 1
        if gradient is None or has_other_hooks or gradient.is_sparse:
            return False
        self._versions.append(gradient._version)
        self._deferred.parameters.append(parameter)
        self._deferred.tensors.append(tensor)
        return True

    def _read_deferred(self) -> None:
        (parameters, tensors), versions = self._deferred, self._versions
        self._deferred, self._versions = ParameterTensors([], []), []
        block = self._recorder.train
        if block is None or not parameters:
            return
        gradients = ParameterTensors(parameters, [tensor.grad for tensor in tensors])
        present = [None if each is None else each._version for each in gradients.tensors]
        if present != versions:
            self._changed_while_deferred = True
            gradients = gradients.where(list(map(operator.eq, present, versions)))
        self._record_local(block, gradients)

    def _record_local(self, block: StepBlock, gradients: ParameterTensors) -> None:
        slots = self._parameters.record(block, "local_gradients", gradients)
        self._has_local |= bool(slots)
        if len(slots) == len(gradients.parameters):
            for parameter, slot in zip(gradients.parameters, slots, strict=True):
                parameter.local_slot = slot
        block.superseding += slots
        self._unscale(block, slots)

    def pass_ends(self) -> None:
        self._fast_until = 0
        last_arrival, self._last_arrival = self._last_arrival, None
        unhooked, self._unhooked = self._unhooked, ParameterTensors([], [])
        block = self._recorder.train
        if block is None:
            return
        self.unread = True
        if self._without_hooks:
            self._read_unhooked(block, unhooked)
            return
        self._expected = len(self.arrived)
        if last_arrival is not None and self._models.live_ddps():
            self._recorder.enter("sync", last_arrival)
        if self._recorder.world == 1 and not self._models.ddps and not self._models.sharded:
            self._learn_order()

    def _learn_order(self) -> None:
        order, arrived = self._models.cached(PassOrder), self.arrived
        if order.needs_hooks:
            return
        order.needs_hooks = not arrived or len(arrived) != self._hooked
        if order.parameters[: len(arrived)] != arrived:
            known = set(arrived)
            others = [each for each in self._models.parameters if each not in known]
            order.parameters = arrived + others
            order.needs_hooks |= any(each.grad is None for each in with_tensors(arrived).tensors)

    def _read_unhooked(self, block: StepBlock, weights: ParameterTensors) -> None:
        found = [
            each.grad if each.requires_grad and each.is_leaf else None for each in weights.tensors
        ]
        gradients = ParameterTensors(weights.parameters, found)
        if type(None) in map(type, found):
            gradients = gradients.where([each is not None for each in found])
        if len(gradients.tensors) < self._hooked:
            self._models.cached(PassOrder).needs_hooks = True
        self._record_local(block, gradients)

    # Final gradients

    def are_exchanged(self) -> bool:
        """Whether the backward pass has all-reduced them. Under DDP's `no_sync` it hasn't."""
        first = next(iter(self._models.parameters), None)
        if first and first.shard and first.shard.gradient:  # not until its engine steps
            return False
        if first and first.sharded_over:
            return True
        ddps = self._models.live_ddps()
        return any(getattr(ddp, "require_backward_grad_sync", True) for ddp in ddps)

    def note_exchange(self, block: StepBlock, kind: str) -> None:
        """Set `Signals.exchange`.

        If a pass misses a parameter that an earlier one has exchanged, its final gradient is read
        again, after whatever the script has done to it.
        """
        if self._exchanged and self._exchanged.difference(self.arrived, self._sharded_arrived):
            self._has_left_some_out = True
        is_partial = self._has_left_some_out and kind in ("all_reduce", "16_bits")
        block.signals["exchange"] = "partial" if is_partial else kind

    def on_changed(self, /, *_: Any, **__: Any) -> None:
        self.unread = True

    def read_final(self, /, *_: Any, **__: Any) -> None:
        """Record the final gradients. A job of one rank reuses the rows of its local ones."""
        block = self._recorder.train
        if block is None or not self.unread:
            return
        self.unread, self._has_read_final = False, True
        if "gradients" not in block.collections:
            return
        began, turn = time.perf_counter(), block.account.weights
        # With no local gradients, only these give the norm and show a NaN, so none is left out.
        rotates = self._has_local
        everyone = self._models.parameters
        parameters = self._rotation.parameters(block, "gradients") if rotates else everyone
        slots: list[int] = []
        if self._recorder.world == 1 and not block.wanted:
            read = [each for each in parameters if each.local_slot is not None]
            parameters = [each for each in parameters if each.local_slot is None]
            slots += self._reuse_local(block, read)
        found = list(_final_gradients(parameters))
        if not (found or slots) and turn.every > 1:  # none that is due has a gradient on this rank
            found = list(islice(_final_gradients(everyone[::-1]), 1))
        gradients = ParameterTensors([each for each, _ in found], [each for _, each in found])
        slots += self._parameters.record(block, "gradients", gradients, turn if rotates else None)
        block.superseding += slots
        self._unscale(block, slots)
        if rotates:
            turn.host += time.perf_counter() - began

    def _reuse_local(self, block: StepBlock, parameters: list[Parameter]) -> range:
        sources: list[int] = list(map(_local_slot, parameters))
        local_entries = list(map(block.entries.__getitem__, sources))
        known = self._final_entries
        for entry, parameter in zip(local_entries, parameters, strict=True):
            if entry not in known and (tensor := parameter.get()) is not None:
                known[entry] = self._parameters.entry("gradients", parameter, tensor)
        return block.add_all_same([known.get(entry, DISCARD) for entry in local_entries], sources)


def _final_gradients(parameters: list[Parameter]) -> Iterator[tuple[Parameter, torch.Tensor]]:
    for parameter, tensor in zip(*with_tensors(parameters), strict=True):
        if tensor.requires_grad and tensor.is_leaf:
            shard = parameter.shard
            gradient = shard.gradient() if shard and shard.gradient else tensor.grad
            if gradient is not None:
                yield parameter, gradient
