"""Resolvers for both forms of FSDP: FullyShardedDataParallel and `fully_shard`."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch.nn import Module

from .resolver import ParallelScope, Resolver, ShardsByPlace, TensorShard, ranks_along, ranks_of

_WRAPPED = "_fsdp_wrapped_module"


class FsdpWrapper(Resolver):
    """The resolver for FSDP 1, a wrapper that replaces the parameters inside it by flat shards."""

    def wrapped_child(self, module: Module) -> str:
        return _WRAPPED if _WRAPPED in module._modules else ""

    def scope_inside(self, module: Module, outer: ParallelScope, world: int) -> ParallelScope:
        if _WRAPPED not in module._modules:
            return outer
        group = ranks_of(module.process_group)
        return replace(outer, shards=group, data_group=group)


class FullyShard(Resolver):
    """The resolver for FSDP 2 (`fully_shard`).

    That changes a module's class, and swaps each parameter between a shard and the whole tensor.
    """

    def gathers_weights(self, module: Module) -> bool:
        return _is_sharded(module)

    def class_name(self, module: Module) -> str:
        return type(module).__name__.removeprefix("FSDP") if _is_sharded(module) else ""

    def shards(self, module: Module) -> ShardsByPlace:
        found: ShardsByPlace = {}
        for group in _parameter_groups(module):
            mesh = group.mesh_info.mesh
            label = ranks_along(mesh, range(mesh.ndim))
            for record in group.fsdp_params:
                place = record._module_info
                shard = TensorShard(
                    _getter(record, "sharded_param"), label, _getter(record, "_unsharded_param")
                )
                found[id(place.module), place.param_name] = shard
        return found


def _is_sharded(module: Module) -> bool:
    return hasattr(type(module), "_get_fsdp_state")


def _parameter_groups(module: Any) -> list[Any]:
    if not _is_sharded(module):
        return []
    state = module._get_fsdp_state()
    groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
    return [group for group in groups if group is not None]


def _getter(record: Any, name: str) -> Callable[[], Any]:
    reference = weakref.ref(record)
    return lambda: getattr(reference(), name, None)
