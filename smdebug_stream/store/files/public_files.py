"""Finds and reads a run's public files, and notices those that are lost or damaged."""

from __future__ import annotations

import errno
import functools
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import pyarrow as pa
import pyarrow.compute as pc

from ..arrow.schemas import SCHEMAS
from . import filters, inventory, layout
from .damage import MISSING, Damage
from .filters import Filter
from .inventory import Checksums, FileList, ThinnedVersion
from .layout import EMPTY, Part
from .storage import Storage

T = TypeVar("T")
Contents = dict[int, Any]
"""By batch of a file, its distinct catalog entries. They let a later read skip the batch."""
_LARGE_TABLES = ("stats", "spans", "tensors", "digests")


class PublicFiles:
    """Reads the Arrow files that hold a run's records before the position `flushed`.

    From the position `listed_from` on, each must be listed in `checksums/`. It is None for a run
    that was written without checksums.
    """

    def __init__(
        self, storage: Storage, flushed: int, listed_from: int | None, damage: Damage
    ) -> None:
        self._storage = storage
        self._flushed = flushed
        self._listed_from = listed_from
        self._damage = damage
        self._present: dict[str, set[Part]] = {}
        self._sums: dict[Part, dict[str, Checksums]] = {}
        self._parts: dict[str, list[Part]] = {}
        self._contents: dict[tuple[str, int], Contents] = defaultdict(dict)
        """By the file's name and size."""
        self._thinned: dict[tuple[str, int], list[ThinnedVersion]] = {}
        self._thinned_sums: dict[str, Checksums] = {}

    def parts(self, table: str) -> list[Part]:
        """A table's existing files, without the empty one that it starts with."""
        if table not in self._parts:
            present = self._in_folder(table)
            for part, listed in self._lists.items():
                if table in listed.tables and part not in present:
                    self._damage.add(part.name(table), MISSING)
            self._parts[table] = sorted(present - {EMPTY})
        return self._parts[table]

    def read(
        self,
        table: str,
        part: Part,
        columns: Sequence[str] | None = None,
        where: Filter | None = None,
    ) -> pa.Table:
        """One file, or no rows if it is damaged."""
        schema = SCHEMAS[table]
        wanted = pa.schema([schema.field(name) for name in columns or schema.names])

        def rows(file: Any) -> pa.Table:
            contents = self._contents[part.name(table), file.size()]
            batches = _read_batches(file, schema, wanted, where or {}, contents)
            return pa.Table.from_batches(list(batches), wanted)

        found = self.use(table, part, rows)
        return wanted.empty_table() if found is None else found

    def use(self, table: str, part: Part, use: Callable[[Any], T]) -> T | None:
        """Call `use` with a file whose reads are checked. None if the file is damaged."""
        return self._use(
            table, part, lambda file, sums: use(inventory.checked(file, sums) if sums else file)
        )

    def check(self, seconds: float) -> int:
        """Verify every byte of every file, large tables last. Returns how many files were left."""
        for table in SCHEMAS:
            self.parts(table)  # records the missing files
        for part, listed in self._lists.items():
            if not listed.tables:  # other lists are read along with their files
                self._sums_of("", part)
        tables = sorted(SCHEMAS, key=lambda table: table in _LARGE_TABLES)
        files = [(table, part) for table in tables for part in sorted(self._in_folder(table))]
        deadline = time.monotonic() + seconds
        for done, (table, part) in enumerate(files):
            if time.monotonic() > deadline:
                return len(files) - done
            if self._sums_of(table, part):
                self._use(table, part, inventory.check_whole)
            else:
                self.read(table, part)
        return 0

    def _use(self, table: str, part: Part, use: Callable[[Any, Any], T]) -> T | None:
        """Open a file and call `use` with it and its checksums. None if the file is damaged.

        On S3 and NFS, a read fails if the file is thinned meanwhile. It is then begun again.
        """
        name = part.name(table)
        failure: Exception | None = None
        failed_size = None
        while True:
            try:
                file = self._storage.open(name)
            except FileNotFoundError:
                self._damage.add(name, MISSING)
                return None
            with file:
                if file.size() == failed_size:
                    break
                failed_size = file.size()
                for sums in self._possible_sums(table, part, failed_size):
                    try:
                        return use(file, sums)
                    except (pa.ArrowException, OSError, KeyError, ValueError) as error:
                        failure = error
        if failure is not None:
            if str(failure).startswith("s3://") or getattr(failure, "errno", None) == errno.ESTALE:
                raise failure  # the storage has failed, and the file may be intact
            self._damage.add(name, failure)
        return None

    def _possible_sums(self, table: str, part: Part, size: int) -> Iterator[Checksums | None]:
        """The checksums that a file of this size may have. Two writers may each have thinned it."""
        listed = self._sums_of(table, part)
        if listed is None or size >= listed.size:
            yield listed
            return
        key = part.name(table), size
        if key not in self._thinned:
            self._thinned = defaultdict(list)
            for version in inventory.thinned_versions(self._storage):
                self._thinned[version.file, version.size].append(version)
        if key not in self._thinned:
            yield listed
        for version in self._thinned.get(key, ()):
            if version.name not in self._thinned_sums:
                try:
                    self._thinned_sums[version.name] = version.read(self._storage)
                except (ValueError, KeyError, FileNotFoundError) as error:
                    self._damage.add(version.name, error)
            yield self._thinned_sums.get(version.name)

    def _in_folder(self, table: str) -> set[Part]:
        if table not in self._present:
            found = layout.parts(self._storage, table)
            self._present[table] = {part for part in found if part.last <= self._flushed}
        return self._present[table]

    def _in_any_folder(self) -> list[Part]:
        return sorted({part for table in SCHEMAS for part in self._in_folder(table)})

    def _sums_of(self, table: str, part: Part) -> Checksums | None:
        listed = self._lists.get(part)
        if listed is None:
            return None
        if part not in self._sums:
            try:
                self._sums[part] = listed.read(self._storage)
            except (ValueError, FileNotFoundError) as error:
                self._damage.add(listed.name, error)
                self._sums[part] = {}
        return self._sums[part].get(table)

    @functools.cached_property
    def _lists(self) -> dict[Part, FileList]:
        found = inventory.file_lists(self._storage)
        lists = {each.part: each for each in found if each.part.last <= self._flushed}
        if self._listed_from is not None:
            if EMPTY not in lists:
                self._report_lost_list(EMPTY)
            for first, last in layout.gaps(lists, self._listed_from, self._flushed):
                unlisted = [part for part in self._in_any_folder() if first < part.last <= last]
                for part in unlisted or [Part(first, last)]:
                    self._report_lost_list(part)
        shares = {(part.first, part.last, part.share) for part in lists}
        for first, last, count in {(part.first, part.last, part.shares) for part in lists}:
            for share in range(count + 1):
                if (first, last, share) not in shares:
                    self._report_lost_list(self._share(first, last, share, count))
        return lists

    def _share(self, first: int, last: int, share: int, shares: int) -> Part:
        """The `Part` of a shard's files whose list is lost. Its steps are known if one is left."""
        own = (part for part in self._in_any_folder() if (part.first, part.share) == (first, share))
        return next(own, Part(first, last, share=share, shares=shares))

    def _report_lost_list(self, part: Part) -> None:
        tables = [table for table in SCHEMAS if part in self._in_folder(table)]
        self._damage.add(FileList.of(part, tables).name, MISSING)


def _read_batches(
    file: Any, schema: pa.Schema, wanted: pa.Schema, where: Filter, contents: Contents
) -> Iterator[pa.RecordBatch]:
    """Read the batches of an Arrow file that have a wanted row, and little of the others."""
    whole = pa.ipc.open_file(file)
    stored = whole.schema.names
    # An older file lacks columns, and a newer one has more. One that does both is neither.
    if not (set(stored) <= set(schema.names) or set(stored) >= set(schema.names)):
        raise KeyError(f"its columns are {', '.join(stored)}")

    @functools.cache
    def reader(*names: str) -> Any:
        indices = [index for index, name in enumerate(stored) if name in names]
        options = pa.ipc.IpcReadOptions(included_fields=indices, use_threads=False)
        return pa.ipc.open_file(file, options=options)

    def read(index: int, *names: str) -> pa.RecordBatch:
        return _valid(reader(*names).get_batch(index))

    def has_a_wanted_entry(index: int) -> bool:
        """Whether a batch holds a wanted tensor. Rows are sorted by tensor, so most don't."""
        if index not in contents:
            contents[index] = pc.unique(read(index, "entry")["entry"])
        return _count(where["entry"](contents[index])) > 0

    tested = pa.schema([schema.field(name) for name in where])
    for index in range(whole.num_record_batches):
        if "entry" in where and not has_a_wanted_entry(index):
            continue
        passing = filters.mask(where, _with_columns(read(index, *where), tested)) if where else None
        if passing is None or (count := _count(passing)) == len(passing):
            yield _with_columns(read(index, *wanted.names), wanted)
        elif count:
            yield _with_columns(read(index, *wanted.names).filter(passing), wanted)


def _count(mask: Any) -> int:
    """Count a mask's true values. `true_count` can crash the oldest pyarrow that we allow."""
    return int(pc.sum(mask, min_count=0).as_py())


def _with_columns(batch: pa.RecordBatch, wanted: pa.Schema) -> pa.RecordBatch:
    """Put the columns in the wanted order. One that is newer than the file is all nulls."""

    def newer(field: pa.Field) -> pa.Array:
        is_a_role = field.name == "role"  # such a job had one role
        return pa.repeat("", len(batch)) if is_a_role else pa.nulls(len(batch), field.type)

    present = batch.schema.names
    columns = [batch[field.name] if field.name in present else newer(field) for field in wanted]
    return pa.RecordBatch.from_arrays(columns, names=wanted.names)


def _valid(batch: pa.RecordBatch) -> pa.RecordBatch:
    batch.validate(full=True)
    return batch
