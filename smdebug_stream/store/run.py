"""Reads a stored run, finished or still growing."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import glob
import itertools
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import TypeVar

import pyarrow as pa
import pyarrow.compute as pc

from ..errors import Error
from ..events import tensors
from ..events.catalog import matches
from ..events.records import (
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
from ..events.roles import main_role
from ..events.rows import Array
from ..events.step import Step, is_unfinished, join_parts
from . import attempts, log_files, thinned
from .arrow import from_tables, to_tables
from .arrow.schemas import SCHEMAS, STEP_TABLES
from .files import filters, layout
from .files.damage import Damage
from .files.filters import Filter
from .files.storage import storage_at
from .manifest import read_manifest
from .snapshot import SHARD_TABLES, Snapshot
from .thinned import Thinned

_KINDS: dict[str, list[type]] = {
    **dict.fromkeys(STEP_TABLES, [StepRecord]),
    "merged": [DigestRecord],
    "digests": [DigestRecord],
    "catalog": [CatalogRecord],
    "events": [Event, StepRecord],
    "alerts": [Alert],
    "metrics": [Metric],
    "tensors": [TensorChunk],
    "spans": [Event, StepRecord],
    "system": [Event],
}
"""The kinds of record in the log that give each table rows."""
_PLACEHOLDERS = ("follow", "spans", "system")
"""Events whose content is in other tables."""
Steps = int | range | None
_Run = TypeVar("_Run", bound="Run")


def open_run(location: str | os.PathLike[str]) -> Run:
    """Open the run in a folder or under an `s3://` prefix."""
    return Run(location)


class Run:
    """A stored run: its steps, alerts, events and tensors. Each call reads it as it is then.

    A damaged file is left out, with a warning that names it.
    """

    role: str | None = None
    """Set by `of_role`."""

    def __init__(self, location: str | os.PathLike[str]) -> None:
        try:
            self._storage = storage_at(location)
            read_manifest(self._storage)
        except OSError as error:
            raise Error(f"can't read {location}: {error.strerror or error}") from None
        self.location = self._storage.location

    @property
    def finished(self) -> bool:
        return bool(read_manifest(self._storage).get("finished"))

    def roles(self) -> list[str]:
        """The roles that train, the main one first. It is empty in a job with one role."""
        roles = self._snapshot().catalog.roles()
        main = main_role(roles)
        return sorted(roles, key=lambda role: role != main) if any(roles) else []

    def of_role(self: _Run, role: str | None = None) -> _Run:
        """The run with only one role's steps, tensors and ranks' events. It has all alerts.

        By default that is the role that it has already, or else the main one.
        """
        roles = self.roles()
        if role and role not in roles:
            known = f"its roles are {', '.join(roles)}" if roles else "it has only one"
            raise Error(f"{self.location} has no role {role!r} that trains; {known}")
        if not roles or (self.role is not None and role in (None, self.role)):
            return self
        view = copy.copy(self)
        view.role = role if role in roles else roles[0]
        return view

    def thinned(self) -> list[Thinned]:
        """The stretches of steps that have lost detail to `--keep-size` or to a nearly full disk.

        A live run may be thinned at any time, so ask after reading.
        """
        data = log_files.locate_state(self._storage, self._damage()).data
        with contextlib.suppress(ValueError):  # any other read reports a damaged state
            return thinned.in_state(layout.parse_json(data or b"{}"))
        return []

    def tensor_names(self, *patterns: str) -> list[str]:
        seen = set(self.table("catalog", ["name"])["name"].to_pylist())
        return sorted(name for name in seen if not patterns or matches(name, patterns))

    def table(
        self,
        name: str,
        columns: Sequence[str] | None = None,
        *,
        tensors: str | Sequence[str] | None = None,
        steps: Steps = None,
    ) -> pa.Table:
        """One of the run's tables.

        Only the files and batches that hold the tensors and steps are read.
        """
        if name not in SCHEMAS:
            raise ValueError(f"no table is called {name!r}; choose from {', '.join(SCHEMAS)}")
        where: Filter = {}
        if tensors is not None:
            where["tensor"] = filters.matching([tensors] if isinstance(tensors, str) else tensors)
        known = SCHEMAS[name].names
        for column in (*(() if steps is None else ["step"]), *where, *(columns or ())):
            if column not in known:
                raise ValueError(
                    f"the table {name} has no column {column!r}; it has {', '.join(known)}"
                )
        snapshot = self._snapshot()
        if tensors is not None and "entry" in known:  # numbers are far quicker to read than names
            where["entry"] = filters.entries(snapshot.catalog, where.pop("tensor"))
        return scan(snapshot, name, columns, where, _as_range(steps))

    def steps(
        self,
        mode: str | None = "train",
        steps: Steps = None,
        *,
        attempt: int | None = None,
        unfinished: bool = False,
    ) -> Iterator[Step]:
        """The steps in order, each with what came late or was saved after it.

        `mode=None` gives all modes. `unfinished` adds a step in which the job raised an exception.
        """
        found = self._steps(mode, steps, attempt)
        return (step for step in found if unfinished or not is_unfinished(step))

    def history(self) -> Iterator[Step]:
        """The training steps that led to the last weights, numbered as if nothing had restarted."""
        own = self.of_role()
        for attempt, steps, shift, _ in attempts.join_attempts(own.table):
            for step in own.steps(steps=steps, attempt=attempt):
                yield step.renumbered(step.step + shift) if shift else step

    def _steps(self, mode: str | None, steps: Steps, attempt: int | None) -> Iterator[Step]:
        snapshot = self._snapshot()
        wanted = _as_range(steps)

        def is_wanted(key: StepKey) -> bool:
            in_range = wanted is None or key.step in wanted
            return in_range and mode in (None, key.mode) and attempt in (None, key.attempt)

        def parts() -> Iterator[StepRecord]:
            for _, record in snapshot.records(steps=wanted, names=(*STEP_TABLES, "events")):
                if isinstance(record, StepRecord) and is_wanted(record.key):
                    yield record

        # A step's later parts may be anywhere after it, so a first pass gathers them. Their rows
        # are copied, or each would keep its whole file in memory.
        later: dict[StepKey, list[StepRecord]] = defaultdict(list)
        if _has_later_parts(snapshot, wanted):
            for record in parts():
                if record.part != "main":
                    later[record.key].append(dataclasses.replace(record, rows=record.rows.copy()))
        for record in parts():
            if record.part == "main":
                yield Step(join_parts([record, *later.pop(record.key, ())]), snapshot.catalog)
        # What is left are steps for which no rank was in time.
        for key in sorted(later, key=lambda key: key.order):
            if any(record.part == "late" for record in later[key]):
                yield Step(join_parts(later[key]), snapshot.catalog)

    def alerts(self) -> list[Alert]:
        """The run's alerts, oldest first."""
        return [
            Alert.from_dict(row) for _, row in to_tables.iter_rows("alerts", self.table("alerts"))
        ]

    def metrics(self) -> list[Metric]:
        return [Metric(**row) for _, row in to_tables.iter_rows("metrics", self.table("metrics"))]

    def events(self, *kinds: str) -> list[Event]:
        """The events of these kinds, or all. Spans and system samples have tables of their own."""
        table = self.table("events")
        if kinds:
            chosen = pc.is_in(table["kind"], pa.array(kinds))
        else:
            chosen = pc.invert(pc.is_in(table["kind"], pa.array(_PLACEHOLDERS)))
        if self.role is not None:  # the job's own events have no role
            chosen = pc.and_(
                chosen, pc.or_(pc.equal(table["role"], self.role), table["rank"].is_null())
            )
        return [Event(**row) for _, row in to_tables.iter_rows("events", table.filter(chosen))]

    def tensor(
        self,
        name: str,
        step: int,
        *,
        rank: int = 0,
        mode: str = "train",
        batch: int = 0,
        attempt: int | None = None,
    ) -> Array:
        """A tensor that was saved in full, by default in its latest attempt.

        bfloat16 comes back as float32.
        """
        saved = _chunks(self.table("tensors", tensors=glob.escape(name), steps=step))
        role = main_role(key.role for _, _, key in saved)
        by_attempt = {
            key.attempt: chunks
            for (tensor, owner, key), chunks in saved.items()
            if (tensor, owner, key.mode, key.batch, key.role) == (name, rank, mode, batch, role)
        }
        chunks = by_attempt.get(max(by_attempt, default=0) if attempt is None else attempt)
        value = tensors.join(chunks) if chunks else None
        if value is None:
            problem = f"{name} was not saved in full at {mode} step {step} on rank {rank}"
            is_thinned = any(each.first <= step <= each.last for each in self.thinned())
            raise KeyError(f"{problem}, or it was thinned away" if is_thinned else problem)
        return value

    def evidence(self, alert: Alert | str, *, origin: bool = False) -> dict[int, dict[str, Array]]:
        """The tensors that were saved for an alert, by rank and name.

        In place of the alert, it takes its id, or that of a whole incident. `origin` adds the
        inputs and weights of the module that first produced a NaN.
        """
        if isinstance(alert, Alert):
            ids = [alert.id]
        else:
            ids = [each.id for each in self.alerts() if alert in (each.id, each.incident)]
        table = scan(
            self._snapshot().of_role(None), "tensors", None, {"alert": filters.one_of(ids)}
        )
        saved: dict[int, dict[str, Array]] = {}
        for (name, rank, _), chunks in _chunks(table).items():
            value = tensors.join(chunks)
            if value is not None and (origin or not name.startswith(tensors.ORIGIN_PREFIX)):
                saved.setdefault(rank, {}).setdefault(name, value)
        return saved

    def _damage(self) -> Damage:
        return Damage(self.location)

    def _snapshot(self) -> Snapshot:
        return Snapshot(self._storage).of_role(self.role)

    def __repr__(self) -> str:
        return f"<Run {self.location}>"


def with_all_roles(run: _Run) -> _Run:
    """Undo `of_role`."""
    view = copy.copy(run)
    view.role = None
    return view


def with_steps_of(run: _Run, role: str) -> _Run:
    """Like `of_role`. For a role that doesn't train, it is the main one, whose steps it shares."""
    return with_all_roles(run).of_role(role if role in run.roles() else None)


def _as_range(steps: Steps) -> range | None:
    """The steps as a range that counts upward."""
    if steps is None:
        return None
    if not isinstance(steps, range):
        return range(steps, steps + 1)
    return steps if steps.step > 0 else steps[::-1]


def scan(
    snapshot: Snapshot,
    name: str,
    columns: Sequence[str] | None,
    where: Filter,
    steps: range | None = None,
) -> pa.Table:
    """Read a table's rows that are in `steps` and pass the filter, from its files and the log."""
    where = where if steps is None else {"step": filters.within(steps), **where}
    if snapshot.role is not None:
        where = where | _of_role(snapshot, name, snapshot.role)
    columns = list(columns or SCHEMAS[name].names)
    parts = [part for part in snapshot.parts(name) if part.may_hold(steps)]
    tables = [snapshot.read(name, part, columns, where) for part in parts]
    tables.append(SCHEMAS[name].empty_table().select(columns))
    in_log = [snapshot.tail(_KINDS[name])] if snapshot.log else []
    in_shards = snapshot.tail_of_shards(steps) if name in SHARD_TABLES else ()
    for records in itertools.chain(in_log, in_shards):
        wanted = (each for each in records if _may_be_in(steps, each[1]))
        tail = to_tables.to_tables(wanted, snapshot.catalog, only=name).get(name)
        if tail is not None:
            tail = tail.filter(filters.mask(where, tail)) if where else tail
            tables.append(tail.select(columns))
    return pa.concat_tables(tables)


def _of_role(snapshot: Snapshot, table: str, role: str) -> Filter:
    if table == "catalog":
        own = map(snapshot.catalog.intern, snapshot.catalog.of_role(role))
        return {"entry": filters.among(list(own))}
    if table in ("alerts", "system"):
        return {}
    return {"role": filters.one_of([role, ""] if table == "events" else [role])}


def _may_be_in(steps: range | None, record: Record) -> bool:
    """Only step records are tested, since they are nearly all of the work of reading the log."""
    return steps is None or not isinstance(record, StepRecord) or record.key.step in steps


def _has_later_parts(snapshot: Snapshot, steps: range | None) -> bool:
    late = scan(snapshot, "steps", ["late"], {}, steps)["late"]
    kinds = scan(snapshot, "events", ["kind"], {}, steps)["kind"]
    return bool(pc.any(late).as_py() or pc.any(pc.equal(kinds, "follow")).as_py())


def _chunks(table: pa.Table) -> dict[tuple[str, int, StepKey], list[TensorChunk]]:
    """The rows of `tensors`, by name, rank and step."""
    grouped = defaultdict(list)
    for _, row in to_tables.iter_rows("tensors", table):
        chunk = from_tables.to_chunk(row)
        grouped[chunk.tensor, chunk.rank, chunk.key].append(chunk)
    return grouped
