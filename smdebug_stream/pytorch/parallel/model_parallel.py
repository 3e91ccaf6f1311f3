"""Resolvers for tensor, expert and pipeline parallelism, where ranks hold parts of a model."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch.distributed as dist

from ...events.ranks import to_label
from .resolver import ParallelScope, Resolver, ranks_along

DATA_AXES = frozenset(("dp", "ddp", "data", "batch", "data_parallel", "dp_replicate", "replicate"))
EXPERT_AXES = frozenset(("ep", "expert", "experts"))
"""Ranks that hold different experts train on different data too."""


class DTensor(Resolver):
    """The resolver for DTensors, which tensor and expert parallelism and `fully_shard` use.

    A plain parameter in a model that is split over a mesh has a copy on each rank of that mesh.
    """

    def scope_of_model(self, model: Any, outer: ParallelScope, world: int) -> ParallelScope:
        """It is asked only if no other library shards the model."""
        meshes = {each.device_mesh for each in model.parameters() if _is_dtensor(each)}
        if len(meshes) != 1 or outer.replicas:
            return outer
        [mesh] = meshes
        replicas = ranks_along(mesh, range(mesh.ndim))
        return replace(outer, replicas=replicas, data_group=_data_group(mesh, world))

    def groups_of(self, tensor: Any) -> tuple[str, str] | None:
        if not _is_dtensor(tensor):
            return None
        copied, split = [], []
        for axis, placement in enumerate(tensor.placements):
            if placement.is_replicate():
                copied.append(axis)
            elif not placement.is_partial():
                split.append(axis)
        return ranks_along(tensor.device_mesh, copied), ranks_along(tensor.device_mesh, split)


class PipelineParallel(Resolver):
    """The resolver for torch.distributed.pipelining, where each rank runs some of the layers."""

    def has_no_replica(self, stage: Any, world: int) -> bool:
        return bool(stage.group_size == world)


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
