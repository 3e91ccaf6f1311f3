"""The questions that the adapter asks about each way to train on several ranks."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.nn import Module
from torch.optim import Optimizer


@dataclass(frozen=True, kw_only=True)
class ParallelScope:
    """What the wrappers around a module say of its parameters. Groups are labels, such as "0-7"."""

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
    """A subclass answers what its library has a say in. It only reads: nothing is sent."""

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
        """Whether they are just now. It then calls the step of the optimizer that it wraps."""
        return False

    def exchanges_updates(self, optimizer: Optimizer) -> bool:
        """Whether it exchanges what steps of its own change, and leaves each rank its gradients."""
        return False

    def is_stepping_by_itself(self) -> bool:
        """Whether the optimizer's step that is under way is the library's, and not the script's."""
        return False

    def exchange_group(self, optimizer: Optimizer, world: int) -> str:
        """If it exchanges gradients, follow that, and return the ranks that take part."""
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
        return False

    # Tensors

    def groups_of(self, tensor: Any) -> tuple[str, str] | None:
        """The replicas and the shards of a tensor that knows them itself."""
        return None
