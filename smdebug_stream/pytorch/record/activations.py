"""Records a model's inputs, its layers' outputs, and the losses of evaluation batches.

A layer's output goes one way: `ForwardPass.on_return` finds the layer, `Activations` decides
whether to read the output and names it, and `TensorReader` computes its statistics into the step's
block.
"""

from __future__ import annotations

import functools
import time
from collections.abc import Mapping
from typing import Any

import torch

from ...protocol.capture import OUTPUT_PERIODS
from ...rank.arrays import keep_input
from ...rank.full_tensors import RING_BYTES
from ...rank.recorder import Recorder
from ...rank.step.block import DISCARD, Block
from ...rank.step.budget import timed_by
from .. import guard
from ..model.layers import Layer
from ..model.models import Models
from ..tensors import streams
from ..tensors.reader import TensorReader, dtype_name, hold, leaves, local
from .gradients import Gradients

MAX_GPU_INPUT_BYTES = 16 << 20
"""Bytes of a step's inputs. The stream does nothing else while it copies them to the host."""


class Activations:
    """Chooses and names the inputs and outputs to record, and passes them to the reader."""

    def __init__(
        self, recorder: Recorder, models: Models, reader: TensorReader, gradients: Gradients
    ) -> None:
        self.rotation = Rotation(models)
        self._recorder = recorder
        self._reader = reader
        self._gradients = gradients

    def record_inputs(self, block: Block, path: str, arguments: Mapping[Any, Any]) -> int:
        """Returns the batch size, or 0 if no input has one."""
        samples = 0
        for suffix, tensor in leaves(arguments):
            is_another_models_output = tensor.grad_fn is not None
            if is_another_models_output or tensor.is_nested:
                continue
            if not samples and tensor.dim():
                samples = len(tensor)
            argument = suffix.removeprefix(":")
            name = f"inputs/{path}.{argument}" if path else f"inputs/{argument}"
            self._record_input(block, name, tensor)
        return samples

    def _record_input(self, block: Block, name: str, tensor: torch.Tensor) -> None:
        entry = self._recorder.names.entry(
            name, local(tensor).shape, dtype_name(tensor), requires_grad=tensor.requires_grad
        )
        if entry == DISCARD or "inputs" not in block.collections:
            return
        if self._reader.measure(block, entry, tensor, hashed=True) is not None:
            self._reader.keep(block, name, entry, tensor)
            size = tensor.numel() * tensor.element_size()
            copy = functools.partial(hold, tensor)
            room = RING_BYTES if streams.gpu_of(tensor) is None else MAX_GPU_INPUT_BYTES
            with timed_by(block.account.device_for_rest):
                keep_input(self._recorder, block, name, size, copy, room)

    def record_outputs(self, block: Block, layer: Layer, output: Any, arguments: Any) -> None:
        """Record the tensors that a layer has returned, if this step reads them.

        A model's own output is read at every step, since it shows whether the forward pass came out
        finite. Inner layers take turns. A tensor to be saved in full doesn't wait for its turn.
        """
        if "outputs" in block.collections:
            has_turn = not layer.is_model and self.rotation.has_turn(block, layer)
            is_due, wanted = has_turn or layer.is_model, block.wanted
            first_slot = len(block.entries)
            if is_due or wanted:
                tensors = (("", output),) if type(output) is torch.Tensor else leaves(output)
                for suffix, tensor in tensors:
                    entry = layer.entries.get(("outputs", suffix, tensor.dtype))
                    if entry is None:
                        entry = self._entry("outputs", layer, suffix, tensor)
                    if entry != DISCARD and (is_due or (wanted and wanted(self._name(entry)))):
                        self._reader.measure_output(block, entry, tensor, has_turn)
                        if wanted:
                            self._reader.keep(block, self._name(entry), entry, tensor)
            if has_turn:
                if not block.awaited and block.has_non_finite_since(first_slot):
                    self._record_if_non_finite(block, layer, arguments)
                began = self._recorder.own_time.began
                block.account.host_for_outputs += time.perf_counter() - began
        if "output_gradients" in block.collections:
            self._hook_outputs(block, layer, output)

    def _record_if_non_finite(self, block: Block, layer: Layer, arguments: Any) -> None:
        """Record the first input of a layer whose output is not finite, if that isn't either.

        This shows that the layer is not the source. Later inputs may be masks that are full of
        -inf.
        """
        if block.began_with_nans(self._recorder.names.catalog):
            return
        floats = (tensor for _, tensor in leaves(arguments) if tensor.is_floating_point())
        tensor = next(floats, None)
        slot = None if tensor is None else self._reader.measure(block, DISCARD, tensor)
        if tensor is not None and slot is not None and block.has_non_finite_since(slot):
            block.entries[slot] = self._entry("layer_inputs", layer, "", tensor)

    def record_buffer(self, block: Block, layer: Layer, suffix: str, buffer: torch.Tensor) -> None:
        """Record a layer's output from inside compiled code.

        Such code overwrites its buffers without changing their version, so no row can be reused.
        """
        is_due = self.rotation.has_turn(block, layer)
        if "outputs" not in block.collections or not (is_due or block.wanted):
            return
        began = time.perf_counter()
        entry = self._entry("outputs", layer, suffix, buffer)
        if entry == DISCARD:
            return
        is_wanted = block.wanted and block.wanted(self._name(entry))
        if is_due or is_wanted:
            self._reader.measure(block, entry, buffer, takes_turns=is_due)
        if is_due:
            block.account.host_for_outputs += time.perf_counter() - began
        if is_wanted:
            self._reader.keep(block, self._name(entry), entry, buffer)

    def _hook_outputs(self, block: Block, layer: Layer, output: Any) -> None:
        for suffix, tensor in leaves(output):
            if tensor.grad_fn is None:
                continue
            entry = self._entry("output_gradients", layer, suffix, tensor)
            if entry != DISCARD:
                handler = self._gradients.on_output_gradient
                tensor.register_hook(guard.tensor_hook(handler, block, self._name(entry), entry))

    def record_loss(self, block: Block, value: Any) -> None:
        """An evaluation's loss, from a loss module or a model's result. The last one counts."""
        if "losses" not in block.collections or block.loss_named:
            return
        if isinstance(value, torch.Tensor):
            block.drop_loss()
            entry = self._recorder.names.loss
            block.loss += self._reader.measure_all(block, [(entry, value)], hashed=False)

    def _name(self, entry: int) -> str:
        return self._recorder.names.catalog[entry].name

    def _entry(self, collection: str, layer: Layer, suffix: str, tensor: torch.Tensor) -> int:
        key = collection, suffix, tensor.dtype
        entry = layer.entries.get(key)
        if entry is None:
            name = f"{collection}/{layer.path or layer.module_type}{suffix}"
            shape = () if tensor.is_nested else local(tensor).shape
            entry = layer.entries[key] = self._recorder.names.entry(
                name, shape, dtype_name(tensor), module_type=layer.module_type
            )
        return entry


class Rotation:
    """Decides which layers' outputs a step reads, when the budget doesn't allow reading all.

    The layers take turns. `rank/step/budget.py` sets how often each is read.
    """

    def __init__(self, models: Models) -> None:
        self._models = models
        self._inner = models.inner
        """The table that `_order` belongs to."""
        self._order: list[int] = []
        """The ids of the modules that have had a turn, in the order of their first calls."""
        self._unsampled: dict[tuple[int, int], set[int]] = {}
        """A cache of `unsampled`, by period and turn."""

    def has_turn(self, block: Block, layer: Layer) -> bool:
        """Whether this block reads the layer's output. A layer's first call is always read."""
        if layer.turn is None:
            order = self._current_order()
            layer.turn = len(order)
            order.append(id(layer.module()))
            self._unsampled.clear()
            return True
        every = block.account.outputs_every
        return every == 1 or layer.turn % every == _due(block)

    def unsampled(self, block: Block) -> set[int]:
        """The ids of the inner modules from which this block records nothing."""
        if block.wanted or "output_gradients" in block.collections:
            return set()
        if "outputs" not in block.collections:
            return set(self._models.inner)
        every = block.account.outputs_every
        if every == 1:
            return set()
        order, due = self._current_order(), _due(block)
        if (every, due) not in self._unsampled:
            unsampled = self._unsampled[every, due] = self._models.inner.keys() & order
            unsampled.difference_update(order[due::every])
        return self._unsampled[every, due]

    def _current_order(self) -> list[int]:
        if self._inner is not self._models.inner:
            self._inner = self._models.inner
            self._order = []
            self._unsampled.clear()
        return self._order


def _due(block: Block) -> int:
    # Without this drift, a layer that runs only at every other step might never have its turn.
    drift = block.index // OUTPUT_PERIODS[-1]
    return (block.index + drift) % block.account.outputs_every
