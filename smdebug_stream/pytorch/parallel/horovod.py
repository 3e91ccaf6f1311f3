"""Recognises Horovod's DistributedOptimizer, whose ranks each hold a copy of its parameters.

With `op=hvd.Adasum` it exchanges no gradients. As each one is finished, the optimizer steps that
parameter alone, and exchanges the change. The script's `step` then waits, and applies the result.
"""

from __future__ import annotations

from torch.optim import Optimizer

STEPPERS = {
    ("horovod.torch.optimizer", "_allreduce_grad_async"),  # under Adasum
    ("horovod.torch.functions", "broadcast_optimizer_state"),  # to give a new optimizer its state
}
"""The functions in which Horovod steps an optimizer. Scripts may hold them before we attach."""


def exchanges_in_step(optimizer: Optimizer) -> bool:
    """Whether the gradients may still be in the all-reduce as this optimizer's step begins."""
    return _is_horovods(optimizer) and hasattr(optimizer, "_handles")


def is_still_exchanging(optimizer: Optimizer) -> bool:
    """Whether an all-reduce is pending. If so, it later steps the optimizer that it wraps."""
    return exchanges_in_step(optimizer) and bool(getattr(optimizer, "_handles", None))


def kind_of_exchange(optimizer: Optimizer) -> str:
    """See `Signals.exchange`."""
    compressor = getattr(getattr(optimizer, "_compression", None), "__name__", "")
    if is_adasum(optimizer):
        return "compressed"
    return {"NoneCompressor": "all_reduce", "FP16Compressor": "16_bits"}.get(
        compressor, "compressed"
    )


def is_adasum(optimizer: Optimizer) -> bool:
    return _is_horovods(optimizer) and hasattr(optimizer, "_starting_models")


def _is_horovods(optimizer: Optimizer) -> bool:
    """Go by the module, since Horovod derives a new class from each optimizer's at run time."""
    return type(optimizer).__module__.startswith("horovod.")
