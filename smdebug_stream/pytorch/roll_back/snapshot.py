"""A copy of a rank's training state in host memory, which can be written back in place.

In place, so that DDP's buckets, FSDP's shards, tied weights and compiled code keep their tensors.
"""

from __future__ import annotations

import numbers
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from ..model.layers import tensors_of
from ..tensors import streams
from .host_memory import HostBuffer, size_of
from .state import NOT_STATE, CannotRestore, TrainingState, parts_of

_IMMUTABLE = (numbers.Number, str, type(None), torch.dtype, torch.device, torch.Size)
_CHECKED = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


@dataclass(frozen=True)
class _SavedTensor:
    """Stands for a tensor in a snapshot, without keeping its memory on the device."""

    parts: list[int]
    """Indices among the snapshot's copies."""
    device: torch.device
    original: torch.Tensor | None
    """Only for a subclass, such as a DTensor, which we couldn't make again if it were dropped."""


class _SavedOptimizer(NamedTuple):
    """An optimizer's state, with a `_SavedTensor` in place of each tensor."""

    groups: list[dict[str, Any]]
    """What it keeps in its groups of parameters, such as a count of steps."""
    by_place: dict[int, Any]
    """Each parameter's state, by the parameter's place in the optimizer."""
    shared: dict[Any, Any]
    """The entries of its `state` that belong to no parameter."""


class Snapshot:
    """It is made in two stages, since its size must be known before it gets memory."""

    def __init__(self, state: TrainingState) -> None:
        """List what is to be copied. Raises `CannotRestore` if some of that can't be."""
        state.check()
        self._state = state
        self._sources: list[torch.Tensor] = []
        self._names: list[str] = []
        self._copies: list[torch.Tensor] = []
        self._places: dict[Hashable, int] = {}
        """Each source's index, by its memory, so that a tied weight is copied once."""
        self._tensors = {
            name: self._save_tensor(each.tensor, name) for name, each in state.tensors().items()
        }
        self._first_of_optimizers = len(self._sources)
        self._optimizers = {id(each): self._save_optimizer(each) for each in state.optimizers()}
        self.size = size_of(self._sources)
        self._extremes: list[tuple[list[int], streams.Download]] = []

    def copy_to(self, buffer: HostBuffer) -> None:
        """Copy the state, and begin to look for values that are not finite."""
        sources, self._sources = self._sources, []
        self._copies = buffer.copy(sources)
        groups = defaultdict(list)
        for index, tensor in enumerate(sources):
            if tensor.dtype in _CHECKED and tensor.numel():
                groups[tensor.device, tensor.dtype].append(index)
        for indices in groups.values():
            extremes = torch.stack([end for at in indices for end in sources[at].aminmax()])
            stream = streams.current(extremes.get_device())
            self._extremes.append((indices, streams.Download(extremes, stream)))

    def is_checked(self) -> bool:
        return all(download.ready() for _, download in self._extremes)

    def non_finite(self) -> list[str]:
        """The tensors with a NaN, and the optimizers' with an infinity. A model's may be a mask."""
        found = []
        for indices, download in self._extremes:
            extremes = download.result().view(-1, 2)
            for row in (~extremes.isfinite().all(dim=1)).nonzero().flatten().tolist():
                if indices[row] >= self._first_of_optimizers or extremes[row].isnan().any():
                    found.append(indices[row])
        return [self._names[index] for index in sorted(found)]

    def restore(self) -> None:
        for name, (tensor, kind) in self._state.tensors().items():
            saved = self._tensors.get(name)
            if not (saved and self._overwrite(tensor, saved)) and kind == "weight":
                raise CannotRestore(f"a model in which {name} has changed")
        for optimizer in self._state.optimizers():
            groups, by_place, shared = self._optimizers[id(optimizer)]
            for group, saved_group in zip(optimizer.param_groups, groups, strict=True):
                for key, value in saved_group.items():
                    group[key] = self._restore(group.get(key), value)
            parameters = tensors_of(optimizer)
            state = {parameters[place]: each for place, each in by_place.items()}
            self._restore(optimizer.state, state | shared)

    def _save_optimizer(self, optimizer: Optimizer) -> _SavedOptimizer:
        groups = [
            {
                key: self._save(value, f"the optimizer's {key}")
                for key, value in group.items()
                if key not in NOT_STATE and isinstance(value, numbers.Number | torch.Tensor)
            }
            for group in optimizer.param_groups
        ]
        names, by_place = self._state.weight_names(), {}
        for place, tensor in enumerate(tensors_of(optimizer)):
            if tensor in optimizer.state:
                name = f"the optimizer's state for {names.get(id(tensor), f'parameter {place}')}"
                by_place[place] = self._save(optimizer.state[tensor], name)
        shared = {key: each for key, each in optimizer.state.items() if not torch.is_tensor(key)}
        return _SavedOptimizer(groups, by_place, self._save(shared, "the optimizer's state"))

    def _save(self, value: Any, name: str) -> Any:
        """A copy of nested containers, with a `_SavedTensor` for each tensor."""
        if isinstance(value, torch.Tensor):
            return self._save_tensor(value, name)
        if isinstance(value, _IMMUTABLE):
            return value
        if isinstance(value, dict):
            return {key: self._save(item, name) for key, item in value.items()}
        if type(value) in (list, tuple):
            return type(value)(self._save(item, name) for item in value)
        raise CannotRestore(f"an optimizer whose state holds a {type(value).__name__}")

    def _save_tensor(self, tensor: torch.Tensor, name: str) -> _SavedTensor:
        indices = []
        for part in parts_of(tensor):
            key = part.device, part.data_ptr(), part.dtype, part.shape, part.stride()
            if key not in self._places:
                self._places[key] = len(self._sources)
                self._sources.append(part)
                self._names.append(name)
            indices.append(self._places[key])
        is_subclass = hasattr(tensor, "__tensor_flatten__")
        return _SavedTensor(indices, tensor.device, tensor if is_subclass else None)

    def _restore(self, current: Any, saved: Any) -> Any:
        """The value as it was saved. It is `current` itself, wherever that can be changed."""
        if isinstance(saved, _SavedTensor):
            for tensor in current, saved.original:
                if isinstance(tensor, torch.Tensor) and self._overwrite(tensor, saved):
                    return tensor
            return self._copies[saved.parts[0]].to(saved.device, copy=True)
        if isinstance(saved, dict):
            restored = current if isinstance(current, dict) else {}
            values = {key: self._restore(restored.get(key), item) for key, item in saved.items()}
            restored.clear()
            restored.update(values)
            return restored
        if type(saved) in (list, tuple):
            fits = type(current) is type(saved) and len(current) == len(saved)
            return type(saved)(map(self._restore, current if fits else [None] * len(saved), saved))
        return saved

    def _overwrite(self, tensor: torch.Tensor, saved: _SavedTensor) -> bool:
        """Write the saved values into a tensor. False if it has another shape or dtype now."""
        parts, copies = parts_of(tensor), [self._copies[index] for index in saved.parts]
        if [(each.shape, each.dtype) for each in parts] != [(c.shape, c.dtype) for c in copies]:
            return False
        with torch.inference_mode():  # which may write to any tensor
            for part, copy in zip(parts, copies, strict=True):
                part.copy_(copy)
        return True
