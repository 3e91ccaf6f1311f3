"""Reads many training steps at once as arrays, which is far faster than a `Step` at a time."""

from __future__ import annotations

import numpy as np
import pyarrow as pa

from ..events import rows as R
from ..events.catalog import matches
from ..events.records import Report, StepKey, StepRecord
from ..events.rows import Array
from ..events.stats import Stats
from ..events.step import Step
from .arrow.from_tables import ROW_COLUMNS, to_rows
from .attempts import AttemptRange
from .files import filters
from .run import scan
from .snapshot import Snapshot


def step_numbers(snapshot: Snapshot, attempt: AttemptRange) -> Array:
    """The attempt's stored training steps in order, as the joined history numbers them."""
    steps = _read(snapshot, "steps", [], attempt.attempt, attempt.steps)
    return np.asarray(np.unique(steps["step"].to_numpy()) + attempt.shift)


class StepBatch:
    """The statistics of some training steps of one attempt.

    As in `Run.steps`, a step includes the rows that came late or were saved after it had ended.
    """

    def __init__(self, snapshot: Snapshot, attempt: AttemptRange, numbers: Array) -> None:
        """`numbers` is a sorted selection from the attempt's `step_numbers`."""
        self._catalog = snapshot.catalog
        self._attempt, self._role = attempt.attempt, snapshot.role or ""
        self._numbers = numbers
        stored = numbers - attempt.shift

        def read(name: str, *columns: str) -> tuple[pa.Table, Array, Array]:
            """Some columns of a table, and for each row its rank and the index of its step."""
            span = range(int(stored[0]), int(stored[-1]) + 1)
            table = _read(snapshot, name, ["rank", *columns], attempt.attempt, span)
            is_wanted = np.isin(table["step"].to_numpy(), stored)
            table = table if is_wanted.all() else table.filter(is_wanted)
            return table, table["rank"].to_numpy(), stored.searchsorted(table["step"].to_numpy())

        reports, report_ranks, report_steps = read("steps", "world", "position")
        rows, ranks, steps = read("stats", *ROW_COLUMNS, "order", "position")
        signals, _, signal_steps = read("signals", "unfinished")

        # A rank's later parts come first, but all that was saved after the step's end comes last.
        positions = rows["position"].to_numpy()
        is_after_end = ~np.isin(positions, reports["position"].to_numpy())
        order = np.lexsort((rows["order"].to_numpy(), -positions, is_after_end, ranks, steps))
        self._ranks = np.union1d(report_ranks, ranks).astype(np.int64)
        self._rows = to_rows(rows, order)
        self._rank_of_row = self._ranks.searchsorted(ranks[order])
        self._step_of_row = steps[order]

        self._has_rank = np.zeros((len(self._ranks), len(numbers)), bool)
        self._has_rank[self._ranks.searchsorted(report_ranks), report_steps] = True
        self._has_rank[self._rank_of_row, self._step_of_row] = True
        raised = signals["unfinished"].fill_null(False).to_numpy()
        ranks_that_raised = np.bincount(signal_steps[raised], minlength=len(numbers))
        self.is_unfinished: Array = ranks_that_raised >= self._has_rank.sum(axis=0)
        """For each step, whether all of its ranks raised an exception in it."""
        self.world_sizes = np.zeros(len(numbers), np.int64)
        self.world_sizes[report_steps] = reports["world"].to_numpy()

        names = self._catalog.codes("name")[0][self._rows[:, R.ENTRY].astype(np.int64)]
        distinct, column_of_row = np.unique(names, return_inverse=True)
        values = np.tile(R.ABSENT, (*self._has_rank.shape, len(distinct), 1))
        values[self._rank_of_row, self._step_of_row, column_of_row] = self._rows
        no_order = np.broadcast_to(0, values.shape[:-1])
        columns = self._catalog.columns(distinct)
        self.stats = Stats(values, no_order, self._ranks, columns, self._catalog)
        """Indexed `[rank, step, tensor]`. The order of execution is only in each `step`."""
        self._values = values

    def structure(self, pattern: str) -> Array:
        """For each step, a row of all that it holds of these tensors, other than their values.

        That is its world size, which ranks it has, and each tensor's description and size.
        """
        chosen = np.flatnonzero([matches(name, [pattern]) for name in self.stats.names])
        described = self._values[..., [R.ENTRY, R.COUNT]].take(chosen, axis=2)
        by_step = described.swapaxes(0, 1).reshape(len(self._numbers), -1)
        return np.column_stack([self.world_sizes, self._has_rank.T, by_step])

    def step(self, index: int) -> Step:
        """One of the steps, with its statistics but no timings."""
        rows = slice(*self._step_of_row.searchsorted([index, index + 1]))
        has_rank = self._has_rank[:, index]
        record = StepRecord(
            key=StepKey(self._attempt, "train", int(self._numbers[index]), 0, self._role),
            time=0.0,
            world=int(self.world_sizes[index]),
            reports=[Report(rank) for rank in self._ranks[has_rank].tolist()],
            counts=np.bincount(self._rank_of_row[rows], minlength=len(has_rank))[has_rank],
            rows=self._rows[rows],
        )
        return Step(record, self._catalog)


def _read(
    snapshot: Snapshot, name: str, columns: list[str], attempt: int, steps: range
) -> pa.Table:
    """Read `step` and more columns of a table, for some of an attempt's training steps."""
    where = {"mode": filters.one_of(["train"]), "attempt": filters.among([attempt])}
    return scan(snapshot, name, ["step", *columns], where, steps)
