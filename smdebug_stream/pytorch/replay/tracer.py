"""Keeps the calls of a training step, and replays one if the loss or a gradient is not finite.

| The problem shows | What is replayed | When |
|---|---|---|
| in the loss, or as an exception | the model's and the loss's calls | as backward begins |
| in the local gradients | the model's calls, with a backward pass | as backward ends |

A sharded model's weights are whole only while their FSDP unit runs. So there, the layer that first
returns such values is replayed at once, and so is the unit whose gradient first has them.

After it has reported a replay, it stays off for `QUIET_STEPS` steps without non-finite values.
"""

from __future__ import annotations

import linecache
import weakref
from collections import deque
from typing import Any

import torch
from torch.nn import Module
from torch.utils._pytree import tree_leaves

from ...events import rows as R
from ...events.records import json_safe
from ...events.tensors import ORIGIN_PREFIX
from ...masking import masked
from ...rank.recorder import Recorder
from ...rank.step.block import StepBlock
from ..model import wrappers
from ..model.layers import Layer, Parameter
from ..model.models import Models
from ..parallel.torch_distributed import is_fully_sharded
from ..tensors.dtypes import KNOWN, is_finite
from ..tensors.reader import TensorReader, copy_tensor, leaves, local
from .dispatch_mode import LayerCall, NonFiniteOrigin, scripts_line
from .rerun import CallContext, ModuleCall, ReplayResult, deadline_from_now, replay

QUIET_STEPS = 20
MAX_CALLS = 8
"""How many calls of models are kept for one backward pass."""
MAX_UNKNOWN_MODULES = 3
MAX_TRIALS = 16
"""The limit on replays of sharded layers after which the loss was finite. Each layer gets one."""
MAX_SAVED_BYTES = 64 << 20
MAX_LINE_LENGTH = 160


class Tracer:
    """Decides when to replay a call, and reports what it finds as an `origin` event."""

    def __init__(self, recorder: Recorder, models: Models, reader: TensorReader) -> None:
        self._recorder = recorder
        self._models = models
        self._reader = reader
        self._calls: list[ModuleCall] = []
        self._unknown_modules: deque[ModuleCall] = deque(maxlen=MAX_UNKNOWN_MODULES)
        self._running: ModuleCall | None = None
        self._units: dict[str, ModuleCall] = {}
        """By path, the latest call of each FSDP unit."""
        self._trial: tuple[ModuleCall, ReplayResult] | None = None
        """A sharded layer's replay, which counts only if the loss turns out not to be finite."""
        self._tried: set[str] = set()
        self._enabled_from = 0
        """The first step that may be replayed."""
        self._first_gradient_slot = 0

    def _is_on(self, block: StepBlock) -> bool:
        setting = self._recorder.capture.trace_origin
        is_wanted = self._reader.gpu() is None if setting is None else setting
        return is_wanted and block.mode == "train" and block.step >= self._enabled_from

    # Keeping calls

    def on_call(self, block: StepBlock, layer: Layer, args: tuple[Any, ...]) -> None:
        """The script calls a model. Its samples have not been counted yet."""
        self._running = None
        if self._is_on(block) and len(self._calls) < MAX_CALLS and torch.is_grad_enabled():
            is_micro_batch = layer.is_model and not layer.path
            self._running = ModuleCall(
                module=layer.module,
                path=layer.path,
                args=args,
                context=CallContext.now(self._reader.gpu(), with_random_states=True),
                caller=scripts_line() or ("", 0),
                batch=_batch_of(args),
                first_sample=block.samples if is_micro_batch else 0,
            )

    def on_return(self, block: StepBlock, keywords: dict[str, Any], slots: range) -> None:
        """The model of `on_call` has returned. Its output is in these slots, if it is recorded."""
        call, self._running = self._running, None
        if call:
            call.keywords = keywords
            call.batch = call.batch or _batch_of(keywords)
            if slots and not block.awaited:
                call.came_out_finite = not block.has_non_finite(slots)
            self._calls.append(call)

    def on_unknown_module(self, module: Module, args: Any, keywords: Any) -> None:
        """A module that is in no model has returned. After a model, it may be the loss."""
        if self._calls and torch.is_grad_enabled():
            name = type(module).__name__
            call = self._within(self._calls[-1], module, name, args, keywords)
            call.module = lambda: module  # the script may have made it for this one call
            self._unknown_modules.append(call)

    def on_layer(
        self, block: StepBlock, layer: Layer, args: Any, keywords: Any, first_slot: int
    ) -> None:
        """A layer of a sharded model has returned, and its output is from `first_slot` on."""
        module = layer.module()
        if self._running is None or module is None or block.awaited:
            return
        is_unit = is_fully_sharded(module)
        is_new = layer.path not in self._tried and len(self._tried) < MAX_TRIALS
        is_suspect = is_new and not self._trial and block.has_non_finite_since(first_slot)
        if is_unit or is_suspect:
            call = self._within(self._running, module, layer.path, args, keywords)
            call.batch = call.batch or _batch_of(args or keywords)
            if is_unit:
                self._units[layer.path] = call
            if is_suspect and _is_finite(args[:1]) and not self._began_with_nans(block):
                self._tried.add(layer.path)
                outcome = replay(call, False, deadline_from_now())
                if outcome.origin:
                    self._trial = call, outcome
                    self._save(block, outcome.origin.place.call)  # while its weights are whole

    def _within(
        self, outer: ModuleCall, module: Module, path: str, args: Any, keywords: Any
    ) -> ModuleCall:
        return ModuleCall(
            module=weakref.ref(module),
            path=path,
            args=args,
            keywords=keywords,
            context=CallContext.now(outer.context.gpu, with_random_states=False),
            caller=scripts_line() or outer.caller,
            batch=outer.batch,
            first_sample=outer.first_sample,
        )

    def forget(self) -> None:
        self._calls, self._units, self._trial, self._running = [], {}, None, None
        self._unknown_modules.clear()

    # Detecting non-finite values

    def backward_begins(self, block: StepBlock, roots: Any) -> None:
        self._first_gradient_slot = len(block.entries)
        if block.awaited:  # on a device: calls are kept only if `trace_origin` allows this wait
            is_non_finite = bool(self._calls) and not _is_finite(roots)
        else:
            is_non_finite = block.has_non_finite(block.loss[-MAX_CALLS:])
        if is_non_finite:
            self._trace_forward(block)

    def step_is_abandoned(self, block: StepBlock) -> None:
        """Replay a non-finite forward pass if the script has raised, as on seeing a NaN loss."""
        if any(call.came_out_finite is False for call in self._calls):
            self._trace_forward(block)

    def on_sharded_gradient(self, block: StepBlock, parameter: Parameter, slot: int) -> None:
        if not self._units or block.scaled or not block.has_non_finite_since(slot):
            return
        around = [path for path in self._units if not path or parameter.path.startswith(f"{path}.")]
        calls = [self._units[max(around, key=len)]] if around else []
        self._trace(block, calls, backward=True)

    def backward_ends(self, block: StepBlock) -> None:
        may_overflow = bool(block.scaled)  # under a loss scaler, they do as a matter of course
        if self._calls and not may_overflow:
            if block.awaited:
                tensors = (each.get() for each in self._models.parameters)
                is_non_finite = not _is_finite([each.grad for each in tensors if each is not None])
            else:
                is_non_finite = self._has_bad_local_gradient(block)
            if is_non_finite:
                self._trace(block, [*self._calls, *self._unknown_modules][::-1], backward=True)
        self.forget()

    def _has_bad_local_gradient(self, block: StepBlock) -> bool:
        """Check only this rank's own, so that a rank that merely receives NaNs replays nothing."""
        rows = block.rows[self._first_gradient_slot : len(block.entries)]
        return bool(rows[:, R.NANS].any() or rows[:, R.INFS].any())

    # Replaying

    def _trace_forward(self, block: StepBlock) -> None:
        if self._trial and self._is_on(block):
            self._report(block, *self._trial, backward=False)
        suspects = [call for call in self._calls if not call.came_out_finite]
        self._trace(block, [*suspects, *self._unknown_modules], backward=False)

    def _trace(self, block: StepBlock, calls: list[ModuleCall], backward: bool) -> None:
        if calls and self._is_on(block) and not self._began_with_nans(block):
            deadline = deadline_from_now()
            tried = []
            for call in calls:
                tried.append((call, replay(call, backward, deadline)))
                if origin := tried[-1][1].origin:
                    self._save(block, origin.place.call)
                    break
            best = max(tried, key=lambda pair: (bool(pair[1].origin), bool(pair[1].problem)))
            self._report(block, *best, backward)
        self._enabled_from = block.step + QUIET_STEPS
        self.forget()

    def _began_with_nans(self, block: StepBlock) -> bool:
        return block.began_with_nans(self._recorder.names.catalog)

    def _report(
        self, block: StepBlock, call: ModuleCall, outcome: ReplayResult, backward: bool
    ) -> None:
        self._enabled_from = block.step + QUIET_STEPS
        self._tried.clear()
        data: dict[str, Any] = {"phase": "backward" if backward else "forward"}
        if outcome.origin:
            data |= _describe(outcome.origin, call)
            if not self._recorder.capture.keep_batches:  # they may be the data itself
                data["operands"] = []
        elif outcome.problem:
            data["problem"] = outcome.problem
        elif outcome.is_clean and (backward or call.came_out_finite is False):
            data |= {"clean": True, "random": outcome.has_drawn, "altered": outcome.is_altered}
        else:
            return
        self._recorder.emit("origin", data)

    def _save(self, block: StepBlock, origin_call: LayerCall | None) -> None:
        """Keep the layer's inputs and weights with the batch, for an alert that saves the batch."""
        if origin_call is None or not self._recorder.capture.keep_batches:
            return
        layer = origin_call.layer
        tensors = {f"inputs/{key[1:]}": each for key, each in leaves(origin_call.args)}
        tensors |= {f"inputs/{key[1:]}": each for key, each in leaves(origin_call.keywords)}
        state = (*layer.named_parameters(), *layer.named_buffers())
        tensors |= {f"weights/{name}": each for name, each in state}
        tensors = {name: each for name, each in tensors.items() if each.dtype in KNOWN}
        if sum(each.nbytes for each in tensors.values()) <= MAX_SAVED_BYTES:
            block.batch_copy |= {
                f"{ORIGIN_PREFIX}{name}": copy_tensor(each) for name, each in tensors.items()
            }


def _describe(origin: NonFiniteOrigin, call: ModuleCall) -> dict[str, Any]:
    place = origin.place
    data: dict[str, Any] = {"operator": place.operator, "file": place.file, "line": place.line}
    data["code"] = masked(linecache.getline(place.file, place.line).strip())[:MAX_LINE_LENGTH]
    data["samples"] = [call.first_sample + row for row in origin.samples]
    data["phase"] = "backward" if origin.is_backward else "forward"
    data["operands"] = origin.operands
    if place.call:
        data |= {"module": place.call.path, "module_type": wrappers.class_name(place.call.layer)}
    if call.context.autocast:
        data["autocast"] = str(call.context.autocast).removeprefix("torch.")
    return dict(json_safe(data))


def _batch_of(arguments: Any) -> int:
    tensors = (tensor for _, tensor in leaves(arguments) if tensor.dim() and not tensor.is_nested)
    return next(map(len, tensors), 0)


def _is_finite(value: Any) -> bool:
    floats = (each for each in tree_leaves(value) if torch.is_tensor(each) and not each.is_sparse)
    return all(is_finite(local(each)) for each in floats)
