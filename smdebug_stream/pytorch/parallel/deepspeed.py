"""Finds each rank's part of the weights and gradients under DeepSpeed, with or without ZeRO.

The engine keeps the script's optimizer to itself, gives it flat partitions, and steps it any number
of times for one step of its own. From stage 1, each rank has the reduced gradients of one range of
the parameters. In stage 3, it has a slice of each parameter, and of its gradient.
"""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch.nn import Module

from .groups import ParallelScope, ShardsByPlace, TensorShard, ranks_of

RUNTIME = "deepspeed.runtime."
_GROUPS = ("bit16_groups", "fp16_groups", "bf16_groups")
"""Where its several optimizers keep the model's own parameters."""
_STAGE_3_GRADIENTS = "_DeepSpeedZeroOptimizer_Stage3__param_id_to_grad_partition"


def is_engine(module: Any) -> bool:
    """Go by the class, since an engine passes unknown attributes on to its model."""
    engine = getattr(sys.modules.get(f"{RUNTIME}engine"), "DeepSpeedEngine", ())
    return isinstance(module, engine)


def scope_inside(engine: Any, outer: ParallelScope) -> ParallelScope:
    experts = {id(each) for each in engine.parameters() if not getattr(each, "allreduce", True)}
    return replace(
        outer,
        replicas=ranks_of(engine.seq_data_parallel_group),
        data_group=ranks_of(engine.data_parallel_group),
        unreplicated=outer.unreplicated | experts,
    )


def trained_by(engine: Any) -> list[torch.Tensor]:
    """The parameters that the engine trains, though no optimizer of torch's holds them."""
    lists = (getattr(engine.optimizer, name, ()) for name in _GROUPS)
    return [tensor for groups in lists for group in groups for tensor in group]


def shards(engine: Any) -> ShardsByPlace:
    found: ShardsByPlace = {}
    for owner in engine.modules():
        for name, parameter in owner._parameters.items():
            if shard := _shard(engine, parameter, _getter(owner, name)):
                found[id(owner), name] = shard
    return found


def loss_scale(engine: Any) -> float | None:
    """What the backward pass that is beginning multiplies the loss by."""
    if not engine.fp16_enabled():
        return None
    optimizer = engine.optimizer
    if hasattr(type(engine), "scale") and not hasattr(optimizer, "scale_if_loss"):
        return None  # such an engine scales the loss only for ZeRO's optimizers
    if getattr(optimizer, "custom_loss_scaler", False):
        return float(optimizer.external_loss_scale)
    scaler = getattr(optimizer, "loss_scale_config", optimizer)
    return float(scaler.cur_scale)


def has_loss_scaler(engine: Any) -> bool:
    """Whether the engine skips, by itself, a step whose gradients are not finite."""
    return bool(  # older releases lack both of the attributes that hold torch's scaler
        engine.fp16_enabled()
        or getattr(engine.optimizer, "torch_autocast_gradscaler", None)
        or getattr(engine, "torch_autocast_z0_gradscaler", None)
    )


def _getter(module: Module, name: str) -> Callable[[], Any]:
    """In stage 3, `_parameters[name]` would gather the parameter from all ranks."""
    reference = weakref.ref(module)
    return lambda: owner._parameters.get(name) if (owner := reference()) is not None else None


def _shard(engine: Any, parameter: Any, get: Callable[[], Any]) -> TensorShard | None:
    if hasattr(parameter, "ds_tensor"):
        group = ranks_of(parameter.ds_process_group)
        gradient = functools.partial(_gradient_slice, weakref.ref(engine), get)
        return TensorShard(
            get, group, get, lambda: _own_part(get(), get().ds_tensor), gradient, group
        )
    if hasattr(parameter, "_hp_mapping"):
        group = ranks_of(parameter._dp_group)
        return TensorShard(get, "", get, None, lambda: _gradient_fragment(get()), group)
    return None


def _own_part(parameter: Any, padded: torch.Tensor) -> torch.Tensor:
    size = parameter.ds_tensor.ds_numel
    start = size * dist.get_rank(parameter.ds_process_group)
    return padded.detach()[: max(min(size, parameter.ds_numel - start), 0)]


def _gradient_slice(engine: Callable[[], Any], get: Callable[[], Any]) -> torch.Tensor | None:
    """This rank's slice of a ZeRO 3 gradient. DeepSpeed's own getter would wait for the device."""
    parameter, optimizer = get(), engine().optimizer
    if not optimizer.offload_optimizer:
        padded = getattr(optimizer, _STAGE_3_GRADIENTS).get(parameter.ds_id)
        return None if padded is None else _own_part(parameter, padded)
    place = optimizer.grad_position.get(optimizer.get_param_id(parameter))
    if place is None:
        return None
    group, offset, size = place
    flat = optimizer.fp32_partitioned_groups_flat[group].grad
    is_swapped_out = flat is None or not flat.numel()
    return None if is_swapped_out else _own_part(parameter, flat[offset : offset + size])


def _gradient_fragment(parameter: Any) -> torch.Tensor | None:
    mapping = parameter._hp_mapping
    if mapping is None:
        return torch.empty(0, dtype=parameter.dtype)
    try:
        fragment = mapping.get_lp_grad_fragment(parameter._index_in_param_group).detach()
    except ValueError:  # no backward pass has run in this step
        return None
    own = mapping.lp_fragment_address
    if fragment.numel() > own.numel:  # the BF16 optimizer keeps the whole
        return fragment.flatten()[own.start : own.start + own.numel]
    return fragment
