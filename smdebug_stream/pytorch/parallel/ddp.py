"""Resolvers for DistributedDataParallel, where each rank holds a copy of the model."""

from __future__ import annotations

from dataclasses import replace

from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel

from ...events.ranks import to_label
from .resolver import ParallelScope, Resolver, ranks_of


class Ddp(Resolver):
    """The resolver for torch's DistributedDataParallel, whose replicas are its process group."""

    def wrapped_child(self, module: Module) -> str:
        return "module" if isinstance(module, DistributedDataParallel) else ""

    def exchanges_in_backward(self, module: Module) -> bool:
        return isinstance(module, DistributedDataParallel)

    def copies_gradients(self, module: Module) -> bool:
        if not isinstance(module, DistributedDataParallel):
            return False
        return not (module.gradient_as_bucket_view or module.static_graph or module.mixed_precision)

    def scope_inside(self, module: Module, outer: ParallelScope, world: int) -> ParallelScope:
        if not isinstance(module, DistributedDataParallel):
            return outer
        group = ranks_of(module.process_group)
        ignored = {
            id(parameter)
            for name, parameter in module.module.named_parameters()
            if name in module.parameters_to_ignore
        }
        unreplicated = outer.unreplicated | ignored
        return replace(outer, replicas=group, data_group=group, unreplicated=unreplicated)


class Smddp(Resolver):
    """The resolver for SageMaker's DistributedDataParallel before 1.4, which spans all ranks.

    From 1.4 on, SMDDP is a backend of torch's own DDP.
    """

    def wrapped_child(self, module: Module) -> str:
        return "module" if _is_smddp(module) else ""

    def exchanges_in_backward(self, module: Module) -> bool:
        return _is_smddp(module)

    def scope_inside(self, module: Module, outer: ParallelScope, world: int) -> ParallelScope:
        if not _is_smddp(module):
            return outer
        everyone = to_label(range(world))
        return replace(outer, replicas=everyone, data_group=everyone)


def _is_smddp(module: Module) -> bool:
    return "module" in module._modules and any(
        kind.__name__ == "DistributedDataParallel"
        and kind.__module__.startswith("smdistributed.dataparallel")
        for kind in type(module).__mro__
    )
