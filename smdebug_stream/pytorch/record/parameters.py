"""Names the tensors that belong to parameters, and records weights and the optimizer's state."""

from __future__ import annotations

import time
from itertools import compress
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch.nn.parameter import is_lazy

from ...rank.recorder import Recorder
from ...rank.step.block import DISCARD, StepBlock
from ...rank.step.budget import Turn
from ..model.layers import Parameter
from ..model.models import Models
from ..parallel.torch_distributed import dtensor_groups
from ..post_training import marks
from ..tensors import streams
from ..tensors.dtypes import dtype_name, dtype_of, is_finite
from ..tensors.reader import TensorReader, local
from .rotation import Rotation

_requires_grad = attrgetter("requires_grad")
_ORDINARY = frozenset({torch.nn.Parameter})


class ParameterTensors(NamedTuple):
    """Two parallel lists: parameters, and a tensor for each, such as its weight or gradient.

    They are two lists, since hundreds of tuples a step would set off the garbage collector.
    """

    parameters: list[Parameter]
    tensors: list[Any]

    def where(self, is_kept: list[bool]) -> ParameterTensors:
        return ParameterTensors(*(list(compress(column, is_kept)) for column in self))


def with_tensors(parameters: list[Parameter]) -> ParameterTensors:
    """Fetch each parameter's tensor, and leave out those that are freed or not yet initialized."""
    found = ParameterTensors(parameters, [parameter.get() for parameter in parameters])
    if _ORDINARY.issuperset(map(type, found.tensors)):
        return found
    return found.where([tensor is not None and not is_lazy(tensor) for tensor in found.tensors])


class Parameters:
    """Records one tensor for each of the models' parameters, in a collection such as "weights"."""

    def __init__(
        self, recorder: Recorder, models: Models, reader: TensorReader, rotation: Rotation
    ) -> None:
        self._recorder = recorder
        self.models = models
        self.reader = reader
        self.rotation = rotation
        self._last_entries: dict[str, tuple[Any, list[int]]] = {}
        """A cache of `_entries` for each collection. Most steps are like the one before."""

    def record_weights(self, block: StepBlock) -> None:
        began, turn = time.perf_counter(), block.account.weights
        self._record_weights_of(block, self.rotation.parameters(block, "weights"), turn)
        turn.host += time.perf_counter() - began
        if self._recorder.may_have_copies:
            last_first = (parameter.get() for parameter in reversed(self.models.parameters))
            marks.record(block, self.reader, last_first)

    def record_other_weights(self, block: StepBlock) -> None:
        """Record the weights that were not due, and have the block take all gradients too."""
        if block.account.weights.every > 1:
            read = set(self.rotation.parameters(block, "weights"))
            block.account.weights.every, block.account.on_settled = 1, None
            others = [each for each in self.models.parameters if each not in read]
            self._record_weights_of(block, others, None)

    def _record_weights_of(
        self, block: StepBlock, parameters: list[Parameter], turn: Turn | None
    ) -> None:
        weights = with_tensors(parameters)
        values = _with_own_values(weights) if self.models.sharded else weights
        self.record(block, "weights", values, turn)

    def record_optimizer(self, block: StepBlock, optimizer: torch.optim.Optimizer) -> None:
        if "optimizer" not in block.collections:
            return
        for parameter, tensor in zip(*with_tensors(self.models.parameters), strict=True):
            for key, value in optimizer.state.get(tensor, {}).items():
                if isinstance(value, torch.Tensor):
                    name = f"optimizer/{parameter.path}:{key}"
                    entry = self._recorder.names.entry(name, local(value).shape, dtype_name(value))
                    self.reader.measure(block, entry, value)
                    self.reader.keep(block, entry, value)

    def record(
        self, block: StepBlock, collection: str, values: ParameterTensors, turn: Turn | None = None
    ) -> list[int]:
        """Record these tensors together, if the block takes the collection. Returns their slots."""
        tensors = values.tensors
        if not tensors or collection not in block.collections:
            return []
        entries = self._entries(collection, values)
        if block.wanted:
            for entry, tensor in zip(entries, tensors, strict=True):
                self.reader.keep(block, entry, tensor)
        if DISCARD in entries:
            is_kept = [entry != DISCARD for entry in entries]
            entries, tensors = list(compress(entries, is_kept)), list(compress(tensors, is_kept))
        return self.reader.measure_many(block, entries, tensors, collection == "weights", turn)

    def all_finite(self) -> bool:
        tensors = _with_own_values(with_tensors(self.models.parameters)).tensors
        return all(is_finite(local(tensor)) for tensor in tensors)

    def gpu(self) -> int | None:
        """The GPU of the first parameter or, if that is offloaded, of any tensor that was read."""
        for parameter in self.models.parameters:
            tensor = parameter.get()
            if tensor is not None and not is_lazy(tensor):
                own = streams.gpu_of(local(tensor))
                return self.reader.gpu() if own is None else own
        return None

    def _entries(self, collection: str, values: ParameterTensors) -> list[int]:
        trainable = list(map(_requires_grad, values.tensors)) if collection == "weights" else None
        key = values.parameters, list(map(dtype_of, values.tensors)), trainable
        last_key, entries = self._last_entries.get(collection, (None, []))
        if key != last_key or self.models.sharded:  # a shard doesn't show if it is trained
            entries = [self.entry(collection, *pair) for pair in zip(*values, strict=True)]
            self._last_entries[collection] = key, entries
        return entries

    def entry(self, collection: str, parameter: Parameter, tensor: Any) -> int:
        """The index in the rank's catalog of this parameter's tensor in a collection."""
        trainable = False
        if collection == "weights":
            own: Any = parameter.get() if parameter.shard else tensor
            trainable = own.requires_grad
        key = collection, tensor.dtype, trainable
        entry = parameter.entries.get(key)
        if entry is None:
            replicas, shards = self._groups(collection, parameter, tensor)
            entry = parameter.entries[key] = self._recorder.names.entry(
                f"{collection}/{parameter.path}",
                local(tensor).shape,
                dtype_name(tensor),
                module_type=parameter.module_type,
                replicas=replicas,
                shards=shards,
                requires_grad=trainable,
                optimized=parameter.optimized,
            )
        return entry

    def _groups(self, collection: str, parameter: Parameter, tensor: Any) -> tuple[str, str]:
        """The ranks that hold the tensor's replicas, and its shards. A DTensor knows its own."""
        own = None
        with self._recorder.error_guard("reading a DTensor's placements"):
            own = dtensor_groups(tensor)
        if collection == "local_gradients":
            return "", own[1] if own else ""
        replicas, shards = own or (parameter.replicas, parameter.sharded_over)
        if collection == "gradients" and parameter.shard and parameter.shard.gradient:
            return "", parameter.shard.gradient_group
        if collection == "gradients" and parameter.has_own_gradient:
            return "", shards
        return replicas, shards


def _with_own_values(weights: ParameterTensors) -> ParameterTensors:
    """Each parameter with the tensor that holds this rank's values of it."""
    found = []
    for parameter, tensor in zip(*weights, strict=True):
        shard = parameter.shard
        values = shard.values() if shard and shard.values else None
        found.append(tensor if values is None else values)
    return ParameterTensors(weights.parameters, found)
