"""The tables that have a row for each rank or tensor of a step, made a column at a time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from msgspec.structs import astuple

from ..events import rows as R
from ..events.catalog import Catalog
from ..events.records import MODES, PHASES, DigestRecord, Report, StepRecord
from ..events.signals import NO_SIGNALS, Signals
from ..events.step import missing_label
from .schemas import SCHEMAS

Steps = Sequence[tuple[int, StepRecord]]
"""With their positions."""
_OF_REPORTS = ("steps", "scheduling", "budget", "signals")


def of_reports(steps: Steps, wanted: Callable[[str], bool]) -> dict[str, pa.Table]:
    """Those of the wanted tables that get a row."""
    steps = [(position, record) for position, record in steps if record.part != "follow"]
    reports = [report for _, record in steps for report in record.reports]
    if not reports or not any(map(wanted, _OF_REPORTS)):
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
    }
    if wanted("signals") and any(has_a_row["signals"]):
        by_field = zip(*map(astuple, columns["signals"]), strict=True)
        columns |= dict(zip(Signals.__struct_fields__, by_field, strict=True))
    tables = {}
    for name, rows in has_a_row.items():
        if wanted(name) and any(rows):
            table = _table(name, columns)
            tables[name] = table if all(rows) else table.filter(rows)
    return tables


def stats(steps: Steps, catalog: Catalog) -> pa.Table:
    """Sorted by tensor, which compresses well and lets a reader of one tensor skip most batches."""
    records = [record for _, record in steps]
    rows = np.concatenate([each.rows for each in records]) if len(records) > 1 else records[0].rows

    # For each row as it came: its report, and its place among that report's rows.
    rows_of_report = np.concatenate([record.counts for record in records]).astype(np.int64)
    start_of_report = np.cumsum(rows_of_report) - rows_of_report
    rank_of_report = [report.rank for record in records for report in record.reports]
    step_of_report = np.repeat(np.arange(len(records)), [len(each.reports) for each in records])

    name_of_entry, names = catalog.codes("name")
    narrowest = np.uint16 if len(names) < 2**16 else np.int64  # NumPy sorts 16 bits by radix
    name = name_of_entry.astype(narrowest)[rows[:, R.ENTRY].astype(np.intp)]
    by_name = np.argsort(name, kind="stable")
    report = np.repeat(np.arange(len(rows_of_report)), rows_of_report)[by_name]
    owner = step_of_report[report]
    rows = rows.take(by_name, axis=0)
    fingerprints = R.fingerprints(rows).copy()
    columns = {
        **_keys(steps, owner),
        **_numbers(rows, catalog),
        "late": np.array([record.part == "late" for record in records])[owner],
        "rank": np.array(rank_of_report, np.int32)[report],
        "fingerprint": pa.array(fingerprints, mask=fingerprints == 0),
        "order": (by_name - start_of_report[report]).astype(np.int32),
    }
    return _table("stats", columns)


def merged(digests: Sequence[tuple[int, DigestRecord]], catalog: Catalog) -> pa.Table:
    counts = [len(record.merged) for _, record in digests]
    rows = np.concatenate([record.merged for _, record in digests])
    order = np.concatenate([np.arange(count) for count in counts])
    owner = np.repeat(np.arange(len(digests)), counts)
    return _table("merged", {**_keys(digests, owner), **_numbers(rows, catalog), "order": order})


def _keys(placed: Sequence[tuple[int, Any]], owner: R.Array) -> dict[str, Any]:
    """`owner` says which record each row is of."""
    keys = [record.key for _, record in placed]
    modes = np.array([MODES.index(key.mode) for key in keys], np.int32)
    return {
        "position": np.array([position for position, _ in placed])[owner],
        "attempt": np.array([key.attempt for key in keys], np.int32)[owner],
        "mode": pa.array(MODES).take(modes[owner]),
        "step": np.array([key.step for key in keys])[owner],
        "batch": np.array([key.batch for key in keys])[owner],
    }


def _numbers(rows: R.Array, catalog: Catalog) -> dict[str, Any]:
    entry = rows[:, R.ENTRY].astype(np.int32)
    name_of_entry, names = catalog.codes("name")
    return {
        "entry": entry,
        "tensor": pa.array(names, pa.string()).take(name_of_entry[entry]),
        **{name: rows[:, cell].astype(np.int64) for name, cell in R.COUNTS.items()},
        **{name: rows[:, cell].copy() for name, cell in R.MEASURES.items()},
    }


def _table(name: str, columns: dict[str, Any]) -> pa.Table:
    schema = SCHEMAS[name]
    return pa.table({column: columns[column] for column in schema.names}, schema)
