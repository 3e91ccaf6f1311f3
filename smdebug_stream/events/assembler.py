"""Turns a run's records into what rules and subscribers see. Live and replay share it."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from . import rows as R
from .catalog import Catalog, TensorInfo
from .digest import Digested
from .records import (
    Alert,
    CatalogRecord,
    DigestRecord,
    Event,
    Metric,
    Record,
    StepKey,
    StepRecord,
    TensorChunk,
)
from .step import Step
from .tensors import join

MAX_HELD_BYTES = 256 << 20
"""The limit on full tensors that wait for their step. Any more are stored, but miss the rules."""


class Assembler:
    """Makes `Step`s from a run's records, which it must be fed in order.

    It keeps the catalog of tensors, and holds the chunks of full tensors until their step comes.
    """

    def __init__(self, catalog: Iterable[TensorInfo] = (), only: tuple[str, ...] = ()) -> None:
        self.catalog = Catalog(catalog)
        self._only = only
        self._held: dict[StepKey, dict[tuple[str, int], list[TensorChunk]]] = {}
        self._held_bytes = 0
        self._released: tuple[StepKey | None, dict[tuple[str, int], R.Array]] = None, {}
        """The last digest's full tensors. In a replay, its whole step may follow and need them."""

    @property
    def holds_tensors(self) -> bool:
        return bool(self._held)

    def feed(self, record: Record) -> Step | Event | Alert | Metric | None:
        if isinstance(record, CatalogRecord):
            for entry in record.entries:
                self.catalog.intern(entry)
        elif isinstance(record, TensorChunk):
            self._hold(record)
        elif isinstance(record, DigestRecord):
            self._released = record.key, self._release(record.key)
            return Digested(record, self.catalog, self._released[1])
        elif not isinstance(record, StepRecord):
            return record
        elif record.part == "main":
            key, released = self._released
            tensors = released if key == record.key else self._release(record.key)
            return Step(record, self.catalog, tensors, self._only)
        elif record.part == "follow":
            return self._scalars(record)
        return None

    def _hold(self, chunk: TensorChunk) -> None:
        is_evidence = bool(chunk.alert)
        if is_evidence or self._held_bytes + len(chunk.data) > MAX_HELD_BYTES:
            return
        of_its_step = self._held.setdefault(chunk.key, {})
        of_its_step.setdefault((chunk.tensor, chunk.rank), []).append(chunk)
        self._held_bytes += len(chunk.data)

    def _release(self, key: StepKey) -> dict[tuple[str, int], R.Array]:
        """Take a step's full tensors. Those of earlier steps came too late, and are dropped."""
        joined = {name: join(chunks) for name, chunks in self._held.get(key, {}).items()}
        for held in list(self._held):
            is_earlier = (held.attempt, held.step) < (key.attempt, key.step)
            if held == key or (is_earlier and held.role == key.role):
                for chunks in self._held.pop(held).values():
                    self._held_bytes -= sum(len(chunk.data) for chunk in chunks)
        return {name: value for name, value in joined.items() if value is not None}

    def _scalars(self, record: StepRecord) -> Event:
        non_finite = record.rows[:, R.NANS] + record.rows[:, R.INFS] > 0
        means = np.where(non_finite, np.nan, record.rows[:, R.MEAN])
        names = [self.catalog.entries[int(entry)].name for entry in record.rows[:, R.ENTRY]]
        return Event(
            kind="scalars",
            time=record.time,
            attempt=record.key.attempt,
            role=record.key.role,
            rank=record.reports[0].rank,
            step=record.key.step,
            data=dict(zip(names, means.tolist(), strict=True)),
        )
