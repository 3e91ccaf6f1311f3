"""The per-step numbers behind the overview's charts: loss, gradient norm, learning rate, timing.

A series takes raw values from the stored tables or from a live step, and reduces both with one
function, so a curve doesn't change when its steps reach the store.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ...events.ranks import from_label
from ...events.records import PHASES
from ...events.rows import Array
from ...events.step import Step
from ..analysis.live import has_gradients
from .grids import LOSS, GridReader, StepRange, column, read_in_chunks

ABSENT = -np.inf
"""Marks a missing value. NaN can't, because it stands for a value that is not finite."""
DURATION, SAMPLES = len(PHASES), len(PHASES) + 1
"""The last two columns of `TIMING`. The earlier ones are each phase's mean seconds."""

SeriesValues = tuple[Array, Array]
"""Step numbers, and their values as [step, column]."""
_Raw = tuple[Array, ...]
"""Arrays with an item for each raw value, such as one rank's loss at one step."""


class StepSeries(NamedTuple):
    """A few numbers for each training step, and how to get them from stored and live data."""

    key: Hashable
    """Identifies the series in a cache."""
    stored: Callable[[GridReader, StepRange], Iterator[_Raw]]
    """Yields chunks. Each has the raw values' step numbers first, and then the raw values."""
    live: Callable[[Step], _Raw | None]
    """One step's raw values, or None if it has none."""
    reduce: Callable[..., Array]
    """Takes the number of steps, the index of each raw value's step, and the raw values."""

    def read(self, reader: GridReader, span: StepRange) -> Iterator[SeriesValues]:
        """Yield the stored values of one attempt, a chunk at a time."""
        for steps, *raw in self.stored(reader, span):
            numbers, row = np.unique(steps, return_inverse=True)
            yield numbers, self.reduce(len(numbers), row, *raw)

    def of_step(self, step: Step) -> Array | None:
        raw = self.live(step)
        if raw is None or not len(raw[0]):
            return None
        return np.asarray(self.reduce(1, np.zeros(len(raw[0]), int), *raw)[0])


def loss(line_ranks: Sequence[int]) -> StepSeries:
    """A column for each of `line_ranks`, then the lowest and the highest loss of the others."""
    reduce = functools.partial(_loss_columns, line_ranks)
    return StepSeries(("loss", *line_ranks), _stored_losses, _live_losses, reduce)


def _stored_losses(reader: GridReader, span: StepRange) -> Iterator[_Raw]:
    return ((steps, ranks, values) for ranks, steps, values in reader.values_of(span, LOSS, "mean"))


def _live_losses(step: Step) -> _Raw | None:
    if LOSS not in step:
        return None
    present = step[LOSS].present
    return step.ranks[present], step.loss[present]


def _loss_columns(
    line_ranks: Sequence[int], count: int, row: Array, ranks: Array, values: Array
) -> Array:
    losses = np.full((count, len(line_ranks) + 2), ABSENT)
    for index, rank in enumerate(line_ranks):
        losses[row[ranks == rank], index] = values[ranks == rank]
    others = ~np.isin(ranks, line_ranks)
    lowest = np.full(count, np.inf)
    with np.errstate(invalid="ignore"):
        np.fmin.at(lowest, row[others], values[others])
    losses[:, -2] = np.where(np.isinf(lowest), ABSENT, lowest)
    losses[:, -1:] = _highest(count, row[others], values[others])
    return losses


def _highest(count: int, row: Array, values: Array) -> Array:
    """One column with each step's highest value. A NaN wins."""
    highest = np.full(count, ABSENT)
    with np.errstate(invalid="ignore"):
        np.maximum.at(highest, row, values)
    return highest[:, None]


def _live_norm(step: Step) -> _Raw | None:
    return (np.array([step.gradient_norm]),) if has_gradients(step) else None


def _stored_rates(reader: GridReader, span: StepRange) -> Iterator[_Raw]:
    for rows in read_in_chunks(reader.run, "signals", span, reader.world, ["learning_rates"]):
        rates = rows["learning_rates"].combine_chunks()
        steps = column(rows, "step")[rates.value_parent_indices().to_numpy()]
        yield steps, rates.flatten().to_numpy()


def _live_rates(step: Step) -> _Raw:
    distinct = {each.learning_rates for each in step.signals}
    return (np.array([rate for rates in distinct for rate in rates], float),)


def _stored_timing(reader: GridReader, span: StepRange) -> Iterator[_Raw]:
    times = [*PHASES, "duration"]
    columns = [*times, "samples", "data_group"]
    for rows in read_in_chunks(reader.run, "steps", span, reader.world, columns):
        batches = len(from_label(rows["data_group"][0].as_py())) or 1
        samples = column(rows, "samples") * float(batches)
        yield column(rows, "step"), *(column(rows, name) for name in times), samples


def _live_timing(step: Step) -> _Raw:
    batches = len(step.data_groups[0]) if step.data_groups else 1
    return *(step.phases[phase] for phase in PHASES), step.duration, step.samples * float(batches)


def _means(count: int, row: Array, *columns: Array) -> Array:
    sums = np.column_stack([np.bincount(row, values, count) for values in columns])
    return np.asarray(sums / np.bincount(row)[:, None])


NORM = StepSeries("norm", GridReader.gradient_norms, _live_norm, _highest)
"""The whole model's gradient norm. Both sources give one value for each step."""
RATE = StepSeries("rate", _stored_rates, _live_rates, _highest)
"""The highest learning rate of any parameter group and rank."""
TIMING = StepSeries("timing", _stored_timing, _live_timing, _means)
"""The seconds of each phase and of the whole step, as means over ranks, and the global batch."""


def by_chart(line_ranks: Sequence[int]) -> dict[str, StepSeries]:
    """The series that each of the overview's charts is drawn from."""
    same_for_all = {"norm": NORM, "rate": RATE, "throughput": TIMING, "phases": TIMING}
    return {"loss": loss(line_ranks)} | same_for_all


def concatenate(parts: Sequence[SeriesValues]) -> SeriesValues:
    parts = [part for part in parts if len(part[0])]
    if not parts:
        return np.zeros(0, int), np.zeros((0, 0))
    return np.concatenate([each[0] for each in parts]), np.concatenate([each[1] for each in parts])


def within(rows: SeriesValues, span: StepRange) -> SeriesValues:
    steps, values = rows
    is_inside = (steps >= span.first) & (steps <= span.last)
    return steps[is_inside], values[is_inside]
