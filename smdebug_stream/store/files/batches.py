"""Reads those batches of an Arrow file that have a wanted row, and little of the others."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from . import filters
from .filters import Filter

Contents = dict[int, Any]
"""By batch, its distinct entries. They are noted on the way, so a later read can pass it over."""


def read_batches(
    file: Any, schema: pa.Schema, wanted: pa.Schema, where: Filter, contents: Contents
) -> Iterator[pa.RecordBatch]:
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
        """Rows are sorted by tensor, so most batches have none."""
        if index not in contents:
            contents[index] = pc.unique(read(index, "entry")["entry"])
        return _count(where["entry"](contents[index])) > 0

    for index in range(whole.num_record_batches):
        if "entry" in where and not has_a_wanted_entry(index):
            continue
        passing = filters.mask(where, read(index, *where)) if where else None
        if passing is None or (count := _count(passing)) == len(passing):
            yield _with_columns(read(index, *wanted.names), wanted)
        elif count:
            yield _with_columns(read(index, *wanted.names).filter(passing), wanted)


def _count(mask: Any) -> int:
    """`true_count` can crash the process in the oldest pyarrow that we allow."""
    return int(pc.sum(mask, min_count=0).as_py())


def _with_columns(batch: pa.RecordBatch, wanted: pa.Schema) -> pa.RecordBatch:
    """In the order wanted. A column that was added after the file was written is null."""
    present = batch.schema.names
    columns = [
        batch[field.name] if field.name in present else pa.nulls(len(batch), field.type)
        for field in wanted
    ]
    return pa.RecordBatch.from_arrays(columns, names=wanted.names)


def _valid(batch: pa.RecordBatch) -> pa.RecordBatch:
    batch.validate(full=True)
    return batch
