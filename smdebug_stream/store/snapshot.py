"""A consistent view of a run that may be growing.

The records before the position `flushed` are read from the public files, and the rest from the log.
The log is read at once, since the writer deletes it at each flush. Public files change only by
being thinned, so they are read on demand, and any that reach past `flushed` are ignored. The
shards' log files (pieces) are large, and are read on demand too. If they have been flushed
meanwhile, the new public files are read in their place.
"""

from __future__ import annotations

import copy
import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Container, Iterable, Iterator
from functools import cached_property
from itertools import chain, groupby
from operator import itemgetter
from typing import Any, Literal, cast, get_args

import numpy as np
import pyarrow as pa

from ..errors import Error
from ..events import rows as R
from ..events.catalog import Catalog, TensorInfo
from ..events.digest import MAX_RANKS_IN_FULL
from ..events.ranks import MAX_RANKS
from ..events.records import CatalogRecord, DigestRecord, Record, StepRecord
from ..events.step import join_ranks, of_ranks
from . import log_files, log_format
from .arrow import from_tables, to_tables
from .arrow.schemas import SCHEMAS, STEP_TABLES
from .commit_metadata import CommitMarker, Piece
from .files import filters, inventory, layout
from .files.damage import MISSING, Damage
from .files.layout import EMPTY, Part, Segment
from .files.public_files import PublicFiles
from .files.storage import LOG, Storage
from .log_format import LogEntry

TRIES = 20
"""How often to try to read the log before the writer's next flush deletes it."""
SHARD_TABLES = (*STEP_TABLES, "spans")
"""The tables that shards write files of."""
REPORTS_AT_ONCE = 4096
"""The shards' files of one flush may be gigabytes, so they are read this many reports at a time."""
Form = Literal["whole", "digest", "both"]
"""How to read a step that has a digest. With both, they share a position, the digest first."""


class Snapshot:
    """A run's records as of one moment. Lost or damaged files are left out, and put in `damage`."""

    def __init__(self, storage: Storage, damage: Damage | None = None) -> None:
        self.storage = storage
        self.damage = damage or Damage(storage.location)
        self.role: str | None = None
        """If it is set, only that role's steps and rows are read."""
        self.state_name = ""
        self._ends: dict[str, float] | None = None
        """By writer, how far its segments are valid. None if the state is lost: all are."""
        self._writers: set[str] = set()
        """Those whose segments the state names."""
        folders = {LOG}
        for _ in range(TRIES):
            # In this order, a flush in between can only make the state newer than the list.
            self.segments = segments = layout.segments(storage, folders)
            self.state = self._read_state()
            self.flushed: int = self.state["sealed"]
            if unlisted := set(map(log_files.folder_of, self._writers)) - folders:
                folders |= unlisted
                continue
            unflushed = self._valid_unflushed(segments)
            has_gaps = any(layout.gaps(unflushed, self.flushed, self.flushed))
            if has_gaps and layout.segments(storage, folders)[: len(segments)] != segments:
                continue  # the listing caught the writer at work
            try:
                self.log = [(segment, self._read_segment(segment)) for segment in unflushed]
                break
            except FileNotFoundError:
                continue
        else:
            raise Error(f"{storage.location} kept changing while it was being read")

        self.files = PublicFiles(storage, self.flushed, self.state.get("listed_from"), self.damage)
        self.parts = self.files.parts
        self.read = self.files.read
        for name, problem in self.state.get("lost", {}).items():
            self.damage.add(name, problem)
        self._repair_log()

    def of_role(self, role: str | None) -> Snapshot:
        """A view of the same moment, with the steps and rows of only one role."""
        if role == self.role:
            return self
        view = copy.copy(self)
        view.role, view.catalog = role, self.catalog
        return view

    @property
    def end(self) -> int:
        """The position after the last record."""
        if not self.log:
            return self.flushed
        last_segment, _ = self.log[-1]
        return last_segment.last

    @cached_property
    def flushed_entries(self) -> list[TensorInfo]:
        """The catalog as far as the public files reach."""
        rows: list[to_tables.Row] = []
        for part in self.parts("catalog"):
            rows += [row for _, row in to_tables.iter_rows("catalog", self.read("catalog", part))]
        has_gaps = any(row["entry"] != index for index, row in enumerate(rows))
        is_named = any(name.startswith("catalog/") for name in self.damage.files)
        if is_named or has_gaps or len(rows) < self.state.get("entries", 0):
            if not is_named:
                self.damage.add("catalog/", "one of its files is missing")
            rows = self._repair_catalog(rows)
        return [from_tables.to_entry(row) for row in rows]

    @cached_property
    def catalog(self) -> Catalog:
        entries = list(self.flushed_entries)
        for _, record in self.tail([CatalogRecord]):
            assert isinstance(record, CatalogRecord)
            entries += record.entries
        return Catalog(entries)

    def tail(self, kinds: Collection[type]) -> Iterator[to_tables.PositionedRecord]:
        """The records of these kinds that are in the log, but for those in the shards' pieces."""
        for _, entries in self.log:
            yield from _decoded(entries, kinds)

    def tail_of_shards(
        self, steps: range | None = None
    ) -> Iterator[list[to_tables.PositionedRecord]]:
        """The records in the shards' pieces, in batches. Each has only some of its step's ranks."""
        for segment, _ in self.log:
            yield from self._in_pieces(segment, steps)

    def records(
        self,
        start: int = 0,
        steps: range | None = None,
        names: Iterable[str] = SCHEMAS,
        form: Form = "whole",
    ) -> Iterator[to_tables.PositionedRecord]:
        """The records from position `start` on, in order.

        Only the files of the tables in `names` that hold something of `steps` are opened. Other
        records may come too.
        """
        names = [name for name in names if name != "merged"]  # the digests have its rows
        for position, record in self._all_records(start, steps, names, form):
            if self.role is not None and isinstance(record, StepRecord | DigestRecord):
                if record.key.role != self.role:
                    continue
            if position >= start and not (form == "whole" and isinstance(record, DigestRecord)):
                yield position, record

    def _all_records(
        self, start: int, steps: range | None, names: list[str], form: Form
    ) -> Iterator[to_tables.PositionedRecord]:
        # The files of one share of a flush have the same `Part` in every table.
        parts = sorted({part for name in names for part in self.parts(name) if part.last > start})
        for _, of_one_flush in groupby(parts, key=lambda part: part.first):
            wanted = [part for part in of_one_flush if part.may_hold(steps)]
            own: Iterator[to_tables.PositionedRecord] = iter(())
            for part in (part for part in wanted if not part.share):
                found = {name: self.read(name, part) for name in names if part in self.parts(name)}
                own = from_tables.to_records(found)
            shares = [part for part in wanted if part.share]
            skipped = self._digested(wanted[0].first) if shares and form == "digest" else set()
            shared = _from_shares(self.files, shares, start, steps, skipped)
            yield from heapq.merge(own, shared, key=itemgetter(0))
        for segment, entries in self.log:
            if segment.last > start:
                yield from self._of_segment(segment, entries, steps, form)

    def _digested(self, first: int) -> set[int]:
        """The positions of the digests in the flush that begins at `first`."""
        parts = [part for part in self.parts("digests") if part.first == first]
        found = (self.read("digests", part, ["position"])["position"] for part in parts)
        return {position for column in found for position in column.to_pylist()}

    def _of_segment(
        self, segment: Segment, entries: list[LogEntry], steps: range | None, form: Form
    ) -> Iterator[to_tables.PositionedRecord]:
        own = list(_decoded(entries, get_args(Record)))
        skipped = {
            at for at, record in own if form == "digest" and isinstance(record, DigestRecord)
        }
        found = self._in_pieces(
            segment, steps, MAX_RANKS_IN_FULL if form == "digest" else MAX_RANKS
        )
        shared = [placed for some in found for placed in some if placed[0] not in skipped]
        return heapq.merge(own, _joined(shared), key=itemgetter(0))

    def _in_pieces(
        self, segment: Segment, steps: range | None, max_ranks: int = MAX_RANKS
    ) -> Iterator[list[to_tables.PositionedRecord]]:
        given: set[tuple[int, int]] = set()
        for piece in self._pieces.get(segment, ()):
            holds_steps = Part(0, 0, piece.min_step, piece.max_step).may_hold(steps)
            if not holds_steps or piece.least_world > max_ranks:
                continue
            try:
                entries = log_files.read(self.storage, piece.name)
            except ValueError as error:
                self.damage.add(piece.name, error)
                continue
            except FileNotFoundError:
                later = Snapshot(self.storage, self.damage)
                if later.flushed < segment.last:
                    self.damage.add(piece.name, MISSING)
                    continue
                yield from _in_place_of_pieces(later.files, segment, steps, given)
                return
            found = [(each.position, cast(StepRecord, each.read())) for each in entries]
            given.update((at, report.rank) for at, record in found for report in record.reports)
            yield list(found)

    @cached_property
    def _pieces(self) -> dict[Segment, list[Piece]]:
        """The shards' files that each segment commits. Its last entry lists them."""
        last = {segment: entries[-1].read() for segment, entries in self.log if entries}
        return {at: item.pieces for at, item in last.items() if isinstance(item, CommitMarker)}

    def _valid_unflushed(self, segments: list[Segment]) -> list[Segment]:
        """The unflushed segments, without any that were written after their writer was replaced.

        Where no token tells two apart that begin at one position, the longer is the valid one.
        """
        ends = self._ends
        unflushed = [each for each in segments if each.first >= self.flushed]
        valid = [
            each for each in unflushed if ends is None or each.last <= ends.get(each.writer, 0)
        ]
        return list({each.first: each for each in valid}.values())

    def _read_state(self) -> dict[str, Any]:
        """Read the state file. If it is lost, the public files' names tell how far they reach."""
        self._ends = None
        try:
            self.state_name, writer, data = log_files.locate_state(self.storage, self.damage)
            if data is None:
                if not any(layout.parts(self.storage, table) for table in SCHEMAS):
                    return {"sealed": 0}  # the run is being made
                self.state_name, writer, data = log_files.locate_state(self.storage, self.damage)
            self._writers.add(writer)
            if data is None:
                raise ValueError(MISSING)
            state = layout.parse_json(data)
            if "sealed" not in state:
                raise ValueError("it does not say how far the files reach")
            self._ends = state.get("inherited", {}) | {writer: math.inf}
            self._writers.update(self._ends)
            return state
        except ValueError as error:
            self.damage.add(self.state_name, error)
        parts = [part for table in SCHEMAS for part in layout.parts(self.storage, table)]
        listed = [each.part for each in inventory.file_lists(self.storage) if each.part != EMPTY]
        flushed = max((part.last for part in listed or parts), default=0)
        return {"sealed": flushed, "listed_from": listed[0].first if listed else None}

    def _read_segment(self, segment: Segment) -> list[LogEntry]:
        """Empty only if it is damaged, since a whole segment has at least its commit marker."""
        try:
            return log_files.read(self.storage, segment.name)
        except ValueError as error:
            self.damage.add(segment.name, error)
            return []

    def _repair_log(self) -> None:
        """Report lost segments, and make up the catalog's entries that were in them."""
        present = [segment for segment, _ in self.log]
        for first, last in layout.gaps(present, self.flushed, self.flushed):
            writer = next(each.writer for each in present if each.first == last)
            writer = next((who for who, end in (self._ends or {}).items() if end >= last), writer)
            missing = Segment(first, last, False, writer, log_files.folder_of(writer))
            self.damage.add(missing.name, MISSING)
            self.log.append((missing, []))
        self.log.sort()
        lost = next((index for index, (_, entries) in enumerate(self.log) if not entries), None)
        if lost is None:
            return
        known = len(self.flushed_entries)
        needed = 0
        of_shards = (placed for some in self.tail_of_shards() for placed in some)
        for _, record in chain(self.tail([CatalogRecord, StepRecord]), of_shards):
            if isinstance(record, CatalogRecord):
                known += len(record.entries)
            elif isinstance(record, StepRecord) and len(record.rows):
                needed = max(needed, int(record.rows[:, R.ENTRY].max()) + 1)
        if needed > known:
            segment, entries = self.log[lost]
            names = (f"unknown/{segment.first}.{index}" for index in range(needed - known))
            made_up = CatalogRecord([TensorInfo(name=name) for name in names])
            entries.append(log_format.encode(made_up, segment.first))

    def _repair_catalog(self, rows: list[to_tables.Row]) -> list[to_tables.Row]:
        """Rebuild a lost part of the catalog from the names in `stats`.

        Entries are found by their index, and equal ones would be merged. So each gap is filled,
        with an entry unlike any other.
        """
        known = {row["entry"]: row for row in rows}
        for part in self.parts("stats"):
            pairs = self.read("stats", part, ["entry", "tensor"])
            for pair in pairs.group_by(["entry", "tensor"]).aggregate([]).to_pylist():
                made_up = {"name": pair["tensor"], "dtype": f"unknown {pair['entry']}"}
                known.setdefault(pair["entry"], made_up)
        count = max(max(known, default=-1) + 1, self.state.get("entries", 0))
        return [known.get(entry, {"name": f"unknown/{entry}"}) for entry in range(count)]


def _decoded(
    entries: list[LogEntry], kinds: Collection[type]
) -> Iterator[to_tables.PositionedRecord]:
    return ((each.position, cast(Record, each.read())) for each in entries if each.kind in kinds)


def _joined(records: Iterable[to_tables.PositionedRecord]) -> Iterator[to_tables.PositionedRecord]:
    """Join the shards' records of the same position into one, in the order of the stream."""
    at: dict[int, list[StepRecord]] = defaultdict(list)
    for position, record in records:
        at[position].append(cast(StepRecord, record))
    for position in sorted(at):
        yield position, join_ranks(at.pop(position))


def _from_shares(
    files: PublicFiles, shares: list[Part], start: int, steps: range | None, skipped: Container[int]
) -> Iterator[to_tables.PositionedRecord]:
    """Read whole steps from the shards' public files, from `start` on, but for the `skipped`."""
    sizes: Counter[int] = Counter()
    for share in shares:
        if share in files.parts("steps"):
            where = {} if steps is None else {"step": filters.within(steps)}
            positions = files.read("steps", share, ["position"], where)["position"].to_numpy()
            sizes.update(dict(zip(*np.unique(positions, return_counts=True), strict=True)))
    window: list[int] = []
    reports = 0
    for position in sorted(map(int, sizes)):
        if position >= start and position not in skipped:
            window.append(position)
            reports += sizes[position]
        if reports >= REPORTS_AT_ONCE:
            yield from _at_positions(files, shares, window)
            window, reports = [], 0
    if window:
        yield from _at_positions(files, shares, window)


def _in_place_of_pieces(
    files: PublicFiles, segment: Segment, steps: range | None, given: Container[tuple[int, int]]
) -> Iterator[list[to_tables.PositionedRecord]]:
    """Read from public files what a flushed segment's pieces held, but for what was `given`."""
    shares = [part for part in files.parts("steps") if part.share]
    shares = [part for part in shares if part.first <= segment.first < part.last]
    for position, record in _from_shares(files, shares, segment.first, steps, ()):
        if position >= segment.last:
            return
        assert isinstance(record, StepRecord)
        is_new = [(position, report.rank) not in given for report in record.reports]
        if any(is_new):
            yield [(position, of_ranks(record, np.flatnonzero(is_new)))]


def _at_positions(
    files: PublicFiles, shares: list[Part], positions: list[int]
) -> Iterator[to_tables.PositionedRecord]:
    where = {"position": filters.among(positions)}
    tables = {}
    for name in STEP_TABLES:
        found = [
            files.read(name, part, None, where) for part in shares if part in files.parts(name)
        ]
        if found:
            tables[name] = pa.concat_tables(found)
    tables["steps"] = tables["steps"].sort_by([("position", "ascending"), ("rank", "ascending")])
    return from_tables.to_records(tables)
