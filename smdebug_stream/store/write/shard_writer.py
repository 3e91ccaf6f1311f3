"""Writes a shard's log files (pieces), and at a flush its own public files (its *share*).

A shard drafts its share as it writes the pieces, while their rows are in memory. But a flush needs
only the pieces, so the writer or another shard can make the same files for a shard that has died.
"""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ...events.catalog import Catalog
from ...events.records import StepRecord
from .. import log_files, log_format
from ..commit_metadata import Piece
from ..files import fencing, layout
from ..files.damage import MISSING
from ..files.storage import LOG, Storage
from .file_writer import FileWriter

PlacedStep = tuple[int, StepRecord]
"""Some ranks' part of a step, and the step's position in the stream."""


class Share(NamedTuple):
    """One shard's part of a flush: the pieces to convert, and the numbers that name the files."""

    shard: int
    pieces: list[Piece]
    first: int
    last: int
    number: int
    of: int


def largest(written: Iterable[Piece]) -> int:
    """The most bytes that any one shard has written."""
    sizes: Counter[int] = Counter()
    for piece in written:
        sizes[piece.shard] += piece.size
    return max(sizes.values(), default=0)


def divide(written: Sequence[Piece], first: int, last: int) -> list[Share]:
    shards = sorted({piece.shard for piece in written})
    return [
        Share(shard, [own for own in written if own.shard == shard], first, last, at, len(shards))
        for at, shard in enumerate(shards, 1)
    ]


def flush_from_pieces(storage: Storage, share: Share, catalog: Catalog) -> dict[str, str]:
    """Publish a share's files. Returns what is wrong with each piece that had to be left out."""
    lost = {}
    file_writer = FileWriter(storage, catalog, f"share{share.number}")
    try:
        for piece in share.pieces:
            try:
                entries = log_files.read(storage, piece.name)
            except FileNotFoundError:
                lost[piece.name] = MISSING
            except ValueError as error:
                lost[piece.name] = str(error)
            else:
                for entry in entries:
                    file_writer.add(entry)
        state = fencing.newest(storage, fencing.STATES) if lost else None
        if state and layout.parse_json(state[1])["sealed"] >= share.last:  # another has done it
            return {}
        file_writer.publish(share.first, share.last, share.number, share.of)
    finally:
        file_writer.discard()
    return lost


class ShardWriter:
    """Stores one shard's steps. Its methods may be called on any thread, and again after errors."""

    def __init__(self, storage: Storage, catalog: Catalog, shard: int) -> None:
        self._storage = storage
        self._catalog = catalog
        self._shard = shard
        self._lock = threading.Lock()
        self._draft = self._new_draft()
        self._drafted: list[Piece] = []

    def write(self, stem: str, records: Iterable[PlacedStep]) -> Piece:
        with self._lock:
            try:
                piece = self._write(f"{LOG}/{stem}{layout.PIECE}", records)
            except OSError:
                self._start_over()
                raise
            self._drafted.append(piece)
            return piece

    def flush(self, share: Share) -> dict[str, str]:
        """Like `flush_from_pieces`, but it uses the draft if that has the same pieces."""
        with self._lock:
            try:
                if share.pieces != self._drafted:
                    return flush_from_pieces(self._storage, share, self._catalog)
                self._draft.publish(share.first, share.last, share.number, share.of)
                return {}
            finally:
                if share.shard == self._shard:
                    self._start_over()

    def _write(self, name: str, records: Iterable[PlacedStep]) -> Piece:
        """Add each record to the draft as it is encoded, while its rows are in the CPU's cache."""
        encoded, steps, worlds = [], [], []
        bytes_before = self._draft.bytes
        for position, record in records:
            entry = log_format.encode(record, position)
            self._draft.add(entry)
            encoded.append(entry.data)
            steps.append(record.key.step)
            worlds.append(record.world)
        log_files.write(self._storage, name, encoded)
        size = self._draft.bytes - bytes_before
        return Piece(name, self._shard, size, min(steps), max(steps), min(worlds))

    def _start_over(self) -> None:
        self._draft.discard()
        self._draft = self._new_draft()
        self._drafted = []

    def _new_draft(self) -> FileWriter:
        return FileWriter(self._storage, self._catalog, f"shard{self._shard}")
