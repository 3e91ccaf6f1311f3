"""Reduces a run's tables to grids that are small enough to draw.

Each cell keeps its extremes, so no spike is smoothed away.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...events.rows import Array
from ...store.run import Run

PIECE_ROWS = 2_000_000


class StepRange(NamedTuple):
    """Some training steps, `last` included."""

    first: int
    last: int
    attempt: int | None = None
    """None is all of them, on top of one another."""


def divide_up(number: int, by: int) -> int:
    return (number + by - 1) // by


class Bins:
    """Cuts the whole numbers from `first` to `last` into at most `most` bins of one width."""

    def __init__(self, first: int, last: int, most: int) -> None:
        self.first = first
        self.width = divide_up(last - first + 1, most)
        self.starts = np.arange(first, last + 1, self.width)

    def __len__(self) -> int:
        return len(self.starts)

    @property
    def middles(self) -> Array:
        return np.asarray(self.starts + (self.width - 1) / 2)

    def of(self, values: Array) -> Array:
        """The bin of each value."""
        return np.clip((values - self.first) // self.width, 0, len(self) - 1).astype(np.int64)


class Grid:
    """Each cell's `high` and `low` finite value, and whether it is `broken` by one that is not."""

    def __init__(self, rows: int, bins: Bins) -> None:
        self.bins = bins
        self.high = np.full((rows, len(bins)), np.nan)
        self.low = np.full((rows, len(bins)), np.nan)
        self.broken = np.zeros((rows, len(bins)), bool)

    @property
    def is_empty(self) -> bool:
        return not np.isfinite(self.high).any() and not self.broken.any()

    def add(self, rows: Array | int, steps: Array, values: Array) -> None:
        cells = rows * len(self.bins) + self.bins.of(steps)
        is_broken = ~np.isfinite(values)
        if is_broken.any():
            self.broken.reshape(-1)[cells[is_broken]] = True
            cells, values = cells[~is_broken], values[~is_broken]
        np.fmax.at(self.high.reshape(-1), cells, values.astype(float, copy=False))
        np.fmin.at(self.low.reshape(-1), cells, values.astype(float, copy=False))

    def grouped(self, groups: Sequence[Sequence[int] | Array]) -> Grid:
        """A row for each group of its rows."""
        joined = Grid(len(groups), self.bins)
        for row, own in enumerate(groups):
            joined.high[row] = np.fmax.reduce(self.high[own], initial=np.nan)
            joined.low[row] = np.fmin.reduce(self.low[own], initial=np.nan)
            joined.broken[row] = self.broken[own].any(axis=0)
        return joined

    def furthest_from(self, centre: Array | float) -> Array:
        return np.where(centre - self.low > self.high - centre, self.low, self.high)


def column(table: pa.Table, name: str) -> Array:
    return np.asarray(table[name].to_numpy())


def indices(table: pa.Table, name: str, known: Sequence[str]) -> Array:
    """Where in `known` each text of a column is, or -1."""
    found = pc.index_in(table[name], pa.array(known, pa.string()))
    return np.asarray(found.fill_null(-1).to_numpy())


def in_pieces(
    run: Run,
    table: str,
    span: StepRange,
    rows_a_step: int,
    columns: Sequence[str],
    tensors: str | Sequence[str] | None = None,
) -> Iterator[pa.Table]:
    """A table's rows for the span, with `attempt` and `step`, a few million at a time."""
    steps_a_piece = max(PIECE_ROWS // max(rows_a_step, 1), 1)
    for start in range(span.first, span.last + 1, steps_a_piece):
        piece = range(start, min(start + steps_a_piece, span.last + 1))
        rows = run.table(table, ["attempt", "mode", "step", *columns], tensors=tensors, steps=piece)
        tests = [pc.equal(rows["mode"], "train")]
        if span.attempt is not None:
            tests.append(pc.equal(rows["attempt"], span.attempt))
        is_wanted = functools.reduce(pc.and_, tests)
        if pc.any(is_wanted).as_py():
            yield rows if pc.all(is_wanted).as_py() else rows.filter(is_wanted)
