"""Reads a run's numbers into grids: by rank and step, or by tensor and step."""

from __future__ import annotations

import glob
from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...events.ranks import from_label
from ...events.records import PHASES
from ...events.rows import Array
from ...store.run import Run
from .binning import Bins, Grid, StepRange, column, in_pieces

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
"""What there is of each rank."""
UNITS = dict.fromkeys(("work", *PHASES), "ms") | {"memory": "MB", "device_memory": "MB"}
MAX_CELLS = 2_000_000
_COLUMNS = {"abs_mean": ["l1", "count"], "zeros": ["zero_count", "count"]}


class Readings:
    """Of one run, with so many ranks."""

    def __init__(self, run: Run, world: int) -> None:
        self.run = run
        self.world = max(world, 1)

    @cached_property
    def catalog(self) -> pa.Table:
        return self.run.table("catalog", ["entry", "name", "replicas"]).sort_by("entry")

    @cached_property
    def names(self) -> list[str]:
        """In the order in which they were first recorded, which is that of execution."""
        return list(dict.fromkeys(self.catalog["name"].to_pylist()))

    @cached_property
    def collections(self) -> list[str]:
        return list(dict.fromkeys(name.partition("/")[0] for name in self.names if "/" in name))

    def names_in(self, collection: str) -> list[str]:
        return [name for name in self.names if name.startswith(f"{collection}/")]

    def by_tensor(
        self, span: StepRange, names: Sequence[str], statistic: str, columns: int
    ) -> Grid:
        """Over all ranks."""
        grid = Grid(len(names), _bins(span, columns, len(names)))
        row_of_entry = self._by_entry({name: row for row, name in enumerate(names)})
        for rows in self._over_ranks(span, names, ["entry", *_columns_of(statistic)]):
            own = row_of_entry[column(rows, "entry")]
            grid.add(own, column(rows, "step"), _statistic(rows, statistic))
        return grid

    def tensor_by_rank(
        self, span: StepRange, name: str, statistic: str, columns: int, row_of_rank: Array
    ) -> Grid:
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
        for piece in in_pieces(self.run, table, span, self.world, ["rank", *added]):
            rows = piece.drop_null()
            values = np.sum([column(rows, name) for name in added], axis=0) * factor
            grid.add(column(rows, "rank"), column(rows, "step"), values)
        return grid

    def values_of(self, span: StepRange, name: str, statistic: str) -> Iterator[tuple[Array, ...]]:
        """Ranks, steps and values, some steps at a time."""
        columns = ["rank", *_columns_of(statistic)]
        for rows in in_pieces(self.run, "stats", span, self.world, columns, glob.escape(name)):
            yield column(rows, "rank"), column(rows, "step"), _statistic(rows, statistic)

    def gradient_norms(self, span: StepRange) -> Iterator[tuple[Array, Array]]:
        """Steps of one attempt, and the whole model's norm at each. Replicas count once."""
        names = self.names_in("gradients")
        is_gradient = self._by_entry(dict.fromkeys(names, 1)) > 0
        labels = self.catalog["replicas"].to_pylist()
        is_replica = np.array([len(from_label(label)) > 1 for label in labels], bool)
        place_of_entry = np.cumsum(is_gradient) - 1
        entries = int(is_gradient.sum())
        for rows in self._over_ranks(span, names, ["entry", *_columns_of("l2")]):
            steps = column(rows, "step")
            first, count = steps.min(), np.ptp(steps) + 1
            cells = (steps - first) * entries + place_of_entry[column(rows, "entry")]
            with np.errstate(all="ignore"):
                squares = np.bincount(cells, _statistic(rows, "l2") ** 2, count * entries)
            copies = np.bincount(cells, minlength=count * entries).reshape(count, entries)
            divisors = np.where(is_replica[is_gradient], np.maximum(copies, 1), 1)
            norms = np.sqrt((squares.reshape(count, entries) / divisors).sum(axis=1))
            seen = np.flatnonzero(copies.any(axis=1))
            yield first + seen, norms[seen]

    def _over_ranks(
        self, span: StepRange, names: Sequence[str], columns: Sequence[str]
    ) -> Iterator[pa.Table]:
        """Attempts that have digests have each tensor merged already, in far fewer rows."""
        patterns = _patterns_for(names, self.names)
        attempts, digested = self._attempts
        for attempt in attempts if span.attempt is None else [span.attempt]:
            table, ranks = ("merged", 1) if attempt in digested else ("stats", self.world)
            own = span._replace(attempt=attempt)
            if names:
                yield from in_pieces(self.run, table, own, ranks * len(names), columns, patterns)

    @cached_property
    def _attempts(self) -> tuple[list[int], list[int]]:
        """All, and those with digests."""
        tables = (self.run.table(name, ["attempt"]) for name in ("events", "merged"))
        every, digested = (pc.unique(table["attempt"]).to_pylist() for table in tables)
        return every, digested

    def _by_entry(self, by_name: dict[str, int]) -> Array:
        return np.array([by_name.get(name, -1) for name in self.catalog["name"].to_pylist()], int)


def _bins(span: StepRange, columns: int, rows: int) -> Bins:
    return Bins(span.first, span.last, max(min(columns, MAX_CELLS // max(rows, 1)), 1))


def _patterns_for(names: Sequence[str], known: Sequence[str]) -> list[str]:
    """One for a whole collection, since each is tried on every name."""
    prefix = names[0].partition("/")[0] + "/" if names else ""
    if {name for name in known if name.startswith(prefix)} == set(names):
        return [f"{glob.escape(prefix)}*"]
    return [glob.escape(name) for name in names]


def _columns_of(statistic: str) -> list[str]:
    return ["nan_count", "inf_count", *_COLUMNS.get(statistic, [statistic])]


def _statistic(rows: pa.Table, statistic: str) -> Array:
    """NaN for a tensor that is not finite throughout, and 0 for an empty one."""
    first, *divisor = (column(rows, name) for name in _COLUMNS.get(statistic, [statistic]))
    values = first / np.maximum(divisor[0], 1) if divisor else np.nan_to_num(first)
    is_broken = (column(rows, "nan_count") > 0) | (column(rows, "inf_count") > 0)
    return np.where(is_broken, np.nan, values)
