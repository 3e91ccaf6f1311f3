"""Builds the tables that have a row for each rank, tensor or phase of a step.

They have too many rows to make one by one, so they are built a column at a time.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from msgspec.structs import asdict, astuple

from ...events import phase_marks
from ...events import rows as R
from ...events.catalog import Catalog
from ...events.records import MODES, PHASES, DigestRecord, Report, StepRecord
from ...events.signals import NO_SIGNALS, Signals
from ...events.step import missing_label
from .schemas import REPORT_TABLES, SCHEMAS

Steps = Sequence[tuple[int, StepRecord]]
"""Step records with their positions."""
NUMBERS_A_SPAN = 3
"""A span in `Report.marks` is its phase, its start and its end. A space follows each."""
MICROSECONDS = 1e6
_more_of = attrgetter(*set(SCHEMAS["more_signals"].names) & set(Signals.__struct_fields__))
_NO_MORE = _more_of(NO_SIGNALS)


def of_reports(steps: Steps, wanted: Callable[[str], bool]) -> dict[str, pa.Table]:
    """Build the wanted tables that have a row for each rank. Empty ones are left out."""
    steps = [(position, record) for position, record in steps if record.part != "follow"]
    reports = [report for _, record in steps for report in record.reports]
    if not reports or not any(map(wanted, REPORT_TABLES)):
        return {}
    owner = np.repeat(np.arange(len(steps)), [len(record.reports) for _, record in steps])
    columns: dict[str, Any] = dict(zip(Report._fields, zip(*reports, strict=True), strict=True))
    columns |= dict(zip(PHASES, zip(*columns["phases"], strict=True), strict=True))
    columns |= _keys(steps, owner)
    of_step = {
        "time": [record.time for _, record in steps],
        "world": [record.world for _, record in steps],
        "late": [record.part == "late" for _, record in steps],
        "missing": [missing_label(record) for _, record in steps],
    }
    columns |= {name: pa.array(values).take(owner) for name, values in of_step.items()}
    has_a_row = {
        "steps": [True] * len(reports),
        "scheduling": [each.descheduled is not None for each in reports],
        "budget": [each.outputs_every > 1 or each.device_cost is not None for each in reports],
        "signals": [each.signals != NO_SIGNALS for each in reports],
        "more_signals": [_more_of(each.signals) != _NO_MORE for each in reports],
    }
    if any(wanted(name) and any(has_a_row[name]) for name in ("signals", "more_signals")):
        by_field = zip(*map(astuple, columns["signals"]), strict=True)
        columns |= dict(zip(Signals.__struct_fields__, by_field, strict=True))
        columns["copies"] = [own and list(map(asdict, own)) for own in columns["copies"]]
    tables = {}
    for name, rows in has_a_row.items():
        if wanted(name) and any(rows):
            table = _table(name, columns)
            tables[name] = table if all(rows) else table.filter(rows)
    return tables


def stats(steps: Steps, catalog: Catalog) -> pa.Table:
    """Build `stats`, sorted by tensor. That compresses well, and lets readers skip most batches."""
    records = [record for _, record in steps]
    blocks = [record.rows for record in records]
    is_by_cell = len(blocks) == 1 and blocks[0].T.flags.c_contiguous
    cells = blocks[0].T if is_by_cell else R.by_cell(blocks)

    counts = np.concatenate([record.counts for record in records]).astype(np.int64)
    name_of_entry, names = catalog.codes("name")
    narrowest = np.uint16 if len(names) < 2**16 else np.int64  # NumPy sorts 16 bits by radix
    name = name_of_entry.astype(narrowest).take(cells[R.ENTRY].astype(np.int32))
    cells, report, order = _by_name(cells, name, counts)

    rank_of_report = [each.rank for record in records for each in record.reports]
    step_of_report = np.repeat(np.arange(len(records)), [len(each.reports) for each in records])
    owner = step_of_report.take(report)
    fingerprints = cells[R.FINGERPRINT].view(np.uint64)
    columns = {
        **_keys(steps, owner),
        **_numbers(cells, catalog),
        "late": _spread([record.part == "late" for record in records], owner, bool),
        "rank": np.array(rank_of_report, np.int32).take(report),
        "fingerprint": pa.array(fingerprints, mask=fingerprints == 0),
        "order": order,
    }
    return _table("stats", columns)


def _by_name(cells: R.Array, name: R.Array, counts: R.Array) -> tuple[R.Array, R.Array, R.Array]:
    """Sort `[cell, row]` by name. Also returns each row's report, and its index in that report."""
    reports, width = len(counts), int(counts[0])
    if (counts == width).all() and (name.reshape(reports, width) == name[:width]).all():
        # All have the same tensors in the same order, so only one report's need be sorted.
        places = np.argsort(name[:width], kind="stable").astype(np.int32)
        sorted_places = places.argsort()
        by_tensor = np.empty((R.WIDTH, width, reports))
        for source, target in zip(cells, by_tensor, strict=True):
            target[sorted_places] = source.reshape(reports, width).T
        report = np.tile(np.arange(reports), width)
        return by_tensor.reshape(R.WIDTH, -1), report, np.repeat(places, reports)
    by_name = np.argsort(name, kind="stable")
    report = np.repeat(np.arange(reports), counts)[by_name]
    first_of_report = np.cumsum(counts) - counts
    return cells.take(by_name, axis=1), report, (by_name - first_of_report[report]).astype(np.int32)


def merged(digests: Sequence[tuple[int, DigestRecord]], catalog: Catalog) -> pa.Table:
    counts = [len(record.merged) for _, record in digests]
    rows = np.concatenate([record.merged for _, record in digests])
    order = np.concatenate([np.arange(count) for count in counts])
    owner = np.repeat(np.arange(len(digests)), counts)
    return _table(
        "merged", {**_keys(digests, owner), **_numbers(rows.T.copy(), catalog), "order": order}
    )


def _keys(placed: Sequence[tuple[int, Any]], owner: R.Array) -> dict[str, Any]:
    """The position and step key columns. `owner` has the index of each row's record."""
    keys = [record.key for _, record in placed]
    modes = _spread([MODES.index(key.mode) for key in keys], owner, np.int32)
    roles = sorted({key.role for key in keys})
    return {
        "role": _texts(roles, _spread([roles.index(key.role) for key in keys], owner, np.int32)),
        "position": _spread([position for position, _ in placed], owner, np.int64),
        "attempt": _spread([key.attempt for key in keys], owner, np.int32),
        "mode": _texts(MODES, modes),
        "step": _spread([key.step for key in keys], owner, np.int64),
        "batch": _spread([key.batch for key in keys], owner, np.int64),
    }


def _spread(values: Sequence[int], owner: R.Array, dtype: type) -> R.Array:
    if len(set(values)) == 1:
        return np.full(len(owner), values[0], dtype)
    return np.array(values, dtype)[owner]


def _texts(texts: Sequence[str], codes: R.Array) -> pa.Array:
    """Look up each code's text, by runs: neighbours are mostly equal, and repeating is faster."""
    ends = np.flatnonzero(np.append(codes[1:] != codes[:-1], True)[: len(codes)]) + 1
    of_runs = pa.array(texts, pa.string()).take(codes[ends - 1])
    return pc.run_end_decode(pa.RunEndEncodedArray.from_arrays(ends, of_runs))


def _numbers(cells: R.Array, catalog: Catalog) -> dict[str, Any]:
    entry = cells[R.ENTRY].astype(np.int32)
    name_of_entry, names = catalog.codes("name")
    return {
        "entry": entry,
        "tensor": _texts(names, name_of_entry.take(entry)),
        **{name: cells[cell].astype(np.int64) for name, cell in R.COUNTS.items()},
        **{name: cells[cell] for name, cell in R.MEASURES.items()},
    }


def _table(name: str, columns: dict[str, Any]) -> pa.Table:
    schema = SCHEMAS[name]
    return pa.table({column: columns[column] for column in schema.names}, schema)


def with_phases(spans: pa.Table | None, steps: Steps) -> pa.Table | None:
    """Add a row to `spans` for each interval that a rank spent in one phase of a step."""
    marked = [
        (position, record.key, report)
        for position, record in steps
        for report in record.reports
        if report.marks
    ]
    if not marked:
        return spans
    positions, keys, reports = zip(*marked, strict=True)

    # All marks are parsed at once. `owner` says which report each span came from.
    texts = [report.marks for report in reports]
    numbers = np.fromstring("".join(texts), np.int64, sep=" ")
    phase, begin, end = numbers.reshape(-1, NUMBERS_A_SPAN).T
    owner = np.repeat(np.arange(len(texts)), [text.count(" ") // NUMBERS_A_SPAN for text in texts])

    def of_report(values: Any) -> Any:
        return np.array(values)[owner]

    columns = {
        "attempt": of_report([key.attempt for key in keys]),
        "role": pa.array([key.role for key in keys]).take(owner),
        "rank": of_report([report.rank for report in reports]),
        "step": of_report([key.step for key in keys]),
        "name": pa.array(PHASES).take(phase),
        "category": pa.repeat(phase_marks.CATEGORY, len(owner)),
        "track": pa.array(MODES).take(of_report([MODES.index(key.mode) for key in keys])),
        "start": of_report([report.start for report in reports]) + begin / MICROSECONDS,
        "duration": (end - begin) / MICROSECONDS,
        "args": pa.repeat("{}", len(owner)),
        "position": of_report(positions),
    }
    phases = pa.table(columns, SCHEMAS["spans"])
    return phases if spans is None else pa.concat_tables([spans, phases])
