"""What the adapter keeps about each layer and parameter.

Neither keeps a model alive. Nor is there a weak reference to a parameter, since that would make
`torch.utils.swap_tensors`, and so `Module.to`, fail. A parameter is fetched from its module.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch.nn import Module

from ..parallel.resolver import Getter, ShardsByPlace, TensorShard

Kind = Literal["layer", "wrapper", "ddp", "opaque"]


@dataclass(eq=False, slots=True, kw_only=True)
class Layer:
    module: Callable[[], Module | None]
    path: str
    """Empty for the first model itself."""
    module_type: str
    kind: Kind
    """A "wrapper" or "ddp" returns its child's output. An "opaque" one is compiled or scripted."""
    is_model: bool
    """Whether it is a whole model, or a wrapper around one."""
    entries: dict[Any, int] = field(default_factory=dict)
    """Its tensors' places in the catalog, as far as they have been looked up."""
    turn: int | None = None
    """Its place in the rotation of outputs, which is the order of their first calls."""
    trains_in_eval_mode: bool = False


@dataclass(eq=False, slots=True, kw_only=True)
class Parameter:
    get: Getter
    path: str
    module_type: str = ""
    replicas: str
    has_own_gradient: bool = False
    """Whether its replicas stay equal with no exchange of gradients."""
    sharded_over: str = ""
    shard: TensorShard | None = None
    """Without one, a sharded parameter's gradient is reduced before any hook can see it."""
    optimized: bool
    entries: dict[Any, int] = field(default_factory=dict)
    hook: Any = None
    """The handle of our hook on its gradient."""
    local_slot: int | None = None
    """Where in the open block its local gradient is."""


def own_parameters(
    module: Module, shards: ShardsByPlace
) -> Iterator[tuple[str, Getter, TensorShard | None]]:
    """Those that are not a child's, with their names."""
    for name, parameter in module._parameters.items():
        if shard := shards.get((id(module), name)):
            yield name, shard.get, shard
        elif parameter is not None:
            yield name, _getter(module, name), None


def _getter(module: Module, name: str) -> Getter:
    reference = weakref.ref(module)

    def get() -> torch.Tensor | None:
        owner = reference()
        try:  # TorchScript's mapping has no `get`
            return None if owner is None else owner._parameters[name]
        except KeyError:
            return None

    return get
