"""Handles the hooks that PyTorch calls before and after each module. `loop.py` has the states.

`on_call` and `on_return` run for every module of the process, so their usual paths are kept short.
"""

from __future__ import annotations

from collections.abc import Mapping
from threading import get_ident
from typing import Any

import torch
from torch.nn import Module
from torch.nn.modules.loss import _Loss

from ..events.ranks import to_label
from ..rank.step.block import StepBlock
from .loop import TrainingLoop
from .model.layers import Layer

_RAISED: Any = object()
"""In place of the output, which torch leaves out if the module has raised."""
_NO_GRAPH_TASK = -1


class ForwardPass:
    """Opens a step or an evaluation batch when a model is called, and records its layers."""

    def __init__(self, loop: TrainingLoop) -> None:
        self._loop = loop
        self._recorder = loop.recorder
        self._heartbeat = loop.recorder.heartbeat
        self._models = loop.models
        self._activations = loop.activations
        self._tracer = loop.tracer
        self._tap = loop.adapter.tap
        self._output_slots = range(0)
        """The block's slots for the output of the last layer in `calls` to return."""
        self._has_batch_size = False
        """Whether the batch size was found in the running model's positional arguments."""

    def on_call(self, module: Module, args: tuple[Any, ...]) -> None:
        calls = self._loop.calls
        if not calls:
            self._on_outermost_call(module, args)
            return
        caller = calls[-1].kind
        if caller == "opaque" or get_ident() != self._heartbeat.thread:
            return
        if layer := self._models.layer(module):
            calls.append(layer)
            if caller == "ddp":
                self._recorder.enter("forward")
                self._stop_tracking_inner_layers()

    def on_return(self, module: Module, args: Any, keywords: Any, output: Any = _RAISED) -> None:
        if get_ident() != self._heartbeat.thread:
            return
        loop = self._loop
        calls = loop.calls
        block = loop.block
        if layer := loop.untracked.get(id(module)):
            is_seen = output is not _RAISED and calls[-1].kind != "opaque"
            if block and is_seen and layer.module() is module:
                self._activations.record_outputs(block, layer, args, keywords, output)
            return
        is_first_run = output is not _RAISED and not loop.backward_depth
        if self._tap.open and is_first_run:
            self._tap.offer("input", module, args)
            self._tap.offer("output", module, output)
        is_innermost = calls and calls[-1].module() is module
        layer = calls[-1] if is_innermost else self._models.layer(module)
        if layer is None or not (is_innermost or layer in calls):
            if is_first_run and not calls:
                self._tracer.on_unknown_module(module, args, keywords)
                if isinstance(module, _Loss):
                    self._on_loss_module(args, output)
            return
        while calls.pop() is not layer:  # an inner layer's return may have been missed
            pass
        if block is None:
            if not calls:
                loop.forget_forward_pass()
                loop.generation.on_return(None, (args, keywords))
            return
        if output is not _RAISED:
            if keywords and not calls:
                self._record_keywords(block, layer, keywords)
            if layer.kind in ("layer", "opaque"):
                first_slot = len(block.entries)
                self._activations.record_outputs(block, layer, args, keywords, output, not calls)
                self._output_slots = range(first_slot, len(block.entries))
            if not calls:
                self._tracer.on_return(block, keywords, self._output_slots)
            if block.mode != "train":
                self._look_for_loss(block, module, output)
            elif not calls and block.step >= loop.input_copying.due_at:
                with self._recorder.error_guard("comparing predictions with inputs"):
                    loop.input_copying.read(block, layer, args, keywords, output)
        if not calls:
            self._leave_model(block)
            if block.mode != "train" and not torch.is_grad_enabled():
                loop.generation.on_return(block, (args, keywords))

    def on_stage(self, stage: Any, /, *_: Any, **__: Any) -> None:
        """A pipeline stage begins. If it has no replica, this rank is its own data group."""
        recorder = self._recorder
        if recorder.who and not recorder.data_group and stage.group_size == recorder.world:
            recorder.data_group = to_label([recorder.who.rank])

    # Entering a model

    def _on_outermost_call(self, module: Module, args: tuple[Any, ...]) -> None:
        if self._loop.backward_depth or torch._C._current_graph_task_id() != _NO_GRAPH_TASK:
            return  # a checkpoint's second run
        models = self._models
        if models.layer(module) is None:
            models.on_unknown_module(module)
        if models.stale and next(module.parameters(), None) is not None:
            self._loop.find_models(module)
        layer = models.layer(module)
        if layer is None:
            self._loop.signals.on_untrained_module(module)
            self._loop.copies.on_untrained_module(module)
        elif self._take_thread():
            self._enter_model(module, layer, args)

    def _take_thread(self) -> bool:
        """Whether to record this thread. Between steps, a thread that may train takes over."""
        recorder = self._recorder
        if recorder.train is None and (torch.is_grad_enabled() or recorder.who is None):
            self._heartbeat.thread = get_ident()
        return self._heartbeat.thread == get_ident()

    def _enter_model(self, module: Module, layer: Layer, args: tuple[Any, ...]) -> None:
        self._loop.end_step_if_weights_changed()
        if self._loop.generation.is_under_way and not torch.is_grad_enabled():
            self._enter_token(module, layer)
            return
        if self._loop.generation.is_under_way:
            self._loop.generation.end()
        mode = self._recorder.forced_mode or self._guess_mode(module, layer)
        block = self._training_block() if mode == "train" else self._inference_block(mode, layer)
        self._loop.block = block
        self._loop.signals.forward_begins(block, layer)
        self._tracer.on_call(block, layer, args)
        self._loop.called.add(layer)
        self._loop.calls.append(layer)
        samples = self._activations.record_inputs(block, layer.path, dict(enumerate(args)))
        self._has_batch_size = samples > 0
        _count_samples(block, layer, samples)
        # DDP may broadcast its buffers before it calls the model.
        self._recorder.enter("sync" if layer.kind == "ddp" else "forward")
        self._stop_tracking_inner_layers()

    def _enter_token(self, module: Module, layer: Layer) -> None:
        """Nothing is recorded of a call that generates a token."""
        loop, inner = self._loop, self._models.inner
        loop.block = None
        loop.calls.append(layer)
        if id(module) not in inner:
            loop.untracked = loop.unsampled = inner

    def _stop_tracking_inner_layers(self) -> None:
        """Skip the hooks of inner layers for the rest of a training forward pass, to save time.

        That is safe only if no inner layer is in `calls`, and nothing else needs to see their
        calls.
        """
        loop, inner = self._loop, self._models.inner
        block = loop.block
        if block is None or block.mode != "train" or self._tap.open or loop.calls[-1].kind == "ddp":
            return
        if loop.runs_compiled_code or not loop.has_ended_a_step:  # compiled outputs rely on `calls`
            return
        if not any(id(layer.module()) in inner for layer in loop.calls):
            loop.unsampled = loop.rotation.unread_modules(block)
            loop.untracked = inner

    def _guess_mode(self, module: Module, layer: Layer) -> str:
        if torch.is_grad_enabled():
            trains = module.training or layer.trains_in_eval_mode
        else:
            trains = module.training and self._recorder.train is not None
        return "train" if trains else "eval"

    def _training_block(self) -> StepBlock:
        block = self._loop.begin_step()
        timeline = self._recorder.timeline
        if timeline.phase == "optimizer":  # that backward pass was not the step's last
            timeline.rename("input")
        return block

    def _inference_block(self, mode: str, layer: Layer) -> StepBlock:
        """The open evaluation batch. A new one begins when a model is called a second time."""
        block = self._recorder.inference
        if block is None or block.mode != mode or layer in self._loop.called:
            block = self._recorder.begin_inference(mode)
            self._loop.called.clear()
        return block

    # Leaving it

    def _record_keywords(self, block: StepBlock, layer: Layer, keywords: Mapping[str, Any]) -> None:
        """Record a model's keyword inputs. A global hook gets those only after the call."""
        samples = self._activations.record_inputs(block, layer.path, keywords)
        if not self._has_batch_size:
            _count_samples(block, layer, samples)

    def _leave_model(self, block: StepBlock) -> None:
        self._loop.forget_forward_pass()
        self._activations.forget_last_output()
        self._recorder.enter("forward")
        if block.mode != "train":
            self._recorder.inference_may_be_over()
            self._heartbeat.progress()
            self._heartbeat.phase = "input"

    # Losses. A training step's comes from its backward pass.

    def _look_for_loss(self, block: StepBlock, module: Module, output: Any) -> None:
        if isinstance(module, _Loss):
            self._activations.record_loss(block, output)
        elif not self._loop.calls and isinstance(output, Mapping):
            self._activations.record_loss(block, output.get("loss"))

    def _on_loss_module(self, args: tuple[Any, ...], loss: Any) -> None:
        """A loss module that is no part of a model has returned."""
        block = self._recorder.inference or self._recorder.train
        if block is None:
            return
        target = args[1] if len(args) > 1 else None
        if isinstance(target, torch.Tensor) and not target.requires_grad:
            self._activations.record_inputs(block, "", {"target": target})
        if block.mode != "train":
            self._activations.record_loss(block, loss)
            self._recorder.inference_may_be_over()


def _count_samples(block: StepBlock, layer: Layer, samples: int) -> None:
    """Each call of the first model is a micro-batch. Other calls see the same samples again."""
    is_first_model = layer.is_model and not layer.path
    if is_first_model or not block.samples:
        block.samples += samples
