"""The few numbers for each step that a run's first view shows. They are kept in memory.

Each track can be read from the store, and made from a live step, and the two agree.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ...events.ranks import from_label
from ...events.records import PHASES
from ...events.rows import Array
from ...events.step import Step
from ..analysis.live import gradient_norm, has_gradients
from .binning import StepRange, column, in_pieces
from .grids import LOSS, Readings

ABSENT = -np.inf
"""A value that there is none of. NaN is one that is not finite."""
DURATION, SAMPLES = len(PHASES), len(PHASES) + 1
"""The pace has each phase's mean seconds, and then these."""

Rows = tuple[Array, Array]
"""Steps, and their values as [step, series]."""


class Track(NamedTuple):
    read: Callable[[Readings, StepRange], Iterator[Rows]]
    """For one attempt."""
    of_step: Callable[[Step], Sequence[float] | Array | None]


def loss(lined: Sequence[int]) -> Track:
    """That of each of the `lined` ranks, and then the lowest and the highest of the others."""

    def table(ranks: Array, steps: Array, values: Array) -> Rows:
        numbers, row = np.unique(steps, return_inverse=True)
        losses = np.full((len(numbers), len(lined) + 2), ABSENT)
        for series, rank in enumerate(lined):
            losses[row[ranks == rank], series] = values[ranks == rank]
        others = ~np.isin(ranks, lined)
        lowest, highest = np.full(len(numbers), np.inf), np.full(len(numbers), ABSENT)
        with np.errstate(invalid="ignore"):
            np.fmin.at(lowest, row[others], values[others])
            np.maximum.at(highest, row[others], values[others])  # a NaN wins
        losses[:, -2], losses[:, -1] = np.where(np.isinf(lowest), ABSENT, lowest), highest
        return numbers, losses

    def of_step(step: Step) -> Array | None:
        if LOSS not in step or not (present := step[LOSS].present).any():
            return None
        return table(step.ranks[present], np.zeros(present.sum()), step.loss[present])[1][0]

    def read(readings: Readings, span: StepRange) -> Iterator[Rows]:
        return (table(*found) for found in readings.values_of(span, LOSS, "mean"))

    return Track(read, of_step)


def _read_norm(readings: Readings, span: StepRange) -> Iterator[Rows]:
    return ((steps, norms[:, None]) for steps, norms in readings.gradient_norms(span))


def _read_rate(readings: Readings, span: StepRange) -> Iterator[Rows]:
    for rows in in_pieces(readings.run, "signals", span, readings.world, ["learning_rates"]):
        rates = rows["learning_rates"].combine_chunks()
        steps = column(rows, "step")[rates.value_parent_indices().to_numpy()]
        numbers, row = np.unique(steps, return_inverse=True)
        highest = np.full(len(numbers), ABSENT)
        with np.errstate(invalid="ignore"):
            np.maximum.at(highest, row, rates.flatten().to_numpy())
        yield numbers, highest[:, None]


def _rate_of(step: Step) -> list[float] | None:
    rates = [rate for own in {each.learning_rates for each in step.signals} for rate in own]
    return [np.max(rates)] if rates else None


def _read_pace(readings: Readings, span: StepRange) -> Iterator[Rows]:
    means = [*PHASES, "duration", "samples"]
    for rows in in_pieces(readings.run, "steps", span, readings.world, [*means, "data_group"]):
        numbers, row = np.unique(column(rows, "step"), return_inverse=True)
        sums = np.column_stack([np.bincount(row, column(rows, name)) for name in means])
        pace = sums / np.bincount(row)[:, None]
        pace[:, SAMPLES] *= len(from_label(rows["data_group"][0].as_py())) or 1
        yield numbers, pace


def _pace_of(step: Step) -> list[float]:
    batches = len(step.data_groups[0]) if step.data_groups else 1
    seconds = [step.phases[phase].mean() for phase in PHASES]
    return [*seconds, step.duration.mean(), step.samples.mean() * batches]


NORM = Track(_read_norm, lambda step: [gradient_norm(step)] if has_gradients(step) else None)
RATE = Track(_read_rate, _rate_of)
"""The highest of any group and rank."""
PACE = Track(_read_pace, _pace_of)


def joined(parts: Sequence[Rows]) -> Rows:
    parts = [part for part in parts if len(part[0])]
    if not parts:
        return np.zeros(0, int), np.zeros((0, 0))
    return np.concatenate([each[0] for each in parts]), np.concatenate([each[1] for each in parts])


def within(rows: Rows, span: StepRange) -> Rows:
    steps, values = rows
    is_inside = (steps >= span.first) & (steps <= span.last)
    return steps[is_inside], values[is_inside]
