"""The interface that tells the adapter how a distributed training library splits a model.

A group of ranks is given as a label, such as "0-7".
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.nn import Module
from torch.optim import Optimizer

from ...events.ranks import to_label


@dataclass(frozen=True, kw_only=True)
class ParallelScope:
    """How the parameters inside a module are replicated or sharded, given its wrappers."""

    replicas: str = ""
    """The ranks that hold copies."""
    shards: str = ""
    """The ranks over which each is split."""
    data_group: str = ""
    """The ranks that train on different data. This rank alone, if it is known that none do."""
    unreplicated: frozenset[int] = frozenset()
    """The ids of parameters that are each rank's own, whatever `replicas` says."""


Getter = Callable[[], torch.Tensor | None]


class TensorShard(NamedTuple):
    """A parameter whose values or gradient a library splits over ranks."""

    get: Getter
    """The tensor that the optimizer is meant to train."""
    group: str
    """The ranks over which its values are split, if they are."""
    whole: Getter
    """The tensor that autograd computes a gradient for. The library soon takes that away."""
    values: Getter | None = None
    """This rank's, if `get` doesn't hold them."""
    gradient: Getter | None = None
    """This rank's part of the exchanged one as the engine steps, if that is not `get().grad`."""
    gradient_group: str = ""


ShardsByPlace = dict[tuple[int, str], TensorShard]
"""By the id of the module that owns the parameter, and its name there."""


class Resolver:
    """Answers the adapter's questions about one distributed training library.

    The defaults mean "not mine". A resolver only reads attributes, and never communicates.
    """

    # Modules

    def wrapped_child(self, module: Module) -> str:
        """If the module only wraps another, that child's name. Stored names leave it out."""
        return ""

    def exchanges_in_backward(self, module: Module) -> bool:
        """Whether this wrapper averages its gradients before the backward pass returns."""
        return False

    def copies_gradients(self, module: Module) -> bool:
        """Whether this wrapper exchanges copies, and writes them back only as the pass ends."""
        return False

    def scope_inside(self, module: Module, outer: ParallelScope, world: int) -> ParallelScope:
        return outer

    def scope_of_model(self, model: Module, outer: ParallelScope, world: int) -> ParallelScope:
        """What follows from the model as a whole."""
        return outer

    def trained_by(self, module: Module) -> list[torch.Tensor]:
        """The parameters that this module trains, though no optimizer of torch's holds them."""
        return []

    def shards(self, module: Module) -> ShardsByPlace:
        return {}

    def gathers_weights(self, module: Module) -> bool:
        """Whether the weights inside it are whole only while it runs, forward or backward."""
        return False

    def class_name(self, module: Module) -> str:
        """The name that the module's class had, if the library has changed it."""
        return ""

    # Optimizers

    def exchanges_in_step(self, optimizer: Optimizer) -> bool:
        """Whether the gradients may still be in the exchange as this optimizer's step begins."""
        return False

    def is_still_exchanging(self, optimizer: Optimizer) -> bool:
        """Whether an all-reduce is pending. If so, it later steps the optimizer that it wraps."""
        return False

    def exchanges_updates(self, optimizer: Optimizer) -> bool:
        """Whether it all-reduces weight updates and not gradients, as Adasum does."""
        return False

    def is_stepping_by_itself(self) -> bool:
        """Whether the optimizer's step that is under way is the library's, and not the script's."""
        return False

    def exchange_group(self, optimizer: Optimizer, world: int) -> str:
        """The ranks with which this optimizer all-reduces gradients, if it does."""
        return ""

    # Engines, which run the backward pass and the step for the script, and stages of a pipeline

    def loss_scale(self, engine: Any) -> float | None:
        """What the backward pass that is beginning multiplies the loss by."""
        return None

    def has_loss_scaler(self, engine: Any) -> bool:
        """Whether it skips, by itself, a step whose gradients are not finite."""
        return False

    def scaler_has_skipped(self, engine: Any) -> bool:
        return False

    def has_no_replica(self, stage: Any, world: int) -> bool:
        """Whether this pipeline stage runs on this rank alone."""
        return False

    # Tensors

    def groups_of(self, tensor: Any) -> tuple[str, str] | None:
        """The ranks with replicas and with shards, for a tensor that knows them, like a DTensor."""
        return None


def ranks_of(group: Any) -> str:
    return to_label(dist.get_process_group_ranks(group or dist.group.WORLD))


def ranks_along(mesh: Any, axes: Collection[int]) -> str:
    """The ranks that differ from this one only along these axes. Empty if it is alone."""
    here = mesh.get_coordinate()
    if here is None or not axes:
        return ""
    index = tuple(slice(None) if axis in axes else at for axis, at in enumerate(here))
    ranks = mesh.mesh[index]
    return to_label(ranks.flatten().tolist()) if ranks.numel() > 1 else ""
