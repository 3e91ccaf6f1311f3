"""Records what belongs to parameters: weights, gradients, and the optimizer's state."""

from __future__ import annotations

from itertools import compress
from operator import attrgetter
from typing import Any, NamedTuple, Protocol

import torch
from torch.nn.parameter import is_lazy

from ...rank.recorder import Recorder
from ...rank.step.block import DISCARD, Block
from .. import guard
from ..model.layers import Parameter
from ..model.models import Models
from ..parallel import RESOLVERS
from ..tensors import streams
from ..tensors.addresses import dtype_of
from ..tensors.dtypes import is_finite
from ..tensors.reader import TensorReader, dtype_name, local

_requires_grad = attrgetter("requires_grad")
_local_slot = attrgetter("local_slot")
_ORDINARY = frozenset({torch.nn.Parameter})


class Pairs(NamedTuple):
    """Two parallel lists: parameters, and a tensor for each.

    They are two lists, since hundreds of tuples a step would set off the garbage collector.
    """

    parameters: list[Parameter]
    tensors: list[Any]

    def where(self, is_kept: list[bool]) -> Pairs:
        return Pairs(
            list(compress(self.parameters, is_kept)), list(compress(self.tensors, is_kept))
        )


class GradientHandler(Protocol):
    """What the hooks on parameters call. `BackwardPass` implements it."""

    def on_gradient(self, parameter: Parameter, tensor: torch.Tensor) -> None: ...

    def on_arriving_gradient(self, parameter: Parameter, gradient: torch.Tensor | None) -> None: ...


class Parameters:
    """Hooks the models' parameters, and names and records their weights and gradients."""

    gradient_handler: GradientHandler
    """Set by the adapter, since the handler is built from this object."""

    def __init__(self, recorder: Recorder, models: Models, reader: TensorReader) -> None:
        self._recorder = recorder
        self._models = models
        self._reader = reader
        self.hooked = 0
        """How many parameters have a hook on their finished gradient."""
        self._last_entries: dict[str, tuple[Any, list[int]]] = {}
        """What `_entries` was last given, and gave. Most steps are like the one before."""
        self._last_copies: tuple[list[int], list[int]] = [], []
        """Likewise for `_record_again`: the entries of local gradients, and of final ones."""

    def step_begins(self, block: Block) -> None:
        pairs = self._tensors()
        if "weights" in block.collections:
            own = _with_own_values(pairs) if self._models.sharded else pairs
            self._record(block, "weights", own, hashed=True)
        self.hook_all(pairs)

    def hook_all(self, pairs: Pairs | None = None) -> None:
        """Hook the trainable parameters. Call it each step: one may be unfrozen or replaced."""
        hooked = 0
        for parameter in self._models.parameters:
            parameter.local_slot = None
        for parameter, tensor in zip(*(pairs or self._tensors()), strict=True):
            if parameter.shard or parameter.sharded_over:
                continue
            if not (tensor.requires_grad and tensor.is_leaf):
                continue
            present = tensor._post_accumulate_grad_hooks or ()
            if parameter.hook is None or parameter.hook.id not in present:
                hook = guard.gradient_hook(self.gradient_handler.on_gradient, parameter)
                parameter.hook = tensor.register_post_accumulate_grad_hook(hook)
            hooked += 1
        self.hooked = hooked

    def hook_unsharded(self) -> None:
        """Hook sharded parameters' gathered tensors, which exist once backward begins."""
        for parameter in self._models.sharded:
            whole = parameter.shard.whole() if parameter.shard else None
            if whole is None or not whole.requires_grad:
                continue
            if parameter.hook is None or parameter.hook.id not in (whole._backward_hooks or ()):
                hook = guard.tensor_hook(self.gradient_handler.on_arriving_gradient, parameter)
                parameter.hook = whole.register_hook(hook)

    def unhook_all(self) -> None:
        for parameter in self._models.parameters:
            if parameter.hook:
                parameter.hook.remove()

    def record_local_gradient(
        self, block: Block, parameter: Parameter, tensor: torch.Tensor
    ) -> int | None:
        gradient = tensor.grad
        if gradient is None:
            return None
        slot = parameter.local_slot = self.measure_local_gradient(block, parameter, gradient)
        if slot is not None:
            block.superseding.append(slot)
        return slot

    def record_local_gradients(self, block: Block, pairs: Pairs) -> list[int]:
        """Record several local gradients at once. `pairs` has each parameter with its gradient."""
        if "local_gradients" not in block.collections:
            return []
        slots = self._record(block, "local_gradients", pairs)
        if len(slots) == len(pairs.parameters):
            for parameter, slot in zip(pairs.parameters, slots, strict=True):
                parameter.local_slot = slot
        block.superseding += slots
        return slots

    def measure_local_gradient(
        self, block: Block, parameter: Parameter, gradient: torch.Tensor
    ) -> int | None:
        if "local_gradients" not in block.collections:
            return None
        entry = self._entry("local_gradients", parameter, gradient)
        if entry == DISCARD:
            return None
        if block.wanted:
            self._reader.keep(block, f"local_gradients/{parameter.path}", entry, gradient)
        return self._reader.measure(block, entry, gradient)

    def record_gradients(self, block: Block, alone: bool) -> list[int]:
        """Record the final gradients. A rank that is `alone` reuses the rows of its local ones."""
        if "gradients" not in block.collections:
            return []
        may_reuse = alone and not block.wanted
        parameters = self._models.parameters
        slots: list[int] = []
        if may_reuse:
            read = [each for each in parameters if each.local_slot is not None]
            parameters = [each for each in parameters if each.local_slot is None]
            slots += self._record_again(block, read)
        unread = Pairs([], [])
        for parameter, tensor in zip(*_with_tensors(parameters), strict=True):
            if tensor.requires_grad and tensor.is_leaf:
                shard = parameter.shard
                gradient = shard.gradient() if shard and shard.gradient else tensor.grad
                if gradient is not None:
                    unread.parameters.append(parameter)
                    unread.tensors.append(gradient)
        slots += self._record(block, "gradients", unread)
        block.superseding += slots
        return slots

    def _record_again(self, block: Block, parameters: list[Parameter]) -> range:
        """Reuse the rows of these parameters' local gradients for their final ones."""
        sources: list[int] = list(map(_local_slot, parameters))
        local_entries = list(map(block.entries.__getitem__, sources))
        if local_entries != self._last_copies[0]:
            found = dict(zip(*_with_tensors(parameters), strict=True))
            entries = [
                self._entry("gradients", each, found[each]) if each in found else DISCARD
                for each in parameters
            ]
            self._last_copies = local_entries, entries
        return block.add_all_same(self._last_copies[1], sources)

    def record_optimizer(self, block: Block, optimizer: torch.optim.Optimizer) -> None:
        if "optimizer" not in block.collections:
            return
        for parameter, tensor in zip(*self._tensors(), strict=True):
            for key, value in optimizer.state.get(tensor, {}).items():
                if isinstance(value, torch.Tensor):
                    name = f"optimizer/{parameter.path}:{key}"
                    entry = self._recorder.names.entry(name, local(value).shape, dtype_name(value))
                    self._reader.measure(block, entry, value)
                    self._reader.keep(block, name, entry, value)

    def all_finite(self) -> bool:
        tensors = _with_own_values(self._tensors()).tensors
        return all(is_finite(local(tensor)) for tensor in tensors)

    def gpu(self) -> int | None:
        """The GPU of the first parameter or, if that is offloaded, of any tensor that was read."""
        for parameter in self._models.parameters:
            tensor = parameter.get()
            if tensor is not None and not is_lazy(tensor):
                own = streams.gpu_of(local(tensor))
                return self._reader.gpu() if own is None else own
        return None

    def _tensors(self) -> Pairs:
        return _with_tensors(self._models.parameters)

    def _record(
        self, block: Block, collection: str, pairs: Pairs, hashed: bool = False
    ) -> list[int]:
        parameters, tensors = pairs
        if not parameters:
            return []
        entries = self._entries(collection, parameters, tensors)
        if block.wanted:
            for entry, parameter, tensor in zip(entries, parameters, tensors, strict=True):
                self._reader.keep(block, f"{collection}/{parameter.path}", entry, tensor)
        if DISCARD in entries:
            is_kept = [entry != DISCARD for entry in entries]
            entries, tensors = list(compress(entries, is_kept)), list(compress(tensors, is_kept))
        return self._reader.measure_many(block, entries, tensors, hashed)

    def _entries(
        self, collection: str, parameters: list[Parameter], tensors: list[torch.Tensor]
    ) -> list[int]:
        trainable = list(map(_requires_grad, tensors)) if collection == "weights" else None
        given = parameters, list(map(dtype_of, tensors)), trainable
        last_given, entries = self._last_entries.get(collection, (None, []))
        if given != last_given or self._models.sharded:  # a shard doesn't show if it is trained
            pairs = zip(parameters, tensors, strict=True)
            entries = [self._entry(collection, *pair) for pair in pairs]
            self._last_entries[collection] = given, entries
        return entries

    def _entry(self, collection: str, parameter: Parameter, tensor: Any) -> int:
        trainable = False
        if collection == "weights":
            own: Any = parameter.get() if parameter.shard else tensor
            trainable = own.requires_grad
        key = collection, tensor.dtype, trainable
        entry = parameter.entries.get(key)
        if entry is None:
            replicas, shards = _groups(collection, parameter, tensor)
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


def _with_tensors(parameters: list[Parameter]) -> Pairs:
    pairs = Pairs(parameters, [parameter.get() for parameter in parameters])
    if _ORDINARY.issuperset(map(type, pairs.tensors)):
        return pairs
    return pairs.where([tensor is not None and not is_lazy(tensor) for tensor in pairs.tensors])


def _with_own_values(pairs: Pairs) -> Pairs:
    """Each parameter with the tensor that holds this rank's values of it."""
    found = []
    for parameter, tensor in zip(*pairs, strict=True):
        shard = parameter.shard
        values = shard.values() if shard and shard.values else None
        found.append(tensor if values is None else values)
    return Pairs(pairs.parameters, found)


def _groups(collection: str, parameter: Parameter, tensor: torch.Tensor) -> tuple[str, str]:
    """The ranks that hold its replicas, and its shards. A tensor that knows them is believed."""
    known = (resolver.groups_of(tensor) for resolver in RESOLVERS)
    own = next(filter(None, known), None)
    if collection == "local_gradients":
        return "", own[1] if own else ""
    replicas, shards = own or (parameter.replicas, parameter.sharded_over)
    if collection == "gradients" and parameter.shard and parameter.shard.gradient:
        return "", parameter.shard.gradient_group
    if collection == "gradients" and parameter.has_own_gradient:
        return "", shards
    return replicas, shards
