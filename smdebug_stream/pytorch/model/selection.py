"""Chooses, among all the modules of a process, the models that are being trained."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch.nn import Module

from ..parallel.resolver import ShardsByPlace
from . import wrappers
from .layers import own_parameters


@dataclass(kw_only=True)
class _Candidate:
    """A module that is inside no other. "It" below includes all the modules inside it."""

    module: Module
    trained: set[int]
    """The places, in the optimizers' order, of its parameters."""
    registered: set[int]
    """The places, in the order of registering, of the registered modules that it has."""
    is_called: bool
    has_ddp: bool
    size: int

    def merit(self) -> tuple[bool, int, int]:
        """Of several that share parameters, the one with the most merit gives them their names."""
        return self.is_called or self.has_ddp, len(self.trained), self.size


def choose(
    modules: Sequence[Module],
    *,
    optimized: Mapping[int, int],
    registered: Sequence[Module],
    called: Module | None,
    shards: ShardsByPlace,
) -> list[Module]:
    """The outermost modules that are registered or hold the optimizers' parameters.

    `optimized` gives the place of each such parameter, by its id. `called` is the module whose
    forward pass is beginning. All ranks agree on the order, as it follows from the script alone.
    """
    candidates = [
        _describe(module, optimized, registered, called, shards) for module in _outermost(modules)
    ]
    if called is not None and optimized and not any(each.trained for each in candidates):
        # The optimizer trains copies of the weights, as mixed-precision wrappers do.
        return [each.module for each in candidates if each.is_called][:1]

    def order(candidate: _Candidate) -> tuple[int, int]:
        first_registered = min(candidate.registered, default=len(registered))
        return first_registered, min(candidate.trained, default=0)

    return [each.module for each in sorted(_enough_to_cover(candidates), key=order)]


def _outermost(modules: Sequence[Module]) -> list[Module]:
    own = {id(module): module for module in modules if not wrappers.is_compilers_own(module)}
    inner = {id(child) for module in own.values() for child in module._modules.values()}
    return [module for key, module in own.items() if key not in inner]


def _describe(
    module: Module,
    optimized: Mapping[int, int],
    registered: Sequence[Module],
    called: Module | None,
    shards: ShardsByPlace,
) -> _Candidate:
    family = list(module.modules())
    members = {id(member) for member in family}
    parameters = {id(get()) for member in family for _, get, _ in own_parameters(member, shards)}
    return _Candidate(
        module=module,
        trained={optimized[key] for key in parameters if key in optimized},
        registered={place for place, model in enumerate(registered) if id(model) in members},
        is_called=id(called) in members,
        has_ddp=any(wrappers.is_ddp(member) for member in family),
        size=len(family),
    )


def _enough_to_cover(candidates: list[_Candidate]) -> list[_Candidate]:
    """Leaves out each one that adds nothing to those with more merit."""
    chosen = []
    trained: set[int] = set()
    registered: set[int] = set()
    for candidate in sorted(candidates, key=_Candidate.merit, reverse=True):
        if candidate.trained - trained or candidate.registered - registered:
            chosen.append(candidate)
            trained |= candidate.trained
            registered |= candidate.registered
    return chosen
