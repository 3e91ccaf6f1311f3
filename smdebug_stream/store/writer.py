"""Writes a run.

To **commit** is to put one segment in the log. That one write makes its records count, in all
tables at once. To **seal** is to turn the log so far into public files, in three moves:

1. Publish the files, and their list. Each shard does so with its own pieces. A `Snapshot` passes
   over them until the next move.
2. Write the state, which says how far the public files reach.
3. Delete the segments.

A segment's name says whether a seal follows it. So a writer that recovers from a crash at any point
takes the log again, makes the same files under the same names, and no reader sees a row twice.
"""

from __future__ import annotations

import contextlib
import io
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from ..errors import Error
from ..events import codec, wire
from ..events.catalog import Catalog, TensorInfo
from ..events.ledger import Checkpoint, Ledger, LedgerNote, MergeNews, Piece
from ..events.wire import Kind
from . import inventory, layout, problems, shares
from .checkpoints import Shelf
from .inventory import Sums
from .layout import EMPTY, Segment
from .schemas import SCHEMAS
from .sealer import Sealer, empty_file
from .shares import Share
from .snapshot import Snapshot
from .storage import Storage

SEAL_BYTES = 256 << 20
SHARD_SEAL_BYTES = 128 << 20
SEAL_SHARE_OF_AGE = 0.25
"""A young run's files appear soon, and a long run doesn't make too many."""
SHORTEST_SEAL = 5.0
LONGEST_SEAL = 300.0
_UNDELETED = "the run is whole, but its log/, a second copy of its data, can't be deleted: {}"


@dataclass
class Recovered:
    """What the bus needs to carry on from the end of the log."""

    position: int
    ledger: Ledger
    checkpoints: dict[str, Checkpoint]
    catalog: list[TensorInfo]


class Writer:
    """After an error it must be discarded. A new one recovers from what was written."""

    def __init__(self, storage: Storage, holder: str = "") -> None:
        """With the `holder` of a lease, it refuses to write once another host has the run."""
        self._storage = storage
        self._holder = holder
        self._check_holder()
        snapshot = Snapshot(storage)
        self._started = layout.read_manifest(storage).get("started", 0.0)
        self._sealed = snapshot.sealed
        self._sealed_at = time.time()
        self.position = snapshot.sealed
        """The end of what is committed."""
        state = snapshot.state
        self.ledger: Ledger = wire.typed(state.get("ledger", {}), Ledger)
        self._shelf = Shelf(storage)
        self._checkpoints = self._shelf.take(state.get("checkpoints", {}))
        self.delegate: Callable[[list[Share]], dict[str, str] | None] = lambda _: None
        """Has the shards do as `seal_from_pieces` does. It returns None if they are not running."""
        self._pieces: list[Piece] = []
        self._has_shards = False
        self.is_sealing = False
        listed_from = state.get("listed_from")
        self._listed_from = self._sealed if listed_from is None else listed_from
        self._lost = {
            name: problem
            for name, problem in snapshot.damage.files.items()
            if name == layout.STATE or name.startswith(f"{layout.LOG}/")
        }
        """Damaged files that a seal replaces. The state keeps their names."""
        self._catalog = Catalog(snapshot.sealed_entries)
        self._sealer = Sealer(storage, self._catalog)
        left_over = [each for each in layout.segments(storage) if each.last <= self._sealed]
        self._segments = [segment.name for segment in left_over]
        """Those that the next seal deletes."""
        self.undeleted = ""
        """Why segments were left behind, if any were. Readers pass over them."""
        for segment, messages in snapshot.log:
            self._take(segment, messages)

    def recovered(self) -> Recovered:
        catalog = Snapshot(self._storage).catalog
        return Recovered(self.position, self.ledger, self._checkpoints, catalog.entries)

    def commit(
        self,
        messages: list[bytes],
        last: int,
        ledger: Ledger,
        seal: bool = False,
        news: MergeNews | None = None,
        written: Sequence[Piece] = (),
    ) -> None:
        """`last` is the position after these messages. With `seal`, it seals even if not due."""
        self._check_holder()
        if written and not self._has_shards:
            manifest = layout.read_manifest(self._storage) | {"format": layout.FORMAT_WITH_SHARDS}
            layout.write_json(self._storage, layout.MANIFEST, manifest)
            self._has_shards = True
        segment = Segment(self.position, last, seals=seal or self._seal_is_due(written))
        note = LedgerNote(ledger=ledger, news=news, pieces=list(written))
        self._storage.put(segment.name, layout.with_checksum(*messages, note.encode(seq=last)))
        self._take_note(note)
        self._take(segment, messages)

    def finish(self) -> None:
        self._check_holder()
        if self.position > self._sealed:
            # An empty segment takes up a position, so that its name is its own.
            ledger = msgspec.structs.replace(self.ledger, merge=None)
            self.commit([], self.position + 1, ledger, seal=True)
        self._sealer.discard()
        try:
            self._storage.delete_folder(layout.LOG)
        except OSError as error:
            problems.add(self._storage, [_UNDELETED.format(error)])
        manifest = layout.read_manifest(self._storage)
        manifest |= {"finished": time.time(), "end": self.position}
        layout.write_json(self._storage, layout.MANIFEST, manifest)

    def reopen(self) -> None:
        """Make a finished run ready for more. Its rules start afresh."""
        self.ledger = Ledger(merge=self.ledger.merge, origin=self.position)
        self._checkpoints = {
            lane: Checkpoint(lane=lane, position=self.position, earlier=last.state or last.earlier)
            for lane, last in self._checkpoints.items()
        }
        self._write_state()

    def discard(self) -> None:
        self._sealer.discard()

    def _check_holder(self) -> None:
        if self._holder and layout.is_taken_over(self._storage, self._holder):
            raise Error(f"another host has continued the run in {self._storage.location}")

    def _seal_is_due(self, written: Sequence[Piece]) -> bool:
        if shares.largest([*self._pieces, *written]) >= SHARD_SEAL_BYTES:
            return True
        now = time.time()
        interval = (now - self._started) * SEAL_SHARE_OF_AGE
        interval = min(max(interval, SHORTEST_SEAL), LONGEST_SEAL)
        return now - self._sealed_at >= interval or self._sealer.bytes >= SEAL_BYTES

    def _take(self, segment: Segment, messages: list[bytes]) -> None:
        """Follow up on a segment that is in the log, whether it is new or being recovered."""
        for message in messages:
            packet = wire.decode(message)
            if packet.kind != Kind.STATE:
                self._sealer.add(packet.seq, codec.decode(packet), len(message))
            elif "ledger" in packet.meta:
                self._take_note(packet.read(LedgerNote))
            else:
                checkpoint: Checkpoint = packet.read(Checkpoint)
                self._checkpoints[checkpoint.lane] = checkpoint
        self.position = segment.last
        self._segments.append(segment.name)
        if segment.seals:
            self.is_sealing = True
            self._seal()
            self.is_sealing = False

    def _take_note(self, note: LedgerNote) -> None:
        merge = note.ledger.merge or self.ledger.merge
        if note.news:
            merge = note.news.applied_to(merge)
        self.ledger = msgspec.structs.replace(note.ledger, merge=merge)
        self._pieces += note.pieces

    def _seal(self) -> None:
        divided = shares.divide(self._pieces, self._sealed, self.position)
        lost = self.delegate(divided) if divided else {}
        self._lost |= lost or {}
        for share in divided if lost is None else ():
            self._lost |= shares.seal_from_pieces(self._storage, share, self._catalog)
        self._sealer.publish(self._sealed, self.position, shares=len(divided))
        self._segments += [piece.name for piece in self._pieces]
        self._pieces = []
        self._sealer = Sealer(self._storage, self._catalog)
        self._sealed = self.position
        self._sealed_at = time.time()
        self._write_state()
        self._delete_segments()
        self._segments = []

    def _delete_segments(self) -> None:
        """An outage raises, like any failed write. Only a store that takes writes is refusing."""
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
            "sealed": self._sealed,
            "entries": len(self._catalog),
            "listed_from": self._listed_from,
            "lost": self._lost,
            "ledger": self.ledger,
            "checkpoints": self._shelf.put(self._checkpoints),
        }
        layout.write_json(self._storage, layout.STATE, wire.untyped(state))
        self._shelf.tidy()


def prepare(storage: Storage, rules: list[dict[str, Any]], resume: bool, holder: str = "") -> bool:
    """Make a new run, or reopen one, for the `holder` of its lease. Returns whether it is new."""
    try:
        present = storage.names()
        manifest = layout.find_manifest(storage)
        is_new = manifest is None
        check_room(storage.location, present, manifest, resume)
        manifest = manifest or _create(storage)
        _start_tables(storage)
        if not is_new:
            # The name comes first, so that a writer that was only suspended keeps out.
            layout.write_json(storage, layout.MANIFEST, manifest | {"holder": holder})
            writer = Writer(storage)
            writer.finish()
            writer.reopen()
        manifest |= {"started": time.time(), "finished": None, "holder": holder, "rules": rules}
        layout.write_json(storage, layout.MANIFEST, manifest)
    except OSError as error:
        raise Error(f"can't write a run to {storage.location}: {error.strerror or error}") from None
    return is_new


def check_room(
    where: str, present: list[str], manifest: dict[str, Any] | None, resume: bool
) -> None:
    """A new run's folder may hold other things, but none under a name of ours."""
    if manifest is None:
        taken = sorted(set(present) & {*SCHEMAS, layout.LOG, layout.STATE, layout.CHECKSUMS})
        if taken:
            raise Error(f"{where} has a {taken[0]!r} of its own; choose another folder")
    elif not resume:
        advice = "choose another folder, or continue it with --resume"
        raise Error(f"{where} already holds a run; {advice}")


def _create(storage: Storage) -> dict[str, Any]:
    """Returns the manifest."""
    now = time.time()
    manifest = {"format": layout.FORMAT, "id": os.urandom(8).hex(), "created": now, "started": now}
    layout.write_json(storage, layout.MANIFEST, manifest)
    layout.write_json(storage, layout.STATE, {"sealed": 0, "entries": 0})
    return manifest


def _start_tables(storage: Storage) -> None:
    """Give each table its empty file. They hold nothing, so they are made anew for each attempt."""
    sums = {}
    for table in SCHEMAS:
        data = empty_file(table)
        storage.put(EMPTY.name(table), data)
        sums[table] = Sums.of(io.BytesIO(data))
    inventory.write(storage, EMPTY, sums)
