"""Records what flows through a model: its inputs, its layers' outputs, and modules' losses."""

from __future__ import annotations

import functools
import time
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch

from ...rank.arrays import keep_input
from ...rank.recorder import Recorder
from ...rank.step.block import DISCARD, Block
from ...rank.step.budget import timed_by
from ...rank.step.recent_batches import RING_BYTES
from .. import guard
from ..model.layers import Layer
from ..tensors import streams
from ..tensors.reader import TensorReader, dtype_name, hold, leaves, local
from .rotation import Rotation

KEPT_FROM_A_GPU = 16 << 20
"""Bytes of a step's inputs. The stream does nothing else while it copies them to the host."""
Measured = tuple[Callable[[], Any], int, Block, int]
"""A weak reference to a tensor, its version, and the block and slot that hold its statistics."""


class Activations:
    def __init__(self, recorder: Recorder, reader: TensorReader, rotation: Rotation) -> None:
        self._recorder = recorder
        self._reader = reader
        self._last: Measured | None = None
        self._has_turn = rotation.has_turn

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
        collections, account = block.collections, block.account
        if "outputs" in collections:
            first_slot = len(block.entries)
            if layer.is_model:  # it shows whether the forward pass came out finite, so at each step
                self._record_outputs(block, layer, output)
            elif self._has_turn(block, layer):
                self._record_outputs(block, layer, output)
                if not block.awaited and block.has_non_finite_since(first_slot):
                    self._record_if_non_finite(block, layer, arguments)
                account.host_for_outputs += time.perf_counter() - self._recorder.own_time.began
            elif block.wanted:
                self._record_wanted_outputs(block, layer, output, block.wanted)
        if "output_gradients" in collections:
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
        is_due = self._has_turn(block, layer)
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

    def _record_outputs(self, block: Block, layer: Layer, output: Any) -> None:
        if type(output) is torch.Tensor and not block.wanted:  # the usual case, in short
            entry = layer.entries.get(("outputs", "", output.dtype), DISCARD)
            if entry != DISCARD:
                self._measure_once(block, entry, output, not layer.is_model)
                return
        for suffix, tensor in leaves(output):
            entry = self._entry("outputs", layer, suffix, tensor)
            if entry != DISCARD:
                self._measure_once(block, entry, tensor, not layer.is_model)
                if block.wanted:
                    self._reader.keep(block, self._name(entry), entry, tensor)

    def _record_wanted_outputs(
        self, block: Block, layer: Layer, output: Any, wanted: Callable[[str], bool]
    ) -> None:
        """A tensor that is to be saved in full doesn't wait for its turn."""
        for suffix, tensor in leaves(output):
            entry = self._entry("outputs", layer, suffix, tensor)
            if entry != DISCARD and wanted(self._name(entry)):
                self._measure_once(block, entry, tensor, takes_turns=False)
                self._reader.keep(block, self._name(entry), entry, tensor)

    def _hook_outputs(self, block: Block, layer: Layer, output: Any) -> None:
        for suffix, tensor in leaves(output):
            if tensor.grad_fn is None:
                continue
            entry = self._entry("output_gradients", layer, suffix, tensor)
            if entry != DISCARD:
                hook = guard.tensor_hook("output_gradient", block, self._name(entry), entry)
                tensor.register_hook(hook)

    def record_loss(self, block: Block, value: Any) -> None:
        """An evaluation's loss, from a loss module or a model's result. The last one counts."""
        if "losses" not in block.collections or block.loss_named:
            return
        if isinstance(value, torch.Tensor):
            block.drop_loss()
            entry = self._recorder.names.loss
            block.loss += self._reader.measure_all(block, [(entry, value)], hashed=False)

    def forget_last(self) -> None:
        self._last = None

    def _measure_once(
        self, block: Block, entry: int, tensor: torch.Tensor, takes_turns: bool
    ) -> None:
        """A container returns the very tensor that its last layer did."""
        if type(tensor) is not torch.Tensor or tensor.is_inference():  # no version to go by
            self._reader.measure(block, entry, tensor, takes_turns=takes_turns)
            return
        version = tensor._version
        if self._last is not None:
            last_tensor, last_version, last_block, last_slot = self._last
            if last_tensor() is tensor and last_version == version and last_block is block:
                block.add_same(entry, last_slot)
                return
        slot = self._reader.measure(block, entry, tensor, takes_turns=takes_turns)
        if slot is not None and tensor.dim():  # a model may return its loss ahead of its logits
            self._last = weakref.ref(tensor), version, block, slot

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
