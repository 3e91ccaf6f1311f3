"""Records what flows through a model: its inputs, its layers' outputs, and modules' losses."""

from __future__ import annotations

import functools
import time
from collections.abc import Mapping
from typing import Any

import torch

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
from .rotation import Rotation

KEPT_FROM_A_GPU = 16 << 20
"""Bytes of a step's inputs. The stream does nothing else while it copies them to the host."""


class Activations:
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
            room = RING_BYTES if streams.gpu_of(tensor) is None else KEPT_FROM_A_GPU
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
        """Its first input, which then clears it. A later one may be a mask that is full of -inf."""
        if block.began_with_nans(self._recorder.names.catalog):
            return
        floats = (tensor for _, tensor in leaves(arguments) if tensor.is_floating_point())
        tensor = next(floats, None)
        slot = None if tensor is None else self._reader.measure(block, DISCARD, tensor)
        if tensor is not None and slot is not None and block.has_non_finite_since(slot):
            block.entries[slot] = self._entry("layer_inputs", layer, "", tensor)

    def record_buffer(self, block: Block, layer: Layer, suffix: str, buffer: torch.Tensor) -> None:
        """An output inside compiled code, which writes to its buffers with no change of version."""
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
