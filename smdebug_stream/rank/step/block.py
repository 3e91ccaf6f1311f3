"""The buffer in which a rank collects the tensor statistics of one step.

Each measurement of a tensor takes the next *slot*, which is a row of statistics. The slot is
labelled with the tensor's *entry*, which is its index in the rank's catalog. `StepBlock.finish`
turns the slots into one row for each entry.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from ...events import rows as R
from ...events.catalog import TensorInfo
from ...events.rows import Array
from ...events.signals import Signals
from ...protocol.capture import COLLECTIONS
from ..kernels import best_reducer, reducer
from .budget import StepCost

MAX_ROWS = 250_000
"""A step with more records than this keeps the first ones, and drops the rest."""
DISCARD = -1
"""The entry of a row that is used in finishing the block, and not sent."""
USUAL_ROWS = 64
MIN_ROWS = 16
BlockKey = tuple[str, int, int]
"""What identifies a block: its mode, step and batch."""


class NotRecordable(Exception):
    """Raised when something can't be recorded, through no error of ours. The summary shows it."""


class PendingRows(Protocol):
    """Statistics that a device is still computing, to be filled into a block's rows later."""

    def ready(self) -> bool: ...

    def fill(self, rows: Array) -> None: ...


class TensorCopy(NamedTuple):
    """A private copy of a tensor. `export` makes it a NumPy array without loss, on any thread."""

    export: Callable[[], Array]
    dtype: str
    nbytes: int
    ready: Callable[[], bool] | None = None
    """For a copy from a device: tells whether `export` would return without waiting."""


def wrap_array(value: Array) -> TensorCopy:
    """Wrap an array that nothing else will change, without copying it."""
    return TensorCopy(lambda: value, value.dtype.name, value.nbytes)


def have_arrived(copies: Mapping[str, TensorCopy]) -> bool:
    """Whether all copies are on the host. Waiting for a hung device would stop the heartbeats."""
    return all(copy.ready is None or copy.ready() for copy in copies.values())


class ImplicitZeros:
    """Adds a sparse tensor's implicit zeros to the statistics of its stored values."""

    def __init__(self, slot: int, count: int) -> None:
        self._slot = slot
        self._count = count

    def ready(self) -> bool:
        return True

    def fill(self, rows: Array) -> None:
        zeros = np.zeros(R.WIDTH)
        zeros[R.COUNT] = zeros[R.ZEROS] = self._count
        both = np.stack([rows[self._slot], zeros])
        rows[self._slot] = R.pool(both, np.zeros(1, int))[0]


class StepBlock:
    """All that is recorded in one training step or inference batch, until it is published."""

    def __init__(
        self,
        mode: str,
        step: int,
        batch: int,
        collections: frozenset[str],
        capacity: int = USUAL_ROWS,
    ) -> None:
        self.mode = mode
        self.step = step
        self.batch = batch
        self.collections = collections
        """The collections, such as "weights", that are recorded in this block."""
        self.serial = 0
        """Its number in one sequence of the blocks of all modes: see `StepCounter`."""
        self.rows = np.zeros((max(capacity, MIN_ROWS), R.WIDTH))
        self.entries: list[int] = []
        """The catalog entry of each slot."""
        self.samples = 0
        self.wanted: Callable[[str], bool] | None = None
        """Says which tensors belong in `full`, if any do."""
        self.full: dict[str, TensorCopy] = {}
        self.batch_copy: dict[str, TensorCopy] = {}
        """The inputs, in case an alert wants them."""
        self.pending: list[PendingRows] = []
        self.early: list[PendingRows] = []
        """Those of `pending` that the training thread wants before the step ends."""
        self.awaited: list[int] = []
        """Slots that `pending` is to fill. One that stays empty, after an error, is not sent."""
        self.superseding: list[int] = []
        """Slots that replace an earlier slot of the same entry. Other repeats are merged."""
        self.loss: list[int] = []
        """Slots of single values whose sum is the loss."""
        self.loss_named = False
        """Whether the user has saved the loss, so that the adapter must not."""
        self.scaled: dict[int, list[int]] = {}
        """Slots to divide, by the slot that holds their loss scale."""
        self.skipped = False
        """Whether a loss scaler left out the update."""
        self.skipped_if: list[int] = []
        """Slots that are not zero if the update was skipped."""
        self.signals: dict[str, Any] = {}
        """The fields of `Signals` that the adapter knows."""
        self.derived: list[Callable[[Array, dict[str, Any]], None]] = []
        """Functions that each compute more `signals` from the finished rows."""
        self.account = StepCost()
        self.extra: Any = None
        """Any state that the adapter wants to keep with this block."""
        self._copies: dict[int, int] = {}
        """Maps a slot to the earlier slot whose statistics it repeats."""
        self._measure = best_reducer()

    @property
    def where(self) -> BlockKey:
        return self.mode, self.step, self.batch

    @property
    def index(self) -> int:
        """The number that `capture.every` applies to: the step, or in inference the batch."""
        return self.step if self.mode == "train" else self.batch

    def slot(self, entry: int) -> int:
        """Take the next row for this entry, and return its index."""
        slot = len(self.entries)
        if slot == len(self.rows):
            self._grow()
        self.entries.append(entry)
        return slot

    def slots(self, entries: Sequence[int]) -> range:
        first = len(self.entries)
        while first + len(entries) > len(self.rows):
            self._grow()
        self.entries += entries
        return range(first, len(self.entries))

    def _grow(self) -> None:
        if len(self.rows) >= MAX_ROWS:
            raise NotRecordable("A step had too many records, and its later ones were left out.")
        self.rows = np.concatenate([self.rows, np.zeros_like(self.rows)])

    def awaited_slot(self, entry: int) -> int:
        """Reserve a slot that a device will fill. The tensor must have at least one value."""
        slot = self.slot(entry)
        self.awaited.append(slot)
        return slot

    def add(self, entry: int, address: int, count: int, kind: int, hashed: bool = False) -> int:
        """Measure `count` cells of host memory, and return their slot. See `reducer.Reducer`."""
        slot = len(self.entries)  # `slot`, inlined since this runs for every layer
        if slot == len(self.rows):
            self._grow()
        self.entries.append(entry)
        if count:
            self._measure(address, count, kind, hashed, self.rows, slot)
        else:
            self.rows[slot, R.MIN : R.STD + 1] = np.nan
        return slot

    def add_all(
        self, entries: Sequence[int], cells: Iterable[tuple[int, int, int]], hashed: bool
    ) -> range:
        """Like `add`, given each tensor's address, count and kind. None of them is empty."""
        slots = self.slots(entries)
        measure, rows = self._measure, self.rows
        for slot, (address, count, kind) in zip(slots, cells, strict=True):
            measure(address, count, kind, hashed, rows, slot)
        return slots

    def add_array(self, entry: int, array: Array, hashed: bool = False) -> int:
        cells, kind = reducer.widen(array)
        return self.add(entry, cells.ctypes.data, cells.size, kind, hashed)

    def add_same(self, entry: int, source: int) -> int:
        """Record a tensor whose statistics are already in the slot `source`."""
        slot = self.slot(entry)
        self._copies[slot] = source
        return slot

    def add_all_same(self, entries: Sequence[int], sources: Sequence[int]) -> range:
        slots = self.slots(entries)
        self._copies.update(zip(slots, sources, strict=True))
        return slots

    def has_non_finite_since(self, first: int) -> bool:
        """Whether any slot from `first` on has a NaN or an infinity."""
        if first == len(self.entries) - 1 and first not in self._copies:  # a layer's one output
            return bool(self.rows.item(first, R.NANS) or self.rows.item(first, R.INFS))
        return self.has_non_finite(range(first, len(self.entries)))

    def has_non_finite(self, slots: Iterable[int]) -> bool:
        """Whether any of these slots has a NaN or an infinity, not counting unfilled ones."""
        item = self.rows.item
        for slot in slots:
            source = self._copies.get(slot, slot)
            if item(source, R.NANS) or item(source, R.INFS):
                return True
        return False

    def began_with_nans(self, catalog: Sequence[TensorInfo]) -> bool:
        """Whether a weight or an input had NaNs, in which case this step's code is not to blame."""
        slots = np.flatnonzero(self.rows[: len(self.entries), R.NANS])
        entries = (self.entries[slot] for slot in slots if self.entries[slot] != DISCARD)
        return any(catalog[entry].name.startswith(("weights/", "inputs/")) for entry in entries)

    def count(self, signal: str) -> None:
        self.signals[signal] = self.signals.get(signal, 0) + 1

    def drop_loss(self) -> None:
        for slot in self.loss:
            self.entries[slot] = DISCARD
        self.loss.clear()

    def ready(self) -> bool:
        """Whether all devices have delivered, so that `finish` would not wait."""
        has_rows = all(pending.ready() for pending in self.pending)
        return has_rows and have_arrived(self.batch_copy) and self.account.ready()

    def take_early_rows(self) -> bool:
        """Fill in the rows of `early` if they have all arrived, and say whether they have."""
        if not all(pending.ready() for pending in reversed(self.early)):
            return False
        for pending in self.early:
            pending.fill(self.rows)
            self.pending.remove(pending)
        self.early.clear()
        return True

    def finish(self) -> tuple[Array, bool]:
        """One row per tensor in the order of execution, and whether the update was skipped."""
        rows = self.rows[: len(self.entries)]
        for pending in self.pending:
            pending.fill(rows)
        if self._copies:
            rows[list(self._copies)] = rows.take(list(self._copies.values()), 0)
        entries = self.entries.copy()  # a list: with cold caches, each call of NumPy costs much
        if self.awaited and not rows[self.awaited, R.COUNT].all():
            for slot in self._unread(rows):
                entries[slot] = DISCARD
        for scale, slots in self.scaled.items():
            if rows[scale, R.MEAN] > 0:
                with np.errstate(all="ignore"):
                    rows[slots, R.MIN : R.L2 + 1] /= rows[scale, R.MEAN]
        if len(self.loss) > 1:
            _add_up(rows, self.loss)
            for slot in self.loss[1:]:
                entries[slot] = DISCARD
        if len(set(map(entries.__getitem__, self.superseding))) < len(self.superseding):
            _supersede(rows, entries, self.superseding)
        rows[:, R.ENTRY] = entries
        skipped = self.skipped or any(rows[slot, R.L1] > 0 for slot in self.skipped_if)
        sent = [slot for slot, entry in enumerate(entries) if entry != DISCARD]
        return R.merge_repeats(rows.take(sent, 0)), skipped

    def finish_signals(self) -> Signals:
        """Build the step's `Signals`. Call it after `finish`."""
        for derive in self.derived:
            derive(self.rows, self.signals)
        self.signals["weights_every"] = self.account.weights.every
        for slot in self.scaled:
            if 0 < self.rows[slot, R.MEAN] < np.inf:
                self.signals["loss_scale"] = float(self.rows[slot, R.MEAN])
        return Signals(**self.signals)

    def _unread(self, rows: Array) -> list[int]:
        """The slots that no device has filled, and those that would be wrong without them."""
        unread = {slot for slot in self.awaited if not rows[slot, R.COUNT]}
        unread.update(copy for copy, source in self._copies.items() if source in unread)
        for scale in unread & self.scaled.keys():
            unread.update(self.scaled[scale])
        if not unread.isdisjoint(self.loss):
            unread.update(self.loss)
        return list(unread)


def _add_up(rows: Array, slots: list[int]) -> None:
    """Put the sum of these single values in the first of their slots."""
    parts = rows[slots]
    values = np.where(parts[:, R.INFS] > 0, np.inf, parts[:, R.MEAN])
    values = np.where(parts[:, R.NANS] > 0, np.nan, values)
    with np.errstate(all="ignore"):
        total = values.sum(keepdims=True)
        best_reducer()(total.ctypes.data, 1, reducer.FLOAT64, False, rows, slots[0])


def _supersede(rows: Array, entries: list[int], slots: list[int]) -> None:
    """Of these slots, keep only the last one of each entry.

    If an earlier one was not finite, the last takes that one's position, since the order of the
    rows shows where a NaN began.
    """
    broken = rows[:, R.NANS] + rows[:, R.INFS] > 0
    places: dict[int, int] = {}
    for slot in slots:
        entry = entries[slot]
        earlier = places.get(entry)
        if earlier is not None and broken[earlier]:
            rows[earlier] = rows[slot]
            entries[slot] = DISCARD
            continue
        if earlier is not None:
            entries[earlier] = DISCARD
        places[entry] = slot


class BetweenSteps:
    """Collects the values that the user saves while no step is open.

    Before the first step they belong to it. Later they are sent as a follow-up to the step that
    ended last. A name that is saved again for the same step goes under the next `batch` number, so
    that no row is stored twice.
    """

    def __init__(self) -> None:
        self.block: StepBlock | None = None
        """The block that is being filled. The recorder takes it, and sets this to None."""
        self.last_step: StepBlock | None = None
        """The training step that ended last."""
        self._batch = 0
        self._saved: set[int] | None = None
        """The entries that this batch has. Computed on demand, since most steps never need it."""

    def step_ended(self, block: StepBlock) -> None:
        self.last_step = block
        self._batch = 0
        self._saved = None

    def block_for(self, entry: int, flush: Callable[[], None]) -> StepBlock:
        """The block for this entry. `flush` must take the present block, if a new one is needed."""
        last = self.last_step
        if self._saved is None:
            self._saved = set(last.entries if last else ())
        if last and entry in self._saved:
            flush()
            self._batch += 1
            self._saved = set()
        self._saved.add(entry)
        if self.block is None:
            step = last.step if last else 0
            self.block = StepBlock("train", step, self._batch, frozenset(COLLECTIONS))
        return self.block
