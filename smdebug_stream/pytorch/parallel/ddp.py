"""torch's DistributedDataParallel: each rank of its process group holds a copy of the model."""

from __future__ import annotations

from dataclasses import replace

from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel

from . import ranks
from .resolver import ParallelScope, Resolver


class Ddp(Resolver):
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
        group = ranks.of_process_group(module.process_group)
        ignored = {
            id(parameter)
            for name, parameter in module.module.named_parameters()
            if name in module.parameters_to_ignore
        }
        unreplicated = outer.unreplicated | ignored
        return replace(outer, replicas=group, data_group=group, unreplicated=unreplicated)
