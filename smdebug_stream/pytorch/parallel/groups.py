"""Describes which ranks hold the copies or shards of a parameter, by labels such as "0-7"."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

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
    """This rank's values, if `get` doesn't hold them."""
    gradient: Getter | None = None
    """This rank's part of the reduced gradient, if that is not `get().grad`."""
    gradient_group: str = ""


ShardsByPlace = dict[tuple[int, str], TensorShard]
"""By the id of the module that owns the parameter, and its name there."""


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
