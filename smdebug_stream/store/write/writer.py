"""Writes a run: commits records to the write-ahead log, and flushes the log into Arrow files.

A **commit** puts one segment in the log. That one write makes its records visible, in all tables at
once. A **flush** turns the log so far into public files, in three steps:

1. Publish the files, and their list. Each shard does so with its own pieces. A `Snapshot` ignores
   them until the next step.
2. Write the state file, which says how far the public files reach.
3. Delete the segments.

A segment's name says whether a flush follows it. So a writer that recovers from a crash at any
point replays the log, makes the same files under the same names, and no reader sees a row twice.

A new writer takes a fencing token, reads the run, and writes a state that says how much of its
predecessors' logs it has inherited. Whatever they write later is not read. A writer flushes only
segments that its successor is sure to inherit, so it can publish no file that the successor won't.
"""

from __future__ import annotations

import contextlib
import io
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, cast

import msgspec

from ...errors import Error
from ...events.catalog import Catalog, TensorInfo
from ...events.serialization import from_builtins, to_builtins
from ...protocol.disk import DiskLimits
from .. import log_files, log_format
from ..arrow.schemas import SCHEMAS
from ..commit_metadata import Checkpoint, CommitMarker, CommitMetadata, MergeDelta, Piece
from ..files import fencing, inventory, layout
from ..files.fencing import Token, WriterFenced
from ..files.inventory import Checksums
from ..files.layout import EMPTY, Segment
from ..files.storage import Storage
from ..log_format import LogEntry
from ..manifest import (
    find_manifest,
    has_role_columns,
    read_manifest,
    with_problems,
    write_format_file,
    write_manifest,
)
from ..snapshot import Snapshot
from ..thinned import Thinned
from . import shard_writer
from .checkpoints import CheckpointStore
from .file_writer import FileWriter, empty_file
from .lease import check_location, check_room, latest_record
from .retention import OVER_SIZE, Retention
from .shard_writer import Share

FLUSH_BYTES = 256 << 20
SHARD_FLUSH_BYTES = 128 << 20
FLUSH_SHARE_OF_AGE = 0.25
"""A young run's files appear soon, and a long run doesn't make too many."""
MIN_FLUSH_SECONDS = 5.0
MAX_FLUSH_SECONDS = 300.0
DEFAULT_LIMITS = DiskLimits()
_UNDELETED = "the run is whole, but its log, a second copy of its data, can't be deleted: {}"


@dataclass
class Recovered:
    """What the bus needs to carry on from the end of the log."""

    position: int
    metadata: CommitMetadata
    checkpoints: dict[str, Checkpoint]
    catalog: list[TensorInfo]


class Writer:
    """A run's one writer. After an error, discard it: a new one recovers from what was written."""

    def __init__(
        self,
        storage: Storage,
        holder: str = "",
        previous: Token | None = None,
        limits: DiskLimits = DEFAULT_LIMITS,
    ) -> None:
        """Replaces the run's writer. Raises `WriterFenced` unless `holder` has its lease.

        One that starts over after an error gives its `previous` token.
        """
        self._storage = storage
        manifest = read_manifest(storage)
        if holder and manifest.get("holder", holder) != holder:
            raise WriterFenced(storage.location)
        self.token = fencing.take_token(storage, manifest.get("claim", 0), previous)
        self._manifest = read_manifest(storage)
        snapshot = Snapshot(storage)
        self._check_token()
        self._flushed = snapshot.flushed
        self._flushed_at = time.time()
        self.position = snapshot.flushed
        """The end of what is committed."""
        state = snapshot.state
        self.metadata: CommitMetadata = from_builtins(state.get("ledger", {}), CommitMetadata)
        self._checkpoint_store = CheckpointStore(storage, self.token)
        self._checkpoints = self._checkpoint_store.load(state.get("checkpoints", {}))
        self.flush_on_shards: Callable[[list[Share]], dict[str, str] | None] = lambda _: None
        """Has the shards flush their shares. Returns the damaged pieces, or None with no shards."""
        self._pieces: list[Piece] = []
        self.is_flushing = False
        listed_from = state.get("listed_from")
        self._listed_from = self._flushed if listed_from is None else listed_from
        self._lost = {
            name: problem
            for name, problem in snapshot.damage.files.items()
            if name.startswith(log_files.PREFIXES)
        }
        """Damaged files that a flush replaces. The state keeps their names."""
        self._catalog = Catalog(snapshot.flushed_entries)
        self._file_writer = FileWriter(storage, self._catalog)
        self._segments = [each.name for each in snapshot.segments if each.last <= self._flushed]
        """The names of the log files that the next flush deletes."""
        self.undeleted = ""
        """Why segments were left behind, if any were. Readers pass over them."""
        self._inherited = {segment.writer: segment.last for segment, _ in snapshot.log}
        self._state = state | {"lost": self._lost}
        """The state as of the last flush."""
        self._has_taken_over = False
        self._log_bytes = 0
        self.retention = Retention(storage, limits, self._announce_thinned)
        self.retention.watch_disk(self._flushed)
        with contextlib.suppress(OSError):  # on a full disk the bus must still start, for its rules
            self._take_over()
        for segment, entries in snapshot.log:
            self._apply(segment, entries)

    def recovered(self) -> Recovered:
        catalog = Snapshot(self._storage).catalog
        return Recovered(self.position, self.metadata, self._checkpoints, catalog.entries)

    def commit(
        self,
        entries: list[LogEntry],
        last: int,
        metadata: CommitMetadata,
        flush: bool = False,
        delta: MergeDelta | None = None,
        written: Sequence[Piece] = (),
    ) -> None:
        """Write one segment, which ends before the position `last`. `flush` forces a flush."""
        self._take_over()
        self._check_token()  # a run that has been removed is not made again
        self.retention.watch_disk(self.position)
        flushes = flush or self._flush_is_due(entries, written)
        segment = Segment(self.position, last, flushes, str(self.token))
        marker = CommitMarker(metadata=metadata, delta=delta, pieces=list(written))
        stored = [entry.data for entry in (*entries, log_format.encode(marker, last))]
        log_files.write(self._storage, segment.name, stored)
        self._check_token()
        self._log_bytes += len(stored[-1])
        self._apply_marker(marker)
        self._apply(segment, entries)

    def thin(self, seconds: float) -> bool:
        """Spend about this long on keeping the run within its limits. Returns if more is to do."""
        judged = min(self.metadata.cursors.values(), default=self.position)
        return self.retention.work(self._flushed, judged, seconds)

    def upgrade(self) -> None:
        """Put all of a run, finished or not, in public files, and give it the current format."""
        self._empty_the_log()
        self._update_manifest({"format": layout.FORMAT})

    def finish(self) -> None:
        self._empty_the_log()
        self.retention.finish()
        if problem := self.retention.problems.get(OVER_SIZE):
            self._manifest = with_problems(self._manifest, [problem])
        self._update_manifest({"finished": time.time(), "end": self.position})

    def reopen(self, fields: dict[str, Any]) -> None:
        """Make a run ready for more, with these fields in its manifest. Its rules start afresh."""
        self._empty_the_log()
        self.metadata = CommitMetadata(merge=self.metadata.merge, origin=self.position)
        self._checkpoints = {
            rule_worker: Checkpoint(
                rule_worker=rule_worker, position=self.position, earlier=last.state or last.earlier
            )
            for rule_worker, last in self._checkpoints.items()
        }
        self._write_state()
        self._update_manifest(fields)

    def discard(self) -> None:
        self._file_writer.discard()

    def _check_token(self) -> None:
        fencing.check(self._storage, self.token)

    def _take_over(self) -> None:
        """Put the manifest and the state under this writer's token, unless that has been done."""
        if not self._has_taken_over:
            write_manifest(self._storage, self.token, self._manifest)
            self._put_state(self._state)
            self._has_taken_over = True

    def _announce_thinned(self, stretches: list[Thinned]) -> None:
        self._take_over()
        listed = [list(each) for each in stretches]
        if listed == self._state.get("thinned"):
            self._check_token()
        else:
            self._put_state(self._state | {"thinned": listed})

    def _update_manifest(self, fields: dict[str, Any]) -> None:
        self._manifest |= fields
        write_manifest(self._storage, self.token, self._manifest)
        self._check_token()

    def _empty_the_log(self) -> None:
        self._take_over()
        if self.position > self._flushed:
            # An empty segment takes up a position, so that its name is its own.
            metadata = msgspec.structs.replace(self.metadata, merge=None)
            self.commit([], self.position + 1, metadata, flush=True)
        self._file_writer.discard()
        left_over = {*self._segments, *layout.in_the_log(self._storage)}
        self._check_token()  # after the listing, so none of them is a successor's
        try:
            self._storage.delete(sorted(left_over))
        except OSError as error:
            self._manifest = with_problems(self._manifest, [_UNDELETED.format(error)])

    def _flush_is_due(self, entries: list[LogEntry], written: Sequence[Piece]) -> bool:
        size = self._log_bytes + sum(len(entry.data) for entry in entries)
        if (
            size + sum(piece.size for piece in (*self._pieces, *written))
            >= self.retention.max_log_bytes
        ):
            return True
        if shard_writer.largest([*self._pieces, *written]) >= SHARD_FLUSH_BYTES:
            return True
        now = time.time()
        interval = (now - self._manifest.get("started", 0.0)) * FLUSH_SHARE_OF_AGE
        interval = min(max(interval, MIN_FLUSH_SECONDS), MAX_FLUSH_SECONDS)
        return now - self._flushed_at >= interval or self._file_writer.bytes >= FLUSH_BYTES

    def _apply(self, segment: Segment, entries: list[LogEntry]) -> None:
        """Update the writer's state with a segment of the log, whether new or being recovered."""
        for entry in entries:
            self._log_bytes += len(entry.data)
            if entry.kind is CommitMarker:
                self._apply_marker(cast(CommitMarker, entry.read()))
            elif entry.kind is Checkpoint:
                checkpoint = cast(Checkpoint, entry.read())
                self._checkpoints[checkpoint.rule_worker] = checkpoint
            else:
                self._file_writer.add(entry)
        self.position = segment.last
        self._segments.append(segment.name)
        if segment.flushes:
            self.is_flushing = True
            self._flush()
            self.is_flushing = False

    def _apply_marker(self, marker: CommitMarker) -> None:
        merge = marker.metadata.merge or self.metadata.merge
        if marker.delta:
            merge = marker.delta.applied_to(merge)
        self.metadata = msgspec.structs.replace(marker.metadata, merge=merge)
        self._pieces += marker.pieces

    def _flush(self) -> None:
        self._take_over()
        shares = shard_writer.divide(self._pieces, self._flushed, self.position)
        if shares and (lost := self.flush_on_shards(shares)) is not None:
            self._lost |= lost
        else:
            for share in shares:
                self._lost |= shard_writer.flush_from_pieces(self._storage, share, self._catalog)
        self._file_writer.publish(self._flushed, self.position, shares=len(shares))
        self._segments += [piece.name for piece in self._pieces]
        self._pieces = []
        self._log_bytes = 0
        self._file_writer = FileWriter(self._storage, self._catalog)
        self._flushed = self.position
        self._flushed_at = time.time()
        self._write_state()
        self._delete_segments()
        self._segments = []

    def _delete_segments(self) -> None:
        """Delete the flushed log. If that fails, a write tells a refusal from an outage."""
        with contextlib.suppress(OSError):
            self._storage.delete(self._segments)
            return
        self._write_state()
        try:
            self._storage.delete(self._segments)
        except OSError as error:  # `finish` tries again
            self.undeleted = _UNDELETED.format(error)

    def _write_state(self) -> None:
        state = {
            "sealed": self._flushed,
            "entries": len(self._catalog),
            "listed_from": self._listed_from,
            "lost": self._lost,
            "ledger": self.metadata,
            "checkpoints": self._checkpoint_store.save(self._checkpoints),
        }
        if "thinned" in self._state:
            state["thinned"] = self._state["thinned"]
        self._put_state(to_builtins(state))
        self._checkpoint_store.delete_unused()

    def _put_state(self, state: dict[str, Any]) -> None:
        inherited = {who: end for who, end in self._inherited.items() if end > state["sealed"]}
        data = layout.encode_json(state | {"inherited": inherited})
        fencing.put(self._storage, fencing.STATES, self.token, data)
        self._check_token()
        self._state = state


def prepare(storage: Storage, rules: list[dict[str, Any]], resume: bool, holder: str = "") -> bool:
    """Make a new run, or reopen one, for the `holder` of its lease. Returns whether it is new."""
    check_location(storage.location)
    try:
        present = storage.names()
        manifest = find_manifest(storage)
        check_room(storage.location, present, manifest, resume)
        fields = {"format": layout.FORMAT, "started": time.time(), "finished": None, "rules": rules}
        if manifest is None:
            token, owner = _take_token(storage, {}, holder)
            _create(storage, token, fields | owner)
        else:
            take_over(storage, manifest, holder).reopen(fields)
    except OSError as error:
        raise Error(f"can't write a run to {storage.location}: {error.strerror or error}") from None
    return manifest is None


def take_over(
    storage: Storage, manifest: dict[str, Any], holder: str, limits: DiskLimits = DEFAULT_LIMITS
) -> Writer:
    """Become the writer of an existing run, of any format, for the `holder` of its lease."""
    token, owner = _take_token(storage, manifest, holder)
    manifest = {"first_format": manifest["format"]} | manifest | owner
    write_manifest(storage, token, manifest)
    write_format_file(storage)
    _start_tables(storage, has_role_columns(manifest))
    return Writer(storage, holder, token, limits)


def _take_token(
    storage: Storage, manifest: dict[str, Any], holder: str
) -> tuple[Token, dict[str, Any]]:
    """Take a fencing token under the lease. Also returns the manifest's fields that name it."""
    lease = latest_record(storage)
    if holder and lease and lease.holder != holder:
        raise WriterFenced(storage.location)
    number = max(lease.number if lease else 0, manifest.get("claim", 0))
    return fencing.take_token(storage, number), {"holder": holder, "claim": number}


def _create(storage: Storage, token: Token, fields: dict[str, Any]) -> None:
    """Write a new run's first files, in an order in which no reader takes a later one for lost."""
    write_format_file(storage)
    identity = {"id": os.urandom(8).hex(), "created": fields["started"]}
    write_manifest(storage, token, identity | fields)
    fencing.put(storage, fencing.STATES, token, layout.encode_json({"sealed": 0, "entries": 0}))
    _start_tables(storage)


def _start_tables(storage: Storage, with_role: bool = True) -> None:
    """Write each table's empty file. They hold nothing, so each attempt may overwrite them."""
    sums = {}
    for table in SCHEMAS:
        data = empty_file(table, with_role)
        storage.put(EMPTY.name(table), data)
        sums[table] = Checksums.of(io.BytesIO(data))
    inventory.write(storage, EMPTY, sums)
