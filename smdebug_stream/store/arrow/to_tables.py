"""Turns the stream's records into rows of the public tables. from_tables.py turns them back.

Nothing is lost on the way, so a replay sees what the rules saw live. Most records are one row.
These are more:

    a step            rows of `steps`, `scheduling`, `budget` and `signals` for each rank, of
                      `stats` for each rank and tensor, and of `spans` for each phase
    a step's "follow" part, which holds what was saved after the step had ended
                      rows of `stats`, and a "follow" event in place of a row of `steps`
    a digest          a row of `digests`, and one of `merged` for each tensor
    a "spans" event   a row of `events` that keeps its place, and a row of `spans` for each span
    a "system" event  the same, with a row of `system` for each sample

All rows of one record have its `position`.
"""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import pyarrow as pa

from ...events.catalog import Catalog
from ...events.records import (
    Alert,
    CatalogRecord,
    DigestRecord,
    Event,
    Metric,
    Record,
    StepRecord,
    TensorChunk,
    fields_of,
    json_safe,
)
from ..log_format import digest_data
from . import step_tables
from .schemas import JSON_COLUMNS, SCHEMAS

PositionedRecord = tuple[int, Record]
"""A record and its position."""
Row = dict[str, Any]
Rows = Iterator[tuple[str, Row]]
"""Rows, each with the name of its table."""

LISTED_AT_ONCE = 4096
_TABLE_OF = {Alert: "alerts", Metric: "metrics", TensorChunk: "tensors"}


def to_tables(
    records: Iterable[PositionedRecord], catalog: Catalog, only: str | None = None
) -> dict[str, pa.Table]:
    """Build all tables that get a row, or `only` one. New tensors are added to `catalog`."""

    def wanted(table: str) -> bool:
        return only is None or only == table

    rows: dict[str, list[Row]] = defaultdict(list)
    steps: list[tuple[int, StepRecord]] = []
    digests: list[tuple[int, DigestRecord]] = []
    for position, record in records:
        if isinstance(record, StepRecord):
            steps.append((position, record))
        elif isinstance(record, DigestRecord):
            digests.append((position, record))
        for table, row in _rows(record, catalog):
            if wanted(table):
                texts = {
                    name: json.dumps(json_safe(row[name])) for name in JSON_COLUMNS.get(table, ())
                }
                rows[table].append({**row, **texts, "position": position})
    tables = {name: pa.Table.from_pylist(rows[name], SCHEMAS[name]) for name in rows}

    # These have too many rows to make one by one.
    tables |= step_tables.of_reports(steps, wanted)
    if wanted("stats") and any(len(record.rows) for _, record in steps):
        tables["stats"] = step_tables.stats(steps, catalog)
    if wanted("merged") and digests:
        tables["merged"] = step_tables.merged(digests, catalog)
    if wanted("spans"):
        spans = step_tables.with_phases(tables.get("spans"), steps)
        if spans is not None:
            tables["spans"] = spans
    return tables


def iter_rows(name: str, table: pa.Table | None) -> Iterator[tuple[int, Row]]:
    """Iterate over a table as (position, row), with its JSON columns parsed."""
    if table is None:
        return
    for batch in table.to_batches(1 if name == "digests" else LISTED_AT_ONCE):
        for row in batch.to_pylist():
            for column in JSON_COLUMNS.get(name, ()):
                row[column] = json.loads(row[column])
            yield row.pop("position"), row


def _rows(record: Record, catalog: Catalog) -> Rows:
    """The rows of a record that are made one by one. Fields that a table lacks are ignored."""
    if isinstance(record, CatalogRecord):
        for entry in record.entries:
            yield "catalog", fields_of(entry) | {"entry": catalog.intern(entry)}
    elif isinstance(record, StepRecord):
        if record.part == "follow":
            data = {"world": record.world, "batch": record.key.batch}
            fields = {"kind": "follow", "time": record.time, "rank": record.reports[0].rank}
            yield "events", record.key._asdict() | fields | {"data": data}
    elif isinstance(record, DigestRecord):
        yield "digests", record.key._asdict() | fields_of(record) | {"data": digest_data(record)}
    elif isinstance(record, Event):
        yield from _rows_of_event(record)
    else:
        yield _TABLE_OF[type(record)], fields_of(record)


def _rows_of_event(event: Event) -> Rows:
    fields = fields_of(event)
    if event.kind == "spans":
        yield "events", fields | {"data": {}}
        for span in event.data["spans"]:
            yield "spans", fields | span
    elif event.kind == "system":
        host = event.data["host"]
        yield "events", fields | {"data": {"host": host}}
        for name, value in event.data["samples"].items():
            yield "system", fields | {"host": host, "name": name, "value": value}
    else:
        yield "events", fields
