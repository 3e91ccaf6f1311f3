"""Describes a model's layers and parameters, and walks the model to name them.

A description keeps no model alive. Nor is there a weak reference to a parameter, since that would
make `torch.utils.swap_tensors`, and so `Module.to`, fail. A parameter is fetched from its module.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch.nn import Module
from torch.optim import Optimizer

from ...rank.horovod import group_of
from ...rank.recorder import Recorder
from ..parallel import deepspeed, horovod, torch_distributed
from ..parallel.groups import Getter, ParallelScope, ShardsByPlace, TensorShard
from ..tensors.dtypes import CODES_UNREAD, holds_codes
from . import wrappers

Kind = Literal["layer", "wrapper", "ddp", "opaque"]


@dataclass(eq=False, slots=True, kw_only=True)
class Layer:
    """What the adapter knows about one module of a model that it records."""

    module: Callable[[], Module | None]
    path: str
    """Its dotted name. It is empty for the first model itself."""
    module_type: str
    kind: Kind
    """A "wrapper" or "ddp" returns its child's output. An "opaque" one is compiled or scripted."""
    is_model: bool
    """Whether it is a whole model, or a wrapper around one."""
    entries: dict[Any, int] = field(default_factory=dict)
    """A cache of its tensors' indices in the rank's catalog."""
    index: int
    """Its place among the layers, which is the same on all ranks that have the same models."""
    takes_turns: bool
    """Whether its output may be read in rotation."""
    is_seen: bool = False
    """Whether its output has been read yet."""
    trains_in_eval_mode: bool = False
    counts_tokens: bool = False
    """Whether it is a mixture of experts or an expert, which `post_training/routing.py` follows."""


@dataclass(eq=False, slots=True, kw_only=True)
class Parameter:
    """What the adapter knows about one parameter, such as its name and the ranks that hold it."""

    get: Getter
    path: str
    module_type: str = ""
    replicas: str
    has_own_gradient: bool = False
    """Whether its gradient differs between replicas, as under Adasum, which averages updates."""
    sharded_over: str = ""
    shard: TensorShard | None = None
    """None under FSDP 1, which reduces the gradient before any hook can see it."""
    optimized: bool
    entries: dict[Any, int] = field(default_factory=dict)
    hook: Any = None
    """The handle of our hook on its gradient."""
    local_slot: int | None = None
    """The slot of its local gradient in the open block."""


def own_parameters(
    module: Module, shards: ShardsByPlace
) -> Iterator[tuple[str, Getter, TensorShard | None]]:
    """A module's direct parameters: each one's name, getter and shard."""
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


class ModelWalker:
    """Walks the chosen models once, to name each layer and parameter and find its replicas."""

    def __init__(
        self, recorder: Recorder, optimized: Collection[int], shards: ShardsByPlace
    ) -> None:
        """`optimized` has the ids of the parameters that optimizers hold."""
        self.layers: dict[int, Layer] = {}
        self.parameters: list[Parameter] = []
        self.ddps: list[Callable[[], Module | None]] = []
        self._recorder = recorder
        self._world = recorder.world
        self._optimized = optimized
        self._shards = shards
        self._shard_owners = {module for module, _ in shards}
        self._seen_parameters: set[int] = set()

    def add_model(self, model: Module, prefix: str) -> None:
        scope = ParallelScope(replicas=self._recorder.declared_group)
        if not any(id(module) in self._shard_owners for module in model.modules()):
            with self._recorder.error_guard("reading a model's device mesh"):
                scope = torch_distributed.scope_of_mesh(model, scope, self._world)
        self._recorder.data_group = scope.data_group or self._recorder.data_group
        self._add_module(model, prefix, scope, is_model=True)

    def add_bare_parameters(self, optimizer: Optimizer) -> None:
        """With no model, a parameter has the name that the optimizer was given, or a number."""
        for number, group in enumerate(optimizer.param_groups):
            names = group.get("param_names")
            for index in range(len(group["params"])):
                parameter = Parameter(
                    get=_getter_in(optimizer, number, index),
                    path=names[index] if names else str(len(self.parameters)),
                    replicas=self._recorder.declared_group,
                    optimized=True,
                )
                self.parameters.append(parameter)

    def add_exchange(self, optimizer: Optimizer) -> None:
        """Mark the parameters of an optimizer that all-reduces gradients as replicated."""
        if not horovod.exchanges_in_step(optimizer):
            return
        with self._recorder.error_guard("reading Horovod's process set"):
            if replicas := group_of(getattr(optimizer, "process_set", None), self._world):
                self._recorder.data_group = replicas
                held = {id(tensor) for tensor in tensors_of(optimizer)}
                for parameter in self.parameters:
                    if id(parameter.get()) in held:
                        parameter.replicas = replicas
                        parameter.has_own_gradient = horovod.is_adasum(optimizer)

    def _add_module(self, module: Module, path: str, outer: ParallelScope, is_model: bool) -> None:
        if id(module) in self.layers:
            return
        scope = outer
        with self._recorder.error_guard("reading a wrapper's process group"):
            if deepspeed.is_engine(module):
                scope = deepspeed.scope_inside(module, outer)
            else:
                scope = torch_distributed.scope_inside(module, outer, self._world)
        if scope is not outer:
            self._recorder.data_group = scope.data_group
        layer = self.layers[id(module)] = Layer(
            module=weakref.ref(module),
            path=path,
            module_type=wrappers.class_name(module),
            kind=self._kind(module),
            is_model=is_model,
            index=len(self.layers),
            takes_turns=not is_model,
        )
        if layer.kind == "ddp":
            self.ddps.append(layer.module)
        self._add_parameters(module, layer, scope)
        for name, child in wrappers.children(module):
            self._add_module(child, _join(path, name), scope, is_model and not name)

    def _kind(self, module: Module) -> Kind:
        if torch_distributed.is_ddp(module):
            return "ddp"
        if wrappers.is_compiled(module):
            return "opaque"
        if isinstance(module, torch.jit.ScriptModule):
            self._recorder.note("Layer outputs inside TorchScript are not recorded.")
            return "opaque"
        return "wrapper" if wrappers.wrapped_child(module) else "layer"

    def _add_parameters(self, module: Module, layer: Layer, scope: ParallelScope) -> None:
        for name, get, shard in own_parameters(module, self._shards):
            key = id(get())
            if key in self._seen_parameters:  # a tied weight counts once
                continue
            self._seen_parameters.add(key)
            if holds_codes(module, name, get()):
                self._recorder.note(CODES_UNREAD)
                continue
            shards = shard.group if shard else scope.shards
            is_replicated = not shards and key not in scope.unreplicated
            parameter = Parameter(
                get=get,
                path=_join(layer.path, name),
                module_type=layer.module_type,
                replicas=scope.replicas if is_replicated else "",
                sharded_over=shards,
                shard=shard,
                optimized=key in self._optimized,
            )
            self.parameters.append(parameter)
            if shards:
                self._recorder.data_group = self._recorder.data_group or shards
            if shards and not shard:
                self._recorder.note("Under FSDP 1, gradients before the exchange are not recorded.")


def tensors_of(optimizer: Optimizer) -> list[torch.Tensor]:
    return [tensor for group in optimizer.param_groups for tensor in group["params"]]


def _getter_in(optimizer: Optimizer, group: int, index: int) -> Getter:
    reference = weakref.ref(optimizer)

    def get() -> torch.Tensor | None:
        owner = reference()
        return None if owner is None else owner.param_groups[group]["params"][index]

    return get


def _join(path: str, name: str) -> str:
    return f"{path}.{name}" if path and name else path or name
