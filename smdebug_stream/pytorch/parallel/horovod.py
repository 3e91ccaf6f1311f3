"""Support for Horovod's DistributedOptimizer, whose ranks each hold a copy of its parameters.

With `op=hvd.Adasum` it exchanges no gradients. As each one is finished, the optimizer steps that
parameter alone, and exchanges the change. The script's `step` then waits, and applies the result.
"""

from __future__ import annotations

import sys
from types import FrameType

from torch.optim import Optimizer

from ...rank.horovod import group_of
from .resolver import Resolver

_STEPPERS = {
    ("horovod.torch.optimizer", "_allreduce_grad_async"),  # under Adasum
    ("horovod.torch.functions", "broadcast_optimizer_state"),  # to give a new optimizer its state
}
"""The functions in which Horovod steps an optimizer. Scripts may hold them before we attach."""


class Horovod(Resolver):
    """The resolver for Horovod, where the optimizer all-reduces, and not a module wrapper."""

    def exchanges_in_step(self, optimizer: Optimizer) -> bool:
        return _is_horovods(optimizer) and hasattr(optimizer, "_handles")

    def is_still_exchanging(self, optimizer: Optimizer) -> bool:
        return self.exchanges_in_step(optimizer) and bool(vars(optimizer)["_handles"])

    def exchanges_updates(self, optimizer: Optimizer) -> bool:
        return _is_horovods(optimizer) and hasattr(optimizer, "_starting_models")

    def is_stepping_by_itself(self) -> bool:
        frame: FrameType | None = sys._getframe() if "horovod.torch" in sys.modules else None
        while frame is not None:
            if (frame.f_globals.get("__name__"), frame.f_code.co_name) in _STEPPERS:
                return True
            frame = frame.f_back
        return False

    def exchange_group(self, optimizer: Optimizer, world: int) -> str:
        if not self.exchanges_in_step(optimizer):
            return ""
        return group_of(getattr(optimizer, "process_set", None), world)


def _is_horovods(optimizer: Optimizer) -> bool:
    """Go by the module, since Horovod derives a new class from each optimizer's at run time."""
    return type(optimizer).__module__.startswith("horovod.")
