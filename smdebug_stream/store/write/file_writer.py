"""Builds one set of public files from the log's records.

It works a slice at a time, in a scratch folder, so that memory stays small and no reader sees a
file before it is whole.
"""

from __future__ import annotations

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, cast

import pyarrow as pa
import pyarrow.compute as pc

from ...events.catalog import Catalog
from ...events.records import CatalogRecord, Record, StepRecord
from ..arrow import to_tables
from ..arrow.schemas import SCHEMAS
from ..files import inventory
from ..files.inventory import Checksums
from ..files.layout import Part
from ..files.storage import Storage
from ..log_format import LogEntry
from ..manifest import find_manifest, has_role_columns

WRITER = "0"
SLICE_BYTES = 8 << 20
# A batch is the least that a reader can take from a file.
BATCH_ROWS = 8192
TENSOR_BATCH_BYTES = 1 << 20
OPTIONS = pa.ipc.IpcWriteOptions(compression="zstd", use_threads=False)
_QUICK_OPTIONS = pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)
"""A quarter larger, in a third of the time. For a shard's `stats`, and for compressed digests."""


def empty_file(table: str, with_role: bool = True) -> bytes:
    sink = pa.BufferOutputStream()
    schema = SCHEMAS[table] if with_role else _without_role(SCHEMAS[table])
    pa.ipc.new_file(sink, schema, options=OPTIONS).close()
    return bytes(sink.getvalue())


def _without_role(schema: pa.Schema) -> pa.Schema:
    return pa.schema([field for field in schema if field.name != "role"])


def _drop_role(path: Path) -> None:
    """Rewrite a file without its column `role`, to be like the older files of its run."""
    whole = path.rename(path.with_suffix(".whole"))
    with pa.OSFile(str(whole)) as file, pa.OSFile(str(path), "wb") as sink:
        reader = pa.ipc.open_file(file)
        schema = _without_role(reader.schema)
        with pa.ipc.new_file(sink, schema, options=OPTIONS) as writer:
            for index in range(reader.num_record_batches):
                writer.write_batch(reader.get_batch(index).select(schema.names))


def row_bytes(sizes: Mapping[str, int]) -> int:
    """The bytes that rows take in the public files among these, less what an empty one takes."""
    empty = {table: len(empty_file(table)) for table in SCHEMAS}
    tables = ((name.partition("/")[0], size) for name, size in sizes.items())
    return sum(max(size - empty[table], 0) for table, size in tables if table in empty)


class _Draft(NamedTuple):
    """One table's file, while it is being written."""

    path: Path
    file: Any
    writer: Any


class FileWriter:
    """Writes the Arrow files of one flush.

    `add` records, and then `publish` or `discard` it, once. After an error, discard it.
    """

    def __init__(self, storage: Storage, catalog: Catalog, owner: str = WRITER) -> None:
        """`owner` names the scratch folder, so a run has one file writer at a time for each."""
        self._owner = owner
        self._storage = storage
        self._catalog = catalog
        self.bytes = 0
        """The size of all records that were added, before compression."""
        self._slice: list[to_tables.PositionedRecord] = []
        self._slice_bytes = 0
        self._folder: Path | None = None
        self._drafts: dict[str, _Draft] = {}
        self._extreme_steps: set[int] = set()
        """The lowest and highest step of each table in each slice."""

    def add(self, entry: LogEntry) -> None:
        record, size = cast(Record, entry.read()), len(entry.data)
        if isinstance(record, StepRecord):
            size = max(size, record.rows.nbytes)
        elif isinstance(record, CatalogRecord):  # at once: the shards' files may be flushed first
            for tensor in record.entries:
                self._catalog.intern(tensor)
        self._slice.append((entry.position, record))
        self._slice_bytes += size
        self.bytes += size
        if self._slice_bytes >= SLICE_BYTES:
            self._write_slice()

    def publish(self, first: int, last: int, share: int = 0, shares: int = 0) -> None:
        """Move the files into the run, and then write their list of checksums.

        The catalog goes first, so that no reader meets a row whose entry it can't find.
        """
        self._write_slice()
        steps = self._extreme_steps or {0}
        part = Part(first, last, min(steps), max(steps), share, shares)
        sums = {}
        has_roles = any(self._catalog.roles())
        keeps_role = has_roles or has_role_columns(find_manifest(self._storage) or {})
        for table in sorted(self._drafts, key=lambda name: name != "catalog"):
            draft = self._drafts[table]
            draft.writer.close()
            draft.file.close()
            if not keeps_role:
                _drop_role(draft.path)
            with draft.path.open("rb") as written:
                sums[table] = Checksums.of(written)
            self._storage.move_in(draft.path, part.name(table))
        inventory.write(self._storage, part, sums)
        self.discard()

    def discard(self) -> None:
        self._drafts.clear()
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)

    def _write_slice(self) -> None:
        for name, table in to_tables.to_tables(self._slice, self._catalog).items():
            batch_rows = BATCH_ROWS
            if name in ("tensors", "digests"):
                batch_rows = max(len(table) * TENSOR_BATCH_BYTES // table.nbytes, 1)
            self._draft(name).writer.write_table(table, batch_rows)
            if "step" in table.column_names:
                extremes = pc.min_max(table["step"]).as_py().values()
                self._extreme_steps.update(step for step in extremes if step is not None)
        self._slice = []
        self._slice_bytes = 0

    def _draft(self, table: str) -> _Draft:
        if table not in self._drafts:
            if self._folder is None:
                self._folder = self._storage.scratch(self._owner)
            path = self._folder / table
            file = pa.OSFile(str(path), "wb")
            is_bulk = table == "digests" or (self._owner != WRITER and table == "stats")
            options = _QUICK_OPTIONS if is_bulk else OPTIONS
            writer = pa.ipc.new_file(file, SCHEMAS[table], options=options)
            self._drafts[table] = _Draft(path, file, writer)
        return self._drafts[table]
