"""Thins one public file: picks the rows that stay, and encodes them as a smaller Arrow file.

Steps are cut into windows of `every`. Each rank's tensor keeps its first reading in each window. So
one that is read at each step is left at every n-th, and one that takes turns with others is kept
too. Windows are powers of two, so thinning twice leaves what thinning once by the larger would.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...events.rows import Array
from ..thinned import NO_DETAIL, Thinned
from .file_writer import OPTIONS, TENSOR_BATCH_BYTES

DETAIL_TABLES = ("stats", "spans", "tensors")
"""The tables that are thinned. All others stay whole."""
WHOLE_COLLECTIONS = ("losses/", "scalars/")
_SERIES = ("attempt", "mode", "role", "rank", "tensor")
"""The columns that tell one series of readings from another, as far as a table has them."""


class AttemptSteps(NamedTuple):
    """Steps `first` to `last` of an attempt."""

    attempt: int
    first: int
    last: int


class Kept(NamedTuple):
    """What stays whole, besides losses and scalars."""

    steps: Sequence[AttemptSteps]
    weights: Sequence[str]
    """Each role's weight whose fingerprints on rank 0 tell from where a restarted job goes on."""
    evidence: bool = True
    """Whether the tensors that were saved for an alert stay."""

    def outside(self, ranges: Sequence[AttemptSteps], every: int) -> Iterator[Thinned]:
        """The stretches of these ranges that are not kept whole."""
        for attempt, first, last in ranges:
            for whole in sorted(self.steps):
                if whole.attempt == attempt and whole.last >= first and whole.first <= last:
                    if whole.first > first:
                        yield Thinned(attempt, first, whole.first - 1, every)
                    first = whole.last + 1
            if first <= last:
                yield Thinned(attempt, first, last, every)


class ThinnedFile(NamedTuple):
    """The result of thinning a file."""

    data: bytes | None
    """None if all rows stay."""
    steps: list[AttemptSteps]
    """The steps that the file had."""
    firsts: pa.Table | None
    """The first readings in its last window, which may go on in the next file."""


def step_ranges(rows: pa.Table) -> list[AttemptSteps]:
    """The lowest and highest step of each attempt in a table, for each role that it has."""
    group = [name for name in ("attempt", "role") if name in rows.column_names]
    ends = (
        rows.select([*group, "step"])
        .drop_null()
        .group_by(group)
        .aggregate([("step", "min"), ("step", "max")])
    )
    return [
        AttemptSteps(row["attempt"], row["step_min"], row["step_max"]) for row in ends.to_pylist()
    ]


def thin(file: Any, every: int, kept: Kept, earlier: pa.Table | None) -> ThinnedFile:
    """Thin an Arrow file. `earlier` is the `firsts` of the file before it, at the same `every`."""
    reader = pa.ipc.open_file(file, options=pa.ipc.IpcReadOptions(use_threads=False))
    wanted = [
        index
        for index, name in enumerate(reader.schema.names)
        if name in (*_SERIES, "step", "alert")
    ]
    options = pa.ipc.IpcReadOptions(included_fields=wanted, use_threads=False)
    keys = pa.ipc.open_file(file, options=options).read_all()
    stays, firsts = _stays_whole(keys, kept), earlier
    if every != NO_DETAIL and not stays.all():
        is_first, firsts = _first_readings(keys, every, earlier)
        stays |= is_first
    return ThinnedFile(None if stays.all() else _encode(reader, stays), step_ranges(keys), firsts)


def _stays_whole(keys: pa.Table, kept: Kept) -> Array:
    tests = [pc.is_null(keys["step"])]
    if "tensor" in keys.column_names:
        tests += [pc.starts_with(keys["tensor"], prefix) for prefix in WHOLE_COLLECTIONS]
    if "alert" in keys.column_names:
        tests += [pc.not_equal(keys["alert"], "")] if kept.evidence else []
    elif "tensor" in keys.column_names and kept.weights:
        is_marker = pc.is_in(keys["tensor"], pa.array(kept.weights))
        tests.append(pc.and_(is_marker, pc.equal(keys["rank"], 0)))
    stays = np.array(functools.reduce(pc.or_kleene, tests).fill_null(False), bool)
    attempts, steps = (keys[name].fill_null(0).to_numpy() for name in ("attempt", "step"))
    lowest, highest = (steps.min(), steps.max()) if len(steps) else (0, 0)
    for attempt, first, last in kept.steps:
        if first <= highest and last >= lowest:
            stays |= (attempts == attempt) & (steps >= first) & (steps <= last)
    return stays


def _first_readings(keys: pa.Table, every: int, earlier: pa.Table | None) -> tuple[Array, pa.Table]:
    series = [name for name in _SERIES if name in keys.column_names]
    rows = keys.select([*series, "step"])
    rows = rows.append_column("window", pc.divide(rows["step"], every))
    is_alike = earlier is not None and earlier.schema == rows.schema  # or it has no `role`
    known = rows if not is_alike else pa.concat_tables([earlier, rows])
    firsts = known.group_by([*series, "window"], use_threads=False).aggregate([("step", "min")])
    firsts = firsts.select([*series, "step_min", "window"]).rename_columns(rows.column_names)
    numbered = rows.append_column("row", pa.array(np.arange(len(rows))))
    found = numbered.join(firsts, [*series, "step"], join_type="left semi", use_threads=False)
    is_first = np.zeros(len(rows), bool)
    is_first[found["row"].to_numpy()] = True
    of_role = [name for name in series if name == "role"]
    last = rows.group_by(["attempt", *of_role]).aggregate([("window", "max")])
    return is_first, firsts.filter(pc.is_in(firsts["window"], last["window_max"].combine_chunks()))


def _encode(reader: Any, stays: Array) -> bytes:
    """Copy the rows that stay, a batch at a time. Small batches are joined, to compress well."""
    sink = pa.BufferOutputStream()
    with pa.ipc.new_file(sink, reader.schema, options=OPTIONS) as writer:
        pending, size, start = [], 0, 0
        for index in range(reader.num_record_batches):
            batch = reader.get_batch(index)
            pending.append(batch.filter(stays[start : start + len(batch)]))
            start += len(batch)
            size += pending[-1].nbytes
            if size >= TENSOR_BATCH_BYTES or index == reader.num_record_batches - 1:
                if len(joined := pa.Table.from_batches(pending).combine_chunks()):
                    writer.write_table(joined)
                pending, size = [], 0
    return bytes(sink.getvalue())
