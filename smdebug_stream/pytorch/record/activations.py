"""Records a model's inputs, its layers' outputs, and the losses of evaluation batches.

A layer's output goes one way, and stays the job's own tensor until the kernel gets its address:

    ForwardPass.on_return        finds the layer
    Activations.record_outputs   decides whether to read the output, and finds its catalog entry
    TensorReader.measure         finds its memory
    StepBlock.add                runs the kernel, which writes into the step's rows
"""

from __future__ import annotations

import functools
import time
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from ...rank.arrays import keep_input
from ...rank.crash.batch import InputShapes
from ...rank.full_tensors import RING_BYTES
from ...rank.recorder import Recorder
from ...rank.step.block import DISCARD, StepBlock
from ...rank.step.budget import timed_by
from .. import guard
from ..model.layers import Layer
from ..model.models import Models
from ..post_training.routing import Routing
from ..replay.tracer import Tracer
from ..tensors import streams
from ..tensors.dtypes import dtype_name
from ..tensors.reader import TensorReader, copy_tensor, leaves, local
from .gradients import Gradients
from .rotation import Rotation

MAX_GPU_INPUT_BYTES = 16 << 20
"""Bytes of a step's inputs. The stream does nothing else while it copies them to the host."""
_LastOutput = tuple[Callable[[], Any], int | None, StepBlock | None, int]
"""A weak reference to a tensor, its version, and the block and slot that have its statistics."""
_NO_OUTPUT: _LastOutput = lambda: None, None, None, 0


def named_inputs(path: str, arguments: Mapping[Any, Any]) -> Iterator[tuple[str, torch.Tensor]]:
    """The tensors among the arguments of the model with this path, as "inputs/0" and so on."""
    for suffix, tensor in leaves(arguments):
        is_another_models_output = tensor.grad_fn is not None
        if not (is_another_models_output or tensor.is_nested):
            argument = suffix.removeprefix(":")
            yield f"inputs/{path}.{argument}" if path else f"inputs/{argument}", tensor


class Activations:
    """Chooses and names the inputs and outputs to record, and passes them to the reader."""

    def __init__(
        self,
        recorder: Recorder,
        models: Models,
        reader: TensorReader,
        gradients: Gradients,
        tracer: Tracer,
        rotation: Rotation,
        routing: Routing,
    ) -> None:
        self._recorder = recorder
        self._models = models
        self._reader = reader
        self._gradients = gradients
        self._tracer = tracer
        self._rotation = rotation
        self._routing = routing
        self.input_shapes = InputShapes()
        self._probed_block = -1
        """The serial of the last block in which compiled code had an output read."""
        self._last_output = _NO_OUTPUT

    def record_inputs(self, block: StepBlock, path: str, arguments: Mapping[Any, Any]) -> int:
        """Record a model's inputs. Returns the batch size, or 0 if no input has one."""
        samples = 0
        for name, tensor in named_inputs(path, arguments):
            if not samples and tensor.dim():
                samples = len(tensor)
            self._record_input(block, name, tensor)
        return samples

    def _record_input(self, block: StepBlock, name: str, tensor: torch.Tensor) -> None:
        if tensor.requires_grad:
            self._gradients.lost_passes.input_needs_gradient(block)
        shape = local(tensor).shape
        self.input_shapes.add(block.mode, block.serial, name, shape)
        entry = self._recorder.names.entry(
            name, shape, dtype_name(tensor), requires_grad=tensor.requires_grad
        )
        if entry == DISCARD or "inputs" not in block.collections:
            return
        if self._reader.measure(block, entry, tensor, hashed=True) is not None:
            self._reader.keep(block, entry, tensor)
            size = tensor.numel() * tensor.element_size()
            copy = functools.partial(copy_tensor, tensor)
            room = RING_BYTES if streams.gpu_of(tensor) is None else MAX_GPU_INPUT_BYTES
            with timed_by(block.account.device_for_rest):
                keep_input(self._recorder, block, name, size, copy, room)

    def record_outputs(
        self,
        block: StepBlock,
        layer: Layer,
        args: Any,
        keywords: Any,
        output: Any,
        is_outermost: bool = False,
    ) -> None:
        """Record the tensors that a layer has returned, if this step reads them.

        Inner layers take turns, as `rotation.py` says, and a layer's first call is always read.
        This runs for every layer, so it makes as few calls as it can.
        """
        first_slot = len(block.entries)
        if "outputs" in block.collections:
            turn, wanted = block.account.outputs, block.wanted
            rotates = layer.takes_turns and not is_outermost
            has_turn = rotates and layer.index % turn.every == turn.due
            is_due = has_turn or not rotates or not layer.is_seen
            tensors = (("", output),) if type(output) is torch.Tensor else leaves(output)
            for suffix, tensor in tensors if is_due or wanted else ():
                entry = layer.entries.get(("outputs", suffix, tensor.dtype))
                if entry is None:
                    entry = self._entry("outputs", layer, suffix, tensor)
                if entry == DISCARD or not (is_due or self._reader.is_wanted(block, entry)):
                    continue
                # A container such as `nn.Sequential` returns the tensor that its last layer did.
                has_version = type(tensor) is torch.Tensor and not tensor.is_inference()
                version = tensor._version if has_version else None
                last_tensor, last_version, last_block, last_slot = self._last_output
                if last_tensor() is tensor and last_version == version and last_block is block:
                    block.add_same(entry, last_slot)
                else:
                    slot = self._reader.measure(
                        block, entry, tensor, turn=turn if has_turn else None
                    )
                    # Not a scalar, since a model may return its loss ahead of its logits.
                    if has_version and slot is not None and tensor.dim():
                        self._last_output = weakref.ref(tensor), version, block, slot
                if wanted:
                    self._reader.keep(block, entry, tensor)
            is_checked = is_due and not layer.is_model and not block.awaited
            if is_checked and block.has_non_finite_since(first_slot):
                self._record_if_non_finite(block, layer, args or keywords)
            if has_turn:
                turn.host += time.perf_counter() - self._recorder.own_time.began
        if "output_gradients" in block.collections:
            self._hook_outputs(block, layer, output)
        if layer.counts_tokens:
            self._routing.on_return(block, layer, (args, keywords), output)
        if self._models.sharded:
            self._tracer.on_layer(block, layer, args, keywords, first_slot)

    def forget_last_output(self) -> None:
        self._last_output = _NO_OUTPUT

    def _record_if_non_finite(self, block: StepBlock, layer: Layer, arguments: Any) -> None:
        """Record the first input of a layer whose output is not finite, if that isn't either.

        This shows that the layer is not the source. Later inputs may be masks of -inf.
        """
        if block.began_with_nans(self._recorder.names.catalog):
            return
        floats = (tensor for _, tensor in leaves(arguments) if tensor.is_floating_point())
        tensor = next(floats, None)
        slot = None if tensor is None else self._reader.measure(block, DISCARD, tensor)
        if tensor is not None and slot is not None and block.has_non_finite_since(slot):
            block.entries[slot] = self._entry("layer_inputs", layer, "", tensor)

    def record_buffer(
        self, block: StepBlock, layer: Layer, suffix: str, buffer: torch.Tensor, is_in_model: bool
    ) -> None:
        """Record a layer's output from inside compiled code.

        Such code overwrites its buffers without changing their version, so no row can be reused.
        Unless `is_in_model`, no hook will see the model's own output, so a block's first is read.
        """
        turn = block.account.outputs
        has_turn = layer.index % turn.every == turn.due
        is_first = not is_in_model and self._probed_block != block.serial
        is_due = has_turn or is_first or not layer.is_seen
        if "outputs" not in block.collections or not (is_due or block.wanted):
            return
        began = time.perf_counter()
        entry = self._entry("outputs", layer, suffix, buffer)
        if entry == DISCARD:
            return
        if is_due or self._reader.is_wanted(block, entry):
            self._reader.measure(block, entry, buffer, turn=turn if has_turn else None)
            self._probed_block = block.serial
        if has_turn:
            turn.host += time.perf_counter() - began
        self._reader.keep(block, entry, buffer)

    def _hook_outputs(self, block: StepBlock, layer: Layer, output: Any) -> None:
        for suffix, tensor in leaves(output):
            if tensor.grad_fn is None:
                continue
            entry = self._entry("output_gradients", layer, suffix, tensor)
            if entry != DISCARD:
                tensor.register_hook(guard.hook(self._gradients.on_output_gradient, block, entry))

    def record_loss(self, block: StepBlock, value: Any) -> None:
        """Record an evaluation's loss, from a loss module or a model. The last one counts."""
        if "losses" not in block.collections or block.loss_named:
            return
        if isinstance(value, torch.Tensor):
            block.drop_loss()
            block.loss += self._reader.measure_many(block, [self._recorder.names.loss], [value])

    def _entry(self, collection: str, layer: Layer, suffix: str, tensor: torch.Tensor) -> int:
        key = collection, suffix, tensor.dtype
        entry = layer.entries.get(key)
        if entry is None:
            name = f"{collection}/{layer.path or layer.module_type}{suffix}"
            shape = () if tensor.is_nested else local(tensor).shape
            entry = layer.entries[key] = self._recorder.names.entry(
                name, shape, dtype_name(tensor), module_type=layer.module_type
            )
            if collection == "outputs":
                self._rotation.add_output(layer, tensor)
        return entry
