"""Finds the models that are being trained, and keeps tables of their layers and parameters.

The tables are *stale* from when an optimizer, a wrapper or a model appears until the next `search`.
A search picks the models from the module registry, and names their parts with `layers.py`. It
happens a few times in a job, not at each step.
"""

from __future__ import annotations

import gc
import itertools
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch.nn import Module
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from ...rank.recorder import Recorder
from ..parallel import deepspeed
from ..parallel.groups import ShardsByPlace
from ..parallel.torch_distributed import fsdp_shards, is_ddp
from . import module_registry, wrappers
from .layers import Layer, ModelWalker, Parameter, own_parameters, tensors_of

MAX_SEARCHES = 50
"""A search collects garbage. A script that makes optimizers without end gets no more than these."""
_Thing = TypeVar("_Thing")

_retired: weakref.WeakValueDictionary[int, Optimizer] = weakref.WeakValueDictionary()
"""By id, the optimizers of recordings that have ended.

A hyperparameter sweep may keep them and their models, whose faults are not the next trial's.
"""


class Models:
    """The layers, parameters and optimizers of the models that this recording watches."""

    def __init__(self, recorder: Recorder, on_optimizer: Callable[[Optimizer], None]) -> None:
        """`on_optimizer` is called with each optimizer, at every search."""
        self.layers: dict[int, Layer] = {}
        """All layers, by the module's id."""
        self.inner: dict[int, Layer] = {}
        """The layers that are neither models nor wrappers, nor compiled."""
        self.parameters: list[Parameter] = []
        self.sharded: list[Parameter] = []
        """The parameters that have a `shard`."""
        self.ddps: list[Callable[[], Module | None]] = []
        self.stale = True
        self._recorder = recorder
        self._on_optimizer = on_optimizer
        self._prefixes: list[tuple[Callable[[], Module | None], str]] = []
        self._cache: dict[object, Any] = {}
        self._registered: list[Callable[[], Module | None]] = []
        self._optimizers: list[Callable[[], Optimizer | None]] = []
        """All optimizers, in the order first seen. It decides which model names come first."""
        self._searched: list[Callable[[], Optimizer | None]] = []
        """The optimizers that the last search knew."""
        self._optimized: dict[int, int] = {}
        """For the id of each parameter that an optimizer holds, its position among them all."""
        self._unknown_modules: weakref.WeakValueDictionary[int, Module] = (
            weakref.WeakValueDictionary()
        )
        self._searches = 0

    def layer(self, module: Module) -> Layer | None:
        layer = self.layers.get(id(module))
        return layer if layer is not None and layer.module() is module else None

    def live_ddps(self) -> list[Module]:
        return _alive(self.ddps)

    def cached(self, build: Callable[[Models], _Thing]) -> _Thing:
        """Return `build(self)`, which is called again only after the tables have been rebuilt."""
        if build not in self._cache:
            self._cache[build] = build(self)
        return self._cache[build]

    def register(self, module: Module) -> None:
        """Watch this model, even if no optimizer trains it."""
        module_registry.add(module)
        self._registered.append(weakref.ref(module))
        self.stale = True

    def regroup(self) -> None:
        """The job has restarted with other ranks, so the replicas must be found again."""
        self.stale = True
        self._searches = 0

    def add_optimizer(self, optimizer: Optimizer) -> None:
        if not any(known() is optimizer for known in self._optimizers):
            self._optimizers = [known for known in self._optimizers if known() is not None]
            self._optimizers.append(weakref.ref(optimizer))
            self.stale = True

    def on_param_group(self, optimizer: Optimizer, /, *_: Any, **__: Any) -> None:
        self.add_optimizer(optimizer)
        self.stale = True

    def optimizers(self) -> list[Optimizer]:
        """The optimizers that the last search knew, in the order of meeting them."""
        return _alive(self._searched)

    def copies(self) -> list[Module]:
        """Other modules with the same weights' shapes as a model, such as a moving average."""
        models = (layer.module() for layer in self.layers.values() if layer.is_model)
        shapes = [shapes_of(model) for model in models if model is not None]
        others = (each for each in _outermost(module_registry.modules()) if not self.layer(each))
        return [each for each in others if (own := shapes_of(each)) and own in shapes]

    def close(self) -> None:
        """Remove our hooks. Later recordings ignore these models, until they are used again."""
        self.remove_hooks()
        _retired.update((id(optimizer), optimizer) for optimizer in self.optimizers())

    def on_unknown_module(self, module: Module) -> None:
        """A module that is in no known model is being called. Decide whether to search again."""
        if id(module) in self._unknown_modules:
            return
        self._unknown_modules[id(module)] = module
        if module_registry.add(module) and self._is_trained(module):
            self.stale = True
        if wrappers.wrapped_child(module) and self.layer(wrappers.core(module)):
            self.stale = True

    def search(self, called: Module | None = None) -> None:
        """Rebuild the tables. `called` is the module whose forward pass is beginning."""
        self.stale = False
        if self._searches >= MAX_SEARCHES:
            self._recorder.note(
                f"Models made after the first {MAX_SEARCHES} optimizers are not recorded."
            )
            return
        self._searches += 1
        if self._searches > 1:
            gc.collect()  # a model that is garbage on one rank and gone on another gets no name
        for optimizer in module_registry.optimizers():
            if id(optimizer) not in _retired or self._is_in_use(optimizer, called):
                self.add_optimizer(optimizer)
        self.stale = False
        self._searched = list(self._optimizers)
        optimizers = _alive(self._optimizers)
        held = [tensor for optimizer in optimizers for tensor in tensors_of(optimizer)]
        if not optimizers and module_registry.may_have_missed:
            held = _presumably_trained(called)
        modules = module_registry.modules()
        for engine in filter(deepspeed.is_engine, modules):
            with self._recorder.error_guard("finding DeepSpeed's parameters"):
                held += deepspeed.trained_by(engine)
        self._optimized = {id(tensor): place for place, tensor in enumerate(held)}
        shards: ShardsByPlace = {}
        for module in modules:
            with self._recorder.error_guard("finding sharded parameters"):
                find = deepspeed.shards if deepspeed.is_engine(module) else fsdp_shards
                shards |= find(module)
        self._rebuild(self._choose_models(modules, called, shards), optimizers, shards)

    def _is_in_use(self, optimizer: Optimizer, called: Module | None) -> bool:
        """Whether it trains a module that is registered or is being called."""
        own = {id(tensor) for tensor in tensors_of(optimizer)}
        modules = _alive([*self._registered, lambda: called])
        return any(id(tensor) in own for module in modules for tensor in module.parameters())

    def _is_trained(self, module: Module) -> bool:
        return any(id(tensor) in self._optimized for tensor in module.parameters())

    def _choose_models(
        self, modules: list[Module], called: Module | None, shards: ShardsByPlace
    ) -> list[Module]:
        """The outermost modules that are registered or hold the optimizers' parameters.

        All ranks agree on their order, as it follows from the script alone.
        """
        optimized, registered = self._optimized, _alive(self._registered)
        candidates = []
        for module in _outermost(modules):
            members = {id(member): member for member in module.modules()}
            own = (each for member in members.values() for each in own_parameters(member, shards))
            parameters = {id(get()) for _, get, _ in own}
            candidate = _Candidate(
                module=module,
                trained={optimized[key] for key in parameters if key in optimized},
                registered={place for place, each in enumerate(registered) if id(each) in members},
                is_called=id(called) in members,
                has_ddp=any(map(is_ddp, members.values())),
                size=len(members),
            )
            candidates.append(candidate)
        if called is not None and optimized and not any(each.trained for each in candidates):
            # The optimizer trains copies of the weights, as mixed-precision wrappers do.
            return [each.module for each in candidates if each.is_called][:1]

        def order(candidate: _Candidate) -> tuple[int, int]:
            first_registered = min(candidate.registered, default=len(registered))
            return first_registered, min(candidate.trained, default=0)

        return [each.module for each in sorted(_enough_to_cover(candidates), key=order)]

    def _rebuild(
        self, models: list[Module], optimizers: list[Optimizer], shards: ShardsByPlace
    ) -> None:
        walk = ModelWalker(self._recorder, self._optimized, shards)
        for model in models:
            walk.add_model(model, self._prefix_of(wrappers.core(model)))
        if not any(parameter.optimized for parameter in walk.parameters):
            # Something that we can't see trains them, so none is reported as left out.
            for parameter in walk.parameters:
                parameter.optimized = True
        if not models:
            for optimizer in optimizers:
                walk.add_bare_parameters(optimizer)
        for optimizer in optimizers:
            self._on_optimizer(optimizer)
            walk.add_exchange(optimizer)

        self.remove_hooks()
        self._cache.clear()
        for key, layer in walk.layers.items():
            if key in self.layers:
                layer.trains_in_eval_mode = self.layers[key].trains_in_eval_mode
        self.layers = walk.layers
        self.inner = {
            key: layer
            for key, layer in walk.layers.items()
            if layer.kind == "layer" and not layer.is_model
        }
        self.parameters = walk.parameters
        self.sharded = [parameter for parameter in walk.parameters if parameter.shard]
        self.ddps = walk.ddps

    def _prefix_of(self, model: Module) -> str:
        """The prefix of a model's layer names, which it keeps for as long as it lives.

        The first model has none. A later one has the name of its class.
        """
        self._prefixes = [each for each in self._prefixes if each[0]() is not None]
        for known, prefix in self._prefixes:
            if known() is model:
                return prefix
        taken = {prefix for _, prefix in self._prefixes}
        name = type(model).__name__
        numbered = (f"{name}{number}" for number in itertools.count(2))
        prefix = next(each for each in itertools.chain(["", name], numbered) if each not in taken)
        self._prefixes.append((weakref.ref(model), prefix))
        return prefix

    def remove_hooks(self) -> None:
        """Remove our hooks from the parameters' gradients."""
        for parameter in self.parameters:
            if parameter.hook:
                parameter.hook.remove()


def _alive(references: Iterable[Callable[[], _Thing | None]]) -> list[_Thing]:
    things = (reference() for reference in references)
    return [thing for thing in things if thing is not None]


def shapes_of(module: Module) -> list[torch.Size]:
    return [tensor.shape for tensor in module.parameters() if not is_lazy(tensor)]


def _presumably_trained(called: Module | None) -> list[torch.Tensor]:
    """Guess what is trained. An optimizer that the registry missed is seen only as it steps."""
    if called is None or not torch.is_grad_enabled():
        return []
    return [tensor for tensor in called.parameters() if tensor.requires_grad]


@dataclass(kw_only=True)
class _Candidate:
    """An outermost module, which may be a model to record. Its fields cover its submodules too."""

    module: Module
    trained: set[int]
    """The places, in the optimizers' order, of its parameters."""
    registered: set[int]
    """The places, in the order of registering, of the registered modules that it has."""
    is_called: bool
    has_ddp: bool
    size: int

    def priority(self) -> tuple[bool, int, int]:
        """Among candidates that share parameters, the highest priority gives them their names."""
        return self.is_called or self.has_ddp, len(self.trained), self.size


def _outermost(modules: Sequence[Module]) -> list[Module]:
    own = {id(module): module for module in modules if not wrappers.is_compilers_own(module)}
    inner = {id(child) for module in own.values() for child in module._modules.values()}
    return [module for key, module in own.items() if key not in inner]


def _enough_to_cover(candidates: list[_Candidate]) -> list[_Candidate]:
    """Drop each candidate that adds nothing to those of higher priority."""
    chosen = []
    trained: set[int] = set()
    registered: set[int] = set()
    for candidate in sorted(candidates, key=_Candidate.priority, reverse=True):
        if candidate.trained - trained or candidate.registered - registered:
            chosen.append(candidate)
            trained |= candidate.trained
            registered |= candidate.registered
    return chosen
