"""Reads steps back from the shards' shares of a seal, which together may be gigabytes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Iterator

import numpy as np
import pyarrow as pa

from ..events.records import StepRecord
from ..events.step import of_ranks
from .arrow import from_tables
from .arrow.to_tables import Placed
from .files import filters
from .files.layout import Part, Segment
from .files.public_files import PublicFiles

_OF_A_RECORD = ("steps", "stats", "scheduling", "budget", "signals")
TABLES = (*_OF_A_RECORD, "spans")
"""Those that shards write."""
REPORTS_AT_ONCE = 4096


def records(
    files: PublicFiles, shares: list[Part], start: int, steps: range | None, skipped: Container[int]
) -> Iterator[Placed]:
    """Whole records, from the position `start` on, but for those at the `skipped` ones."""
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
            yield from _at(files, shares, window)
            window, reports = [], 0
    if window:
        yield from _at(files, shares, window)


def in_place_of(
    files: PublicFiles, segment: Segment, steps: range | None, given: Container[tuple[int, int]]
) -> Iterator[list[Placed]]:
    """What a segment's pieces held, without the positions and ranks that were `given` already."""
    shares = [part for part in files.parts("steps") if part.share]
    shares = [part for part in shares if part.first <= segment.first < part.last]
    for position, record in records(files, shares, segment.first, steps, ()):
        if position >= segment.last:
            return
        assert isinstance(record, StepRecord)
        is_new = [(position, report.rank) not in given for report in record.reports]
        if any(is_new):
            yield [(position, of_ranks(record, np.flatnonzero(is_new)))]


def _at(files: PublicFiles, shares: list[Part], positions: list[int]) -> Iterator[Placed]:
    where = {"position": filters.among(positions)}
    tables = {}
    for name in _OF_A_RECORD:
        found = [
            files.read(name, part, None, where) for part in shares if part in files.parts(name)
        ]
        if found:
            tables[name] = pa.concat_tables(found)
    tables["steps"] = tables["steps"].sort_by([("position", "ascending"), ("rank", "ascending")])
    return from_tables.to_records(tables)
