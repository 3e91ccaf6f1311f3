"""Finds the groups of ranks under torch's own parallelism: DDP, both FSDPs, and DTensors."""

from __future__ import annotations

import weakref
from dataclasses import replace
from typing import Any

import torch.distributed as dist
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel

from ...events.ranks import to_label
from .groups import Getter, ParallelScope, ShardsByPlace, TensorShard, ranks_along, ranks_of

FSDP_WRAPPED = "_fsdp_wrapped_module"
"""The child of FSDP 1's wrapper, which replaces the parameters inside it by flat shards."""
DATA_AXES = frozenset(("dp", "ddp", "data", "batch", "data_parallel", "dp_replicate", "replicate"))
EXPERT_AXES = frozenset(("ep", "expert", "experts"))
"""Ranks that hold different experts train on different data too."""
_COMM_HOOKS = {
    "localSGD": "local_sgd",
    "powerSGD": "compressed",
    "quantization": "compressed",
    "16_compress_hook": "16_bits",
    "noop_hook": "none",
}
"""The kind of exchange that each of torch's hooks makes, by a part of its name."""


def scope_inside(module: Module, outer: ParallelScope, world: int) -> ParallelScope:
    """The scope inside a wrapper of DDP or FSDP 1. For any other module it is `outer`."""
    if isinstance(module, DistributedDataParallel):
        group = ranks_of(module.process_group)
        named = module.module.named_parameters()
        ignored = {id(tensor) for name, tensor in named if name in module.parameters_to_ignore}
        unreplicated = outer.unreplicated | ignored
        return replace(outer, replicas=group, data_group=group, unreplicated=unreplicated)
    if _is_smddp(module):
        everyone = to_label(range(world))
        return replace(outer, replicas=everyone, data_group=everyone)
    if FSDP_WRAPPED in module._modules:
        group = ranks_of(module.process_group)
        return replace(outer, shards=group, data_group=group)
    return outer


# DDP


def is_ddp(module: Module) -> bool:
    """Whether this is a wrapper that averages the gradients before the backward pass returns."""
    return isinstance(module, DistributedDataParallel) or _is_smddp(module)


def copies_gradients(ddp: Module) -> bool:
    """Whether this wrapper exchanges copies, and writes them back only as the pass ends."""
    if not isinstance(ddp, DistributedDataParallel):
        return False
    options = "gradient_as_bucket_view", "static_graph", "mixed_precision"
    return not any(getattr(ddp, option, True) for option in options)


def kind_of_exchange(ddps: list[Module]) -> str:
    """How the backward pass that has just ended has exchanged gradients: see `Signals.exchange`."""
    for ddp in ddps:
        if not getattr(ddp, "require_backward_grad_sync", True):
            return "none"
        for hook, _ in getattr(ddp, "_comm_hooks", ()):
            name = getattr(hook, "__name__", "")
            if kind := next((own for part, own in _COMM_HOOKS.items() if part in name), ""):
                return kind
    return "all_reduce" if ddps else ""


def _is_smddp(module: Module) -> bool:
    """Whether it is SageMaker's DDP from before 1.4. Later ones are a backend of torch's DDP."""
    return "module" in module._modules and any(
        kind.__name__ == "DistributedDataParallel"
        and kind.__module__.startswith("smdistributed.dataparallel")
        for kind in type(module).__mro__
    )


# FSDP 2, which changes a module's class, and swaps each parameter between a shard and the whole


def is_fully_sharded(module: Module) -> bool:
    """Whether `fully_shard` was applied to it, so that its weights are whole only while it runs."""
    return hasattr(type(module), "_get_fsdp_state")


def fsdp_shards(module: Any) -> ShardsByPlace:
    """The shards of the parameters that `fully_shard` manages through this module."""
    if not is_fully_sharded(module):
        return {}
    found: ShardsByPlace = {}
    state = module._get_fsdp_state()
    groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
    for group in filter(None, groups):
        mesh = group.mesh_info.mesh
        label = ranks_along(mesh, range(mesh.ndim))
        for record in group.fsdp_params:
            place = record._module_info
            own, whole = _getter(record, "sharded_param"), _getter(record, "_unsharded_param")
            found[id(place.module), place.param_name] = TensorShard(own, label, whole)
    return found


def _getter(record: Any, name: str) -> Getter:
    reference = weakref.ref(record)
    return lambda: getattr(reference(), name, None)


# DTensors, which tensor and expert parallelism and `fully_shard` use


def scope_of_mesh(model: Any, outer: ParallelScope, world: int) -> ParallelScope:
    """The scope of a model that is split over one mesh. Each rank copies its plain parameters."""
    meshes = {each.device_mesh for each in model.parameters() if _is_dtensor(each)}
    if len(meshes) != 1 or outer.replicas:
        return outer
    [mesh] = meshes
    replicas = ranks_along(mesh, range(mesh.ndim))
    return replace(outer, replicas=replicas, data_group=_data_group(mesh, world))


def dtensor_groups(tensor: Any) -> tuple[str, str] | None:
    """The ranks with a DTensor's replicas, and those with its shards. None for another tensor."""
    if not _is_dtensor(tensor):
        return None
    copied, split = [], []
    for axis, placement in enumerate(tensor.placements):
        if placement.is_replicate():
            copied.append(axis)
        elif not placement.is_partial():
            split.append(axis)
    return ranks_along(tensor.device_mesh, copied), ranks_along(tensor.device_mesh, split)


def _is_dtensor(tensor: Any) -> bool:
    return hasattr(tensor, "_local_tensor")


def _data_group(mesh: Any, world: int) -> str:
    """The ranks that train on different data, going by the axis names of the root mesh."""
    root = mesh._get_root_mesh() if hasattr(mesh, "_get_root_mesh") else mesh
    names = [name.lower() for name in root.mesh_dim_names or ()]
    axes = [axis for axis, name in enumerate(names) if name in DATA_AXES | EXPERT_AXES]
    if group := ranks_along(root, axes):
        return group
    return to_label([dist.get_rank()]) if mesh.size() == world else ""
