"""The DistributedDataParallel of SMDDP before 1.4, which spans all ranks.

From 1.4 on, SMDDP is a backend of torch's own DDP.
"""

from __future__ import annotations

from dataclasses import replace

from torch.nn import Module

from ...events.ranks import to_label
from .resolver import ParallelScope, Resolver


class Smddp(Resolver):
    def wrapped_child(self, module: Module) -> str:
        return "module" if _is_wrapper(module) else ""

    def exchanges_in_backward(self, module: Module) -> bool:
        return _is_wrapper(module)

    def scope_inside(self, module: Module, outer: ParallelScope, world: int) -> ParallelScope:
        if not _is_wrapper(module):
            return outer
        everyone = to_label(range(world))
        return replace(outer, replicas=everyone, data_group=everyone)


def _is_wrapper(module: Module) -> bool:
    return "module" in module._modules and any(
        kind.__name__ == "DistributedDataParallel"
        and kind.__module__.startswith("smdistributed.dataparallel")
        for kind in type(module).__mro__
    )
