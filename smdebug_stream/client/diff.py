"""Compares two runs step by step, with only one step of each in memory."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from ..errors import Error
from ..events.step import Step
from ..store.run import Run
from .comparing import CAUSES, Difference, first_difference, shares_tensors

Source = Run | str | os.PathLike[str] | Iterable[Step]


@dataclass(frozen=True, kw_only=True)
class Comparison:
    steps: int
    """How many steps that both have were compared, up to and with the one that differs."""
    difference: Difference | None

    @property
    def same(self) -> bool:
        return self.difference is None


def diff(a: Source, b: Source, *, tolerance: float | None = None) -> Comparison:
    """Find where two runs first part. Each is a `Run`, its location, or training steps in order.

    They must be the same to the bit, or else within `tolerance` of each tensor's size. It raises
    `Error` if they can't be compared.
    """
    if tolerance is not None and not 0 <= tolerance < math.inf:
        raise Error(f"the tolerance must be 0 or more, such as 1e-4, not {tolerance}")
    compared = 0
    had_same_weights = False
    for one, other in _in_pairs(_steps_of(a), _steps_of(b)):
        shared = {name for name in CAUSES if shares_tensors(one, other, name)}
        has_weights = all(len(step.select("weights/*").names) for step in (one, other))
        if has_weights and "weights" not in shared:
            raise Error(
                f"the runs have no weight in common at step {one.step}: they are of other models,"
                " or their layers have been renamed"
            )
        compared += bool(shared)
        if difference := first_difference(one, other, tolerance, not had_same_weights):
            return Comparison(steps=compared, difference=difference)
        had_same_weights |= "weights" in shared
    if not compared:
        raise Error("the runs have no training step in common, or no tensor in any such step")
    return Comparison(steps=compared, difference=None)


def _steps_of(source: Source) -> Iterator[Step]:
    if isinstance(source, str | os.PathLike):
        source = Run(source)
    return source.history() if isinstance(source, Run) else iter(source)


def _in_pairs(a: Iterator[Step], b: Iterator[Step]) -> Iterator[tuple[Step, Step]]:
    other = next(b, None)
    for one in a:
        while other is not None and other.step < one.step:
            other = next(b, None)
        if other is None:
            return
        if other.step == one.step:
            yield one, other
