"""Keeps the calls of a training step, and replays one if the loss or a gradient is not finite.

| The problem shows | What is replayed | When |
|---|---|---|
| in the loss, or as an exception | the model's and the loss's calls | as backward begins |
| in the local gradients | the model's calls, with a backward pass | as backward ends |

If no call made them, the loss's autograd graph is searched. The step also reads all of its weights
then, since one that was not due may be the source.

A GPU's statistics reach the host later. Those of the forward pass are copied as backward begins,
and awaited just before the update: the whole backward pass is queued behind them, and the weights
are still sound. To wait for the gradients would leave the GPU idle, so that must be asked for.

A sharded model's weights are whole only while their FSDP unit runs. So there, the layer that first
returns such values is replayed at once, and so is the unit whose gradient first has them.

After it has reported a replay, it stays off for `QUIET_STEPS` steps without non-finite values.
"""

from __future__ import annotations

import contextlib
import linecache
import time
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch.nn import Module
from torch.utils._pytree import tree_leaves

from ...events import rows as R
from ...events.records import json_safe
from ...events.tensors import ORIGIN_PREFIX
from ...masking import masked
from ...rank.recorder import Recorder
from ...rank.step.block import StepBlock
from .. import guard
from ..model import updates, wrappers
from ..model.layers import Layer, Parameter
from ..model.models import Models
from ..parallel.torch_distributed import is_fully_sharded
from ..tensors.dtypes import KNOWN, is_finite
from ..tensors.reader import TensorReader, copy_tensor, leaves, local
from .dispatch_mode import LayerCall, NonFiniteOrigin, scripts_line
from .loss_graph import Line, LossGraph, LossGraphs
from .rerun import CallContext, ModuleCall, ReplayResult, deadline_from_now, replay

QUIET_STEPS = 20
MAX_CALLS = 8
"""How many calls of models are kept for one backward pass."""
MAX_UNKNOWN_MODULES = 3
MAX_TRIALS = 16
"""The limit on replays of sharded layers after which the loss was finite. Each layer gets one."""
MAX_SAVED_BYTES = 64 << 20
MAX_LINE_LENGTH = 160
MAX_UNCHECKED_PASSES = 4
MAX_WAIT, POLL_INTERVAL = 20.0, 0.0002
"""Seconds. A GPU that takes longer is hung, or needs something that the host has yet to launch."""
STEPS_AFTER_A_LONG_WAIT = 1000


@dataclass(slots=True)
class KeptPass:
    """What is kept of the code that leads up to one backward pass, and where its results are."""

    calls: list[ModuleCall] = field(default_factory=list)
    unknown_modules: deque[ModuleCall] = field(
        default_factory=lambda: deque(maxlen=MAX_UNKNOWN_MODULES)
    )
    loss: LossGraph | None = None
    backward_line: Line = "", 0
    loss_slots: list[int] = field(default_factory=list)
    gradient_slots: range = range(0)


class Tracer:
    """Decides when to replay a call, and reports what it finds as an `origin` event."""

    def __init__(
        self,
        recorder: Recorder,
        models: Models,
        reader: TensorReader,
        read_all_weights: Callable[[StepBlock], None],
    ) -> None:
        self._recorder = recorder
        self._models = models
        self._reader = reader
        self._read_all_weights = read_all_weights
        self._losses = LossGraphs()
        self._pass = KeptPass()
        self._unchecked: deque[KeptPass] = deque(maxlen=MAX_UNCHECKED_PASSES)
        """The passes that have ended, and whose statistics are still on their way from a GPU."""
        self._sees_updates = True
        """False if the weights are updated with no hook called before, as by compiled code."""
        self._running: ModuleCall | None = None
        self._units: dict[str, ModuleCall] = {}
        """By path, the latest call of each FSDP unit."""
        self._trial: tuple[ModuleCall, ReplayResult] | None = None
        """A sharded layer's replay, which counts only if the loss turns out not to be finite."""
        self._tried: set[str] = set()
        self._enabled_from = 0
        """The first step that may be replayed."""

    def _is_on(self, block: StepBlock) -> bool:
        is_wanted = self._recorder.capture.trace_origin is not False
        return is_wanted and block.mode == "train" and block.step >= self._enabled_from

    # Keeping calls

    def on_call(self, block: StepBlock, layer: Layer, args: tuple[Any, ...]) -> None:
        """The script calls a model. Its samples have not been counted yet."""
        self._running = None
        self._losses.stop_learning()
        if self._is_on(block) and len(self._pass.calls) < MAX_CALLS and torch.is_grad_enabled():
            is_micro_batch = layer.is_model and not layer.path
            self._running = ModuleCall(
                module=layer.module,
                path=layer.path,
                args=args,
                context=CallContext.now(self._reader.gpu(), with_random_states=True),
                caller=scripts_line() or ("", 0),
                batch=_batch_of(args),
                first_sample=block.samples if is_micro_batch else 0,
                nodes=range(torch.autograd._get_sequence_nr(), 0),
            )

    def on_return(self, block: StepBlock, keywords: dict[str, Any], slots: range) -> None:
        """The model of `on_call` has returned. Its output is in these slots, if it is recorded."""
        call, self._running = self._running, None
        if call:
            call.keywords = keywords
            call.batch = call.batch or _batch_of(keywords)
            call.output_slots = slots
            call.nodes = range(call.nodes.start, torch.autograd._get_sequence_nr())
            self._pass.calls.append(call)
        if self._pass.calls:
            self._losses.model_returns(block.step)

    def on_unknown_module(self, module: Module, args: Any, keywords: Any) -> None:
        """A module that is in no model has returned. After a model, it may be the loss."""
        if self._pass.calls and torch.is_grad_enabled():
            name = type(module).__name__
            call = self._within(self._pass.calls[-1], module, name, args, keywords)
            call.module = lambda: module  # the script may have made it for this one call
            self._pass.unknown_modules.append(call)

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

    def step_ends(self) -> None:
        if self._unchecked:
            self._sees_updates = False
        self._losses.stop_learning(for_good=True)
        self._unchecked.clear()
        if self._pass.calls or self._running:
            self._forget_pass()

    def _forget_pass(self) -> None:
        self._pass, self._units, self._trial, self._running = KeptPass(), {}, None, None

    # Detecting non-finite values

    def backward_begins(self, block: StepBlock, roots: Any) -> None:
        self._losses.stop_learning()
        kept = self._pass
        kept.gradient_slots = range(len(block.entries), 0)
        kept.loss_slots = block.loss[-MAX_CALLS:]
        losses = [root for _, root in leaves(roots) if root.numel() == 1]
        is_non_finite = not block.awaited and block.has_non_finite(kept.loss_slots)
        if kept.calls:
            made = [call.nodes for call in kept.calls]
            kept.loss = self._losses.copy(losses, made, whole=is_non_finite)
            kept.backward_line = scripts_line() or ("", 0)
        if is_non_finite:
            self._trace_forward(block, kept)
        elif block.awaited and kept.calls:
            if block.take_early_rows():
                self._check_passes(block)
            self._reader.download_early(block)
            # The logits would stay on the GPU through the backward pass. The graph stands in.
            if any(_bytes_of(call.args) > MAX_SAVED_BYTES for call in kept.unknown_modules):
                kept.unknown_modules.clear()

    def step_is_abandoned(self, block: StepBlock) -> None:
        """Replay a non-finite forward pass if the script has raised, as on seeing a NaN loss."""
        self._losses.stop_learning(for_good=True)
        kept = self._pass
        with contextlib.suppress(guard.ScriptException):
            if block.awaited and kept.calls:
                self._reader.download_early(block)
            if not self._wait_for_rows(block):
                return
            self._check_passes(block)
            if any(block.has_non_finite(call.output_slots) for call in kept.calls):
                self._trace_forward(block, kept)

    def on_sharded_gradient(self, block: StepBlock, parameter: Parameter, slot: int) -> None:
        if not self._units or block.scaled or not block.has_non_finite_since(slot):
            return
        around = [path for path in self._units if not path or parameter.path.startswith(f"{path}.")]
        calls = [self._units[max(around, key=len)]] if around else []
        self._trace(block, self._pass, calls, backward=True)

    def backward_ends(self, block: StepBlock) -> None:
        kept, capture = self._pass, self._recorder.capture
        self._forget_pass()
        kept.gradient_slots = range(kept.gradient_slots.start, len(block.entries))
        if not block.awaited:
            if kept.calls or block.account.rotates:
                self._check_gradients(block, kept)
        elif kept.calls:
            if capture.trace_origin or capture.skip_non_finite:  # the second waits for them anyway
                self._reader.download_early(block)
            else:
                kept.gradient_slots = range(0)
            self._unchecked.append(kept)
            if not self._sees_updates or updates.optimizer_depth():  # in the optimizer's closure
                self.update_begins(block)

    def update_begins(self, block: StepBlock) -> None:
        """The weights are about to change. Check the passes that a GPU has run with them."""
        if self._unchecked and self._wait_for_rows(block):
            self._check_passes(block)
        self._unchecked.clear()

    def _wait_for_rows(self, block: StepBlock) -> bool:
        """Wait for the block's early rows, and say if they came. That time is the job's own."""
        deadline, own_time = time.monotonic() + MAX_WAIT, self._recorder.own_time
        while not block.take_early_rows():
            if time.monotonic() > deadline:
                self._enabled_from = block.step + STEPS_AFTER_A_LONG_WAIT
                return False
            try:
                with own_time.paused():
                    time.sleep(POLL_INTERVAL)
            except Exception as error:  # from a signal handler
                raise guard.ScriptException from error
        return True

    def _check_passes(self, block: StepBlock) -> None:
        while self._unchecked:
            kept = self._unchecked.popleft()
            if block.has_non_finite(kept.loss_slots):
                self._trace_forward(block, kept)
            else:
                self._check_gradients(block, kept)

    def _check_gradients(self, block: StepBlock, kept: KeptPass) -> None:
        """Check only this rank's own, so that a rank that merely receives NaNs replays nothing."""
        slots = kept.gradient_slots
        may_overflow = bool(block.scaled)  # under a loss scaler, they do as a matter of course
        counts = block.rows[slots.start : slots.stop, R.NANS : R.INFS + 1]
        if not may_overflow and np.count_nonzero(counts):
            self._trace(block, kept, [*kept.calls, *kept.unknown_modules][::-1], backward=True)

    # Replaying

    def _trace_forward(self, block: StepBlock, kept: KeptPass) -> None:
        if self._trial and self._is_on(block):
            self._report(block, *self._trial, backward=False)
        for call in kept.calls:
            if call.output_slots:
                call.came_out_finite = not block.has_non_finite(call.output_slots)
        suspects = [call for call in kept.calls if not call.came_out_finite]
        self._trace(block, kept, [*suspects, *kept.unknown_modules], backward=False)

    def _trace(
        self, block: StepBlock, kept: KeptPass, calls: list[ModuleCall], backward: bool
    ) -> None:
        self._read_all_weights(block)
        if block.awaited and self._is_on(block):
            self._reader.download_early(block)
            self._wait_for_rows(block)
        if self._is_on(block) and not self._began_with_nans(block):
            self._search(block, kept, calls, backward)
        self._enabled_from = max(self._enabled_from, block.step + QUIET_STEPS)
        self._forget_pass()

    def _search(
        self, block: StepBlock, kept: KeptPass, calls: list[ModuleCall], backward: bool
    ) -> None:
        """Replay the calls until one shows the origin. If none does, search the loss's graph."""
        deadline = deadline_from_now()
        tried = []
        for call in calls:
            outcome = replay(call, backward, deadline)
            if outcome.origin:
                self._save(block, outcome.origin.place.call)
                self._report(block, call, outcome, backward)
                return
            tried.append((call, outcome))
        clean = [call for call, outcome in tried if outcome.is_clean]
        models_were_finite = all(
            any(call is each for each in clean)
            if call.came_out_finite is None
            else call.came_out_finite
            for call in kept.calls
        )
        if kept.loss and (backward or models_were_finite):
            last = kept.calls[-1]
            with guard.muted():
                found = kept.loss.origin(backward, last.batch, (last.caller, kept.backward_line))
            if found:
                origin, has_line = found
                more = {} if has_line else {"line_is_exact": False}
                self._report(block, last, ReplayResult(origin), backward, **more)
                return
        if tried:
            self._report(block, *max(tried, key=lambda pair: bool(pair[1].problem)), backward)

    def _began_with_nans(self, block: StepBlock) -> bool:
        return block.began_with_nans(self._recorder.names.catalog)

    def _report(
        self, block: StepBlock, call: ModuleCall, outcome: ReplayResult, backward: bool, **more: Any
    ) -> None:
        self._enabled_from = block.step + QUIET_STEPS
        self._tried.clear()
        data: dict[str, Any] = {"phase": "backward" if backward else "forward", **more}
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


def _bytes_of(arguments: Any) -> int:
    return sum(tensor.numel() * tensor.element_size() for _, tensor in leaves(arguments))


def _is_finite(value: Any) -> bool:
    floats = (each for each in tree_leaves(value) if torch.is_tensor(each) and not each.is_sparse)
    return all(is_finite(local(each)) for each in floats)
