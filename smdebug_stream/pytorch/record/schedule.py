"""Estimates how many steps a job has left, from the length of its learning rate's schedule."""

from __future__ import annotations

import weakref
from typing import Any

from torch.optim import Optimizer

_schedulers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
"""By the id of its optimizer, the last scheduler that was made."""


def on_scheduler(scheduler: Any, /, *_: Any, **__: Any) -> None:
    if _length_of(scheduler):
        _schedulers[id(scheduler.optimizer)] = scheduler


def steps_left(optimizer: Optimizer, step: int) -> int | None:
    """None if the schedule has no known end, or has passed it. It may count epochs or steps."""
    scheduler = _schedulers.get(id(optimizer))
    if scheduler is None or not 0 < scheduler.last_epoch <= (length := _length_of(scheduler)):
        return None
    done = scheduler.last_epoch
    return int((length - done) * max(step / done, 1))


def _length_of(scheduler: Any) -> int:
    """That of `OneCycleLR`, of `CosineAnnealingLR`, or of one of Transformers' schedules."""
    first = next(iter(getattr(scheduler, "lr_lambdas", ())), None)
    given = vars(scheduler) | getattr(first, "keywords", {})
    lengths = (given.get(name) for name in ("total_steps", "T_max", "num_training_steps"))
    return next((length for length in lengths if type(length) is int), 0)
