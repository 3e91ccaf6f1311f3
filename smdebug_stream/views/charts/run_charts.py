"""The charts of one run over a range of steps. The page and the report both draw these."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from ...events.records import Alert
from ...events.rows import Array
from . import figures, row_order
from .figures import Figure
from .grids import UNITS, Grid, GridReader, StepRange
from .series import SeriesValues

T = TypeVar("T")

MAX_CACHED = 12


class ResultCache:
    """A small LRU cache. Threads that ask for the same key wait for one computation."""

    def __init__(self) -> None:
        self._entries: dict[Hashable, tuple[threading.Lock, list[Any]]] = {}
        self._lock = threading.Lock()

    def get(self, key: Hashable, compute: Callable[[], T]) -> T:
        with self._lock:
            lock, result = self._entries.pop(key, (threading.Lock(), []))
            self._entries[key] = lock, result
            if len(self._entries) > MAX_CACHED:
                del self._entries[next(iter(self._entries))]
        with lock:
            if not result:
                result.append(compute())
        return result[0]

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()


def blamed_ranks(leads: Iterable[Alert]) -> list[int]:
    return list(dict.fromkeys(rank for lead in leads for rank in lead.ranks))


class RunCharts:
    """Reads and draws a run's charts for the steps in `span`, with the blamed ranks singled out.

    `leads` has the lead alert of each incident in the span's attempt, and `world` is that
    attempt's number of ranks. `cache` keeps what was read, and must serve this reader alone.
    """

    def __init__(
        self,
        reader: GridReader,
        span: StepRange,
        world: int,
        leads: Sequence[Alert],
        cache: ResultCache,
    ) -> None:
        self.reader = reader
        self.span = span
        self.world = world
        self.blamed = blamed_ranks(leads)
        self.line_ranks = figures.ranks_with_lines(world, self.blamed)
        self._marks = [(lead.step, lead.rule) for lead in leads]
        self._cache = cache

    def with_incidents(self, figure: Figure | None) -> Figure | None:
        """Mark the step of each incident."""
        return figures.marked(figure, self._marks)

    def loss(self, values: SeriesValues) -> Figure | None:
        """The loss by rank, from the values of `series.loss(self.line_ranks)`."""
        groups = [*([index] for index in range(len(self.line_ranks))), [-2, -1]]
        grid = figures.grid_of(values, self.span, groups)
        return figures.by_rank(grid, self.span, self.line_ranks, self.blamed)

    def tensor(self, name: str, statistic: str, as_band: bool) -> Figure | None:
        """One tensor's statistic by rank. With `as_band`, no rank gets a line of its own."""
        line_ranks = [] if as_band else self.line_ranks
        row_of_rank = np.full(self.reader.world, len(line_ranks))
        row_of_rank[line_ranks] = range(len(line_ranks))
        grid = self._cache.get(
            ("tensor", self.span, name, statistic, *line_ranks),
            lambda: self.reader.tensor_by_rank(
                self.span, name, statistic, figures.MAX_POINTS, row_of_rank
            ),
        )
        return figures.by_rank(grid, self.span, line_ranks, self.blamed)

    def quantity(self, quantity: str) -> Figure | None:
        """A per-rank measurement, such as a phase's time: the blamed ranks beside the others."""
        whole = self._by_rank(quantity)
        others = np.setdiff1d(np.arange(len(whole.high)), self.line_ranks)
        grid = whole.grouped([*([rank] for rank in self.line_ranks), others])
        return figures.by_rank(grid, self.span, self.line_ranks, self.blamed)

    def rank_order(self, quantity: str, hosts: Mapping[int, str], first: list[int]) -> list[int]:
        """All ranks, for the rows of `rank_map`: those in `first`, and then the outliers."""
        return self._cache.get(
            ("rank order", self.span, quantity, *first),
            lambda: row_order.outliers_first(self._by_rank(quantity), hosts, first),
        )

    def rank_map(self, quantity: str, rows: list[list[int]], relative: bool) -> Figure | None:
        """A heat map with a row for each group of ranks, optionally relative to the median rank."""
        whole = self._by_rank(quantity)
        key = "median", self.span, quantity
        median = self._cache.get(key, lambda: row_order.median_of_ranks(whole))
        grid = whole.grouped(rows)
        centre, unit = median if relative else None, UNITS.get(quantity, "")
        return figures.heat(grid, self.span, grid.furthest_from(median), centre, unit)

    def layer_map(
        self, collection: str, statistic: str, rows: list[list[int]], relative: bool
    ) -> Figure | None:
        """A heat map with a row for each group of tensors, optionally relative to its median.

        A group holds indices into the collection's names.
        """
        names = self.reader.names_in(collection)
        whole = self._cache.get(
            ("layers", self.span, collection, statistic),
            lambda: self.reader.by_tensor(self.span, names, statistic, figures.MAX_COLUMNS),
        )
        grid = whole.grouped(rows)
        values = grid.furthest_from(0.0)
        if relative:
            percents = _percent_from_median(values)
            return figures.heat(grid, self.span, percents, np.zeros(1), "% from its median")
        return figures.heat(grid, self.span, values, None, "")

    def _by_rank(self, quantity: str) -> Grid:
        return self._cache.get(
            (quantity, self.span),
            lambda: self.reader.by_rank(self.span, quantity, figures.MAX_COLUMNS),
        )


def _percent_from_median(values: Array) -> Array:
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")  # a row may be empty
        median = np.nanmedian(values, axis=1, keepdims=True)
        return np.asarray(100 * (values - median) / np.where(median == 0, 1, np.abs(median)))
