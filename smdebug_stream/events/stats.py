"""The statistics of one step as arrays."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple, cast

import numpy as np

from . import rows as R
from .catalog import Catalog, Columns, TensorInfo
from .ranks import from_label
from .rows import Array


class Spread(NamedTuple):
    """One statistic's smallest, largest and mean value over the ranks that have it."""

    min: Array
    max: Array
    mean: Array


class _Statistic:
    """An attribute of `Stats` that gives one cell of every row. Counts are given as integers."""

    def __init__(self, cell: int) -> None:
        self._cell = cell
        self._is_count = cell in R.COUNTS.values()

    def __get__(self, stats: Stats | None, owner: type) -> Array:
        if stats is None:  # looked up on the class, as `help` does
            return cast(Array, self)
        values = stats._values[..., self._cell]
        return values.astype(np.int64) if self._is_count else values


class Stats:
    """Statistics indexed `[rank, tensor]`, in the order of `ranks` and `names`.

    `stats[name]` drops the tensor axis and `across_ranks()` drops the rank axis. Where a rank has
    no such tensor, `present` is false, the counts are 0 and the rest is NaN.
    """

    count = _Statistic(R.COUNT)
    nan_count = _Statistic(R.NANS)
    inf_count = _Statistic(R.INFS)
    zero_count = _Statistic(R.ZEROS)
    min = _Statistic(R.MIN)
    max = _Statistic(R.MAX)
    mean = _Statistic(R.MEAN)
    std = _Statistic(R.STD)
    l1 = _Statistic(R.L1)
    l2 = _Statistic(R.L2)

    def __init__(
        self, values: Array, order: Array, ranks: Array | None, columns: Columns, catalog: Catalog
    ) -> None:
        self._values = values
        self._columns = columns
        self._catalog = catalog
        self._ranks = ranks
        self.order = order
        """Where in its rank's step each tensor was recorded: smaller is earlier."""

    @property
    def names(self) -> Array:
        return self._columns.names

    @property
    def ranks(self) -> Array:
        if self._ranks is None:
            raise ValueError("these statistics are already merged across ranks")
        return self._ranks

    @property
    def present(self) -> Array:
        return self._values[..., R.ENTRY] >= 0

    @property
    def fingerprint(self) -> Array:
        """64 bits that depend on every bit and its position. 0 where there is none."""
        return R.fingerprints(self._values)

    @property
    def non_finite(self) -> Array:
        """Whether there is any NaN or infinity."""
        return (self._values[..., R.NANS] > 0) | (self._values[..., R.INFS] > 0)

    @property
    def abs_mean(self) -> Array:
        with np.errstate(invalid="ignore", divide="ignore"):
            return self.l1 / (self.count - self.nan_count - self.inf_count)

    def select(self, *patterns: str) -> Stats:
        """The tensors that match any of the patterns, such as `"gradients/*"`."""
        chosen, columns = self._columns.select(patterns)
        values = self._values.take(chosen, axis=-2)
        return Stats(values, self.order.take(chosen, axis=-1), self._ranks, columns, self._catalog)

    def __contains__(self, name: str) -> bool:
        return name in self._columns.index

    def __getitem__(self, name: str) -> Stats:
        column = self._column(name)
        return Stats(
            self._values[..., column, :],
            self.order[..., column],
            self._ranks,
            Columns([name]),
            self._catalog,
        )

    def info(self, name: str) -> TensorInfo:
        """A tensor's shape, dtype, layer type and groups, as one of its ranks gave them."""
        return self._catalog.entries[int(self._values[..., self._column(name), R.ENTRY].max())]

    def has(self, field: str, *values: object) -> Array:
        """Where a field of `TensorInfo` equals one of the values: `has("module_type", "ReLU")`."""
        codes, distinct = self._catalog.codes(field)
        is_wanted = np.array([*(value in values for value in distinct), False])  # last: absent
        return is_wanted[codes[self._entries]]

    def replica_groups(self) -> Iterator[tuple[tuple[int, ...], Array]]:
        """Each group of ranks known to hold identical copies, with a mask of those copies."""
        codes, labels = self._catalog.codes("replicas")
        found = codes[self._entries]
        for code in np.flatnonzero(np.bincount(found.ravel() + 1)[1:]):
            if labels[code]:
                yield from_label(labels[code]), found == code

    def across_ranks(self) -> Stats:
        """Each whole tensor's statistics: shards and batches are joined, replicas count once."""
        if not len(self.ranks):
            return Stats(
                np.empty((0, R.WIDTH)), np.empty(0, np.int64), None, self._columns, self._catalog
            )
        merged = R.pool(self._values, np.zeros(1, np.int64), self._shares())[0]
        return Stats(merged, self.order.max(axis=0), None, self._columns, self._catalog)

    def _shares(self) -> Array:
        """How much each rank's tensor counts in the whole one: 1/n for one of n replicas."""
        shares = np.ones(self.order.shape)
        for _, copies in self.replica_groups():
            shares = np.where(copies, 1 / np.maximum(copies.sum(axis=0), 1), shares)
        return shares

    def spread(self, statistic: str = "mean") -> Spread:
        """The smallest, largest and mean value of one statistic over the ranks."""
        known = [*R.COUNTS, *R.MEASURES, "abs_mean"]
        if statistic not in known:
            raise ValueError(
                f"no statistic is called {statistic!r}; choose from {', '.join(known)}"
            )
        values = np.where(self.present, getattr(self, statistic), np.nan).reshape(
            len(self.ranks), *self.order.shape[1:]
        )
        with np.errstate(invalid="ignore"):
            mean = np.nansum(values, axis=0) / (~np.isnan(values)).sum(axis=0)
        return Spread(
            np.fmin.reduce(values, initial=np.nan), np.fmax.reduce(values, initial=np.nan), mean
        )

    @property
    def _entries(self) -> Array:
        return self._values[..., R.ENTRY].astype(np.int64)

    def _column(self, name: str) -> int:
        if name not in self._columns.index:
            import difflib

            near = difflib.get_close_matches(name, list(self.names), n=1)
            raise KeyError(
                f"no tensor is called {name!r} here"
                + (f"; did you mean {near[0]!r}?" if near else "")
            )
        return self._columns.index[name]

    def __repr__(self) -> str:
        ranks = "merged across ranks" if self._ranks is None else f"on {len(self._ranks)} ranks"
        return f"<Stats of {len(self.names)} tensors {ranks}>"


def norms_across_ranks(stats: Stats) -> Array:
    """The same as `stats.across_ranks().l2`, at a fraction of its cost."""
    return np.asarray(np.hypot.reduce(np.fmax(stats.l2, 0) * np.sqrt(stats._shares())))


def pivot(rows: Array, counts: Array, ranks: Array, catalog: Catalog) -> Stats:
    """Arrange a step's rows by rank and tensor. Each rank has the next `counts` of the rows."""
    codes_by_entry, _ = catalog.codes("name")
    names = codes_by_entry[rows[:, R.ENTRY].astype(np.int64)]
    width = int(counts[0]) if len(counts) else 0
    if (counts == width).all() and (names.reshape(len(ranks), width) == names[:width]).all():
        # All ranks recorded the same tensors in the same order, so nothing need be copied.
        values = rows.reshape(len(ranks), width, R.WIDTH)
        order = np.broadcast_to(np.arange(width), values.shape[:2])
        return Stats(values, order, ranks, catalog.columns(names[:width]), catalog)

    distinct, first_row, name_of_row = np.unique(names, return_index=True, return_inverse=True)
    by_appearance = np.argsort(first_row)
    column_of_row = np.argsort(by_appearance)[name_of_row]
    rank_of_row = np.repeat(np.arange(len(ranks)), counts)
    values = np.tile(R.ABSENT, (len(ranks), len(distinct), 1))
    values[rank_of_row, column_of_row] = rows

    first_row_of_rank = np.cumsum(counts) - counts
    order = np.full(values.shape[:2], -1)
    order[rank_of_row, column_of_row] = np.arange(len(rows)) - first_row_of_rank[rank_of_row]
    return Stats(values, order, ranks, catalog.columns(distinct[by_appearance]), catalog)
