"""Reads a run's tables into small grids for drawing: by rank and step, or by tensor and step.

A cell may cover many steps. It keeps their minimum and maximum, so no spike is smoothed away.
"""

from __future__ import annotations

import functools
import glob
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...client import rotation
from ...events.ranks import from_label
from ...events.records import PHASES
from ...events.rows import Array
from ...events.step import whole_norm
from ...store.run import Run

LOSS = "losses/loss"
STATISTICS = {
    "l2": "norm",
    "abs_mean": "mean size",
    "mean": "mean",
    "std": "standard deviation",
    "min": "smallest value",
    "max": "largest value",
    "zeros": "share of zeros",
}
QUANTITIES = {
    "work": "time at work",
    "sync": "wait in the exchange",
    **{phase: f"time in {phase}" for phase in PHASES if phase != "sync"},
    "loss": "loss",
    "memory": "host memory",
    "device_memory": "GPU memory",
}
"""The per-rank measurements that can be drawn, with their labels."""
UNITS = dict.fromkeys(("work", *PHASES), "ms") | {"memory": "MB", "device_memory": "MB"}
MAX_CELLS = 2_000_000
CHUNK_ROWS = 2_000_000
_COLUMNS = {"abs_mean": ["l1", "count"], "zeros": ["zero_count", "count"]}


class StepRange(NamedTuple):
    """A range of training steps, `last` included."""

    first: int
    last: int
    attempt: int | None = None
    """None means all attempts, drawn over one another."""


class Bins:
    """Equal-width bins that cover the integers from `first` to `last`, at most `max_bins`."""

    def __init__(self, first: int, last: int, max_bins: int) -> None:
        self.first = first
        self.width = (last - first + max_bins) // max_bins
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
    """A table of values with a column for each bin of steps.

    Each cell has its `high` and `low` finite value, and `non_finite` marks any NaN or infinity.
    """

    def __init__(self, rows: int, bins: Bins) -> None:
        self.bins = bins
        self.high = np.full((rows, len(bins)), np.nan)
        self.low = np.full((rows, len(bins)), np.nan)
        self.non_finite = np.zeros((rows, len(bins)), bool)

    @property
    def is_empty(self) -> bool:
        return not np.isfinite(self.high).any() and not self.non_finite.any()

    def add(self, rows: Array | int, steps: Array, values: Array) -> None:
        cells = rows * len(self.bins) + self.bins.of(steps)
        is_non_finite = ~np.isfinite(values)
        if is_non_finite.any():
            self.non_finite.reshape(-1)[cells[is_non_finite]] = True
            cells, values = cells[~is_non_finite], values[~is_non_finite]
        np.fmax.at(self.high.reshape(-1), cells, values.astype(float, copy=False))
        np.fmin.at(self.low.reshape(-1), cells, values.astype(float, copy=False))

    def grouped(self, groups: Sequence[Sequence[int] | Array]) -> Grid:
        """A new grid in which each group of rows is merged into one row."""
        joined = Grid(len(groups), self.bins)
        for row, own in enumerate(groups):
            joined.high[row] = np.fmax.reduce(self.high[own], initial=np.nan)
            joined.low[row] = np.fmin.reduce(self.low[own], initial=np.nan)
            joined.non_finite[row] = self.non_finite[own].any(axis=0)
        return joined

    def hold_readings(self, steps: Array, periods: Array) -> None:
        """Give each empty cell its row's last reading, if a rotation explains the gap.

        `periods` has the rotation's period at each of `steps`. Other gaps stay empty.
        """
        columns = np.arange(len(self.bins))
        is_read = np.isfinite(self.high) | self.non_finite
        last = np.maximum.accumulate(np.where(is_read, columns, 0), axis=1)
        reach = periods.max(initial=0) * np.isin(columns, self.bins.of(steps))
        source = np.where((columns - last - 1) * self.bins.width < reach, last, columns)
        self.high = np.take_along_axis(self.high, source, axis=1)
        self.low = np.take_along_axis(self.low, source, axis=1)

    def furthest_from(self, centre: Array | float) -> Array:
        """For each cell, whichever of its two extremes is further from `centre`."""
        return np.where(centre - self.low > self.high - centre, self.low, self.high)


def column(table: pa.Table, name: str) -> Array:
    return np.asarray(table[name].to_numpy())


def read_in_chunks(
    run: Run,
    table: str,
    span: StepRange,
    rows_per_step: int,
    columns: Sequence[str],
    tensors: str | Sequence[str] | None = None,
) -> Iterator[pa.Table]:
    """Read a table's training rows in the span, a few million at a time to bound the memory."""
    steps_per_chunk = max(CHUNK_ROWS // max(rows_per_step, 1), 1)
    for start in range(span.first, span.last + 1, steps_per_chunk):
        chunk = range(start, min(start + steps_per_chunk, span.last + 1))
        rows = run.table(table, ["attempt", "mode", "step", *columns], tensors=tensors, steps=chunk)
        tests = [pc.equal(rows["mode"], "train")]
        if span.attempt is not None:
            tests.append(pc.equal(rows["attempt"], span.attempt))
        is_wanted = functools.reduce(pc.and_, tests)
        if pc.any(is_wanted).as_py():
            yield rows if pc.all(is_wanted).as_py() else rows.filter(is_wanted)


class GridReader:
    """Reads the statistics and timings of one stored run, which has `world` ranks, into grids."""

    def __init__(self, run: Run, world: int) -> None:
        self.run = run
        self.world = max(world, 1)

    @functools.cached_property
    def catalog(self) -> pa.Table:
        return self.run.table("catalog", ["entry", "name", "replicas"]).sort_by("entry")

    @functools.cached_property
    def names(self) -> list[str]:
        """Tensor names in the order first recorded."""
        return list(dict.fromkeys(self.catalog["name"].to_pylist()))

    @functools.cached_property
    def collections(self) -> list[str]:
        return list(dict.fromkeys(name.partition("/")[0] for name in self.names if "/" in name))

    def names_in(self, collection: str) -> list[str]:
        """In the order of execution. Parameters are recorded in that of their definition."""
        names = [name for name in self.names if name.startswith(f"{collection}/")]
        if collection not in ("weights", "gradients", "local_gradients"):
            return names
        outputs = [name.partition("/")[2].partition(":")[0] for name in self.names_in("outputs")]
        layers = {layer: place for place, layer in enumerate(dict.fromkeys(outputs))}
        places, place = {}, -1
        for name in names:  # one whose layer has no output stays behind the one before it
            place = places[name] = layers.get(name.partition("/")[2].rpartition(".")[0], place)
        return sorted(names, key=places.__getitem__)

    def first_non_finite(self, span: StepRange, name: str) -> tuple[int, Array] | None:
        """The first step at which a tensor is not finite, and on which ranks."""
        for ranks, steps, values in self.values_of(span, name, "mean"):
            if (is_broken := ~np.isfinite(values)).any():
                first = int(steps[is_broken].min())
                return first, ranks[is_broken & (steps == first)]
        return None

    def by_tensor(
        self, span: StepRange, names: Sequence[str], statistic: str, columns: int
    ) -> Grid:
        """A row for each tensor, with the extremes over all ranks."""
        grid = Grid(len(names), _bins(span, columns, len(names)))
        row_of_entry = self._by_entry({name: row for row, name in enumerate(names)})
        for rows in self._read_all_ranks(span, names, ["entry", *_columns_of(statistic)]):
            own = row_of_entry[column(rows, "entry")]
            grid.add(own, column(rows, "step"), _statistic(rows, statistic))
        if names:
            grid.hold_readings(*self._periods(span, names[0].partition("/")[0]))
        return grid

    def tensor_by_rank(
        self, span: StepRange, name: str, statistic: str, columns: int, row_of_rank: Array
    ) -> Grid:
        """One tensor's statistic. `row_of_rank` says which row each rank goes into."""
        count = int(row_of_rank.max()) + 1
        grid = Grid(count, _bins(span, columns, count))
        for ranks, steps, values in self.values_of(span, name, statistic):
            grid.add(row_of_rank[ranks], steps, values)
        return grid

    def by_rank(self, span: StepRange, quantity: str, columns: int) -> Grid:
        if quantity == "loss":
            return self.tensor_by_rank(span, LOSS, "mean", columns, np.arange(self.world))
        grid = Grid(self.world, _bins(span, columns, self.world))
        table, factor = ("steps", 1e3) if UNITS[quantity] == "ms" else ("signals", 1e-6)
        added = [each for each in PHASES if each != "sync"] if quantity == "work" else [quantity]
        for chunk in read_in_chunks(self.run, table, span, self.world, ["rank", *added]):
            rows = chunk.drop_null()
            values = np.sum([column(rows, name) for name in added], axis=0) * factor
            grid.add(column(rows, "rank"), column(rows, "step"), values)
        return grid

    def values_of(self, span: StepRange, name: str, statistic: str) -> Iterator[tuple[Array, ...]]:
        """Yield (ranks, steps, values) of one tensor's statistic, a chunk at a time."""
        columns = ["rank", *_columns_of(statistic)]
        for rows in read_in_chunks(self.run, "stats", span, self.world, columns, glob.escape(name)):
            yield column(rows, "rank"), column(rows, "step"), _statistic(rows, statistic)

    def gradient_norms(self, span: StepRange) -> Iterator[tuple[Array, Array]]:
        """Yield (steps, the whole model's gradient norm) for one attempt, as `Step` gives it."""
        rotated, _ = self._periods(span, "gradients")
        own = self.names_in("local_gradients") if len(rotated) else []
        exchanged = self.names_in("gradients")
        names = [*exchanged, *own]
        places = {name: place for place, name in enumerate(names)}
        place_of_entry = self._by_entry(places)
        labels = self.catalog["replicas"].to_pylist()
        is_replica = np.array([len(from_label(label)) > 1 for label in labels], bool)
        replicas = column(self.catalog, "entry")[is_replica]
        is_replica = np.isin(np.arange(len(names)), place_of_entry[replicas])
        partners = [places.get(name.removeprefix("local_"), -1) for name in own]
        for rows in self._read_all_ranks(span, names, ["entry", *_columns_of("l2")]):
            steps, row = np.unique(column(rows, "step"), return_inverse=True)
            cells = row * len(names) + place_of_entry[column(rows, "entry")]
            size = len(steps) * len(names)
            copies = np.bincount(cells, minlength=size).reshape(len(steps), -1)
            with np.errstate(all="ignore"):
                sums = np.bincount(cells, _statistic(rows, "l2") ** 2, size).reshape(copies.shape)
            squares = sums / np.where(is_replica, np.maximum(copies, 1), 1)
            norms = np.sqrt(squares[:, : len(exchanged)].sum(axis=1))
            is_known = copies[:, : len(exchanged)].any(axis=1)
            if own:
                local, is_rotated = squares[:, len(exchanged) :], np.isin(steps, rotated)
                is_read = (copies[:, partners] > 0) & (np.array(partners) >= 0)
                estimates = whole_norm(norms, (local * is_read).sum(axis=1), local.sum(axis=1))
                norms = np.where(is_rotated, estimates, norms)
                is_known &= ~is_rotated | copies[:, len(exchanged) :].any(axis=1)
            yield steps[is_known], norms[is_known]

    def _periods(self, span: StepRange, collection: str) -> tuple[Array, Array]:
        return rotation.periods(
            self.run, collection, span.attempt, range(span.first, span.last + 1)
        )

    def _read_all_ranks(
        self, span: StepRange, names: Sequence[str], columns: Sequence[str]
    ) -> Iterator[pa.Table]:
        """Use the `merged` table for attempts that have one, since it has far fewer rows."""
        patterns = _patterns_for(names, self.names)
        attempts, digested = self._attempts
        for attempt in attempts if span.attempt is None else [span.attempt]:
            table, ranks = ("merged", 1) if attempt in digested else ("stats", self.world)
            own = span._replace(attempt=attempt)
            if names:
                yield from read_in_chunks(
                    self.run, table, own, ranks * len(names), columns, patterns
                )

    @functools.cached_property
    def _attempts(self) -> tuple[list[int], list[int]]:
        """All attempts, and those that have rows in the `merged` table."""
        tables = (self.run.table(name, ["attempt"]) for name in ("events", "merged"))
        every, digested = (pc.unique(table["attempt"]).to_pylist() for table in tables)
        return every, digested

    def _by_entry(self, by_name: dict[str, int]) -> Array:
        """An array that is indexed by entry. The catalog lacks those of other roles."""
        entries = column(self.catalog, "entry")
        places = np.full(entries.max(initial=-1) + 1, -1)
        places[entries] = [by_name.get(name, -1) for name in self.catalog["name"].to_pylist()]
        return places


def _bins(span: StepRange, columns: int, rows: int) -> Bins:
    return Bins(span.first, span.last, max(min(columns, MAX_CELLS // max(rows, 1)), 1))


def _patterns_for(names: Sequence[str], known: Sequence[str]) -> list[str]:
    """Glob patterns for the names: one for each whole collection, which is faster to match."""
    prefixes = tuple({name.partition("/")[0] + "/" for name in names})
    if {name for name in known if name.startswith(prefixes)} == set(names):
        return [f"{glob.escape(prefix)}*" for prefix in prefixes]
    return [glob.escape(name) for name in names]


def _columns_of(statistic: str) -> list[str]:
    return ["nan_count", "inf_count", *_COLUMNS.get(statistic, [statistic])]


def _statistic(rows: pa.Table, statistic: str) -> Array:
    """The statistic of each row: NaN if the tensor has a non-finite value, 0 if it is empty."""
    first, *divisor = (column(rows, name) for name in _COLUMNS.get(statistic, [statistic]))
    values = first / np.maximum(divisor[0], 1) if divisor else np.nan_to_num(first)
    is_non_finite = (column(rows, "nan_count") > 0) | (column(rows, "inf_count") > 0)
    return np.where(is_non_finite, np.nan, values)
