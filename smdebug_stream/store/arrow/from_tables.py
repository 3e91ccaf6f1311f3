"""Turns rows of the public tables back into records. to_tables.py says how they correspond."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, groupby
from operator import itemgetter

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...events import phase_marks
from ...events import rows as R
from ...events.catalog import TensorInfo
from ...events.records import (
    PHASES,
    Alert,
    CatalogRecord,
    DigestRecord,
    Event,
    Metric,
    Report,
    StepKey,
    StepRecord,
    TensorChunk,
)
from ...events.serialization import from_builtins
from ...events.signals import Signals
from ..log_format import to_digest
from .schemas import SCHEMAS
from .to_tables import PositionedRecord, Row, iter_rows

_CELLS = {"entry": R.ENTRY, **R.COUNTS, **R.MEASURES}
ROW_COLUMNS = (*_CELLS, "fingerprint")
"""The columns of `stats` that `to_rows` needs."""
_position = itemgetter(0)


def to_rows(stats: pa.Table, order: R.Array) -> R.Array:
    """Convert the rows of `stats` at these indices to a read-only array of `events.rows`."""
    rows = np.empty((len(order), R.WIDTH))
    for name, cell in _CELLS.items():
        rows[:, cell] = stats[name].to_numpy()[order]
    R.fingerprints(rows)[:] = stats["fingerprint"].fill_null(0).to_numpy()[order]
    rows.flags.writeable = False
    return rows


def to_chunk(row: Row) -> TensorChunk:
    return TensorChunk(**{**row, "shape": tuple(row["shape"])})


def to_entry(row: Row) -> TensorInfo:
    return from_builtins(row, TensorInfo)


def to_records(tables: Mapping[str, pa.Table]) -> Iterator[PositionedRecord]:
    """The records in these tables, in the order of the stream."""

    def rows(name: str) -> Iterator[tuple[int, Row]]:
        return iter_rows(name, tables.get(name))

    stats = _StatsRows(tables.get("stats"))
    spans = _grouped(iter_rows("spans", _without_phases(tables.get("spans"))))
    samples = _grouped(rows("system"))
    signals = _signals(chain(rows("signals"), rows("more_signals")))
    sources: list[Iterable[PositionedRecord]] = [
        _catalogs(rows("catalog")),
        _steps(rows("steps"), chain(rows("scheduling"), rows("budget"), signals), stats),
        _events(rows("events"), stats, spans, samples),
        ((position, Alert.from_dict(row)) for position, row in rows("alerts")),
        ((position, Metric(**row)) for position, row in rows("metrics")),
        ((position, _digest(row)) for position, row in rows("digests")),
        ((position, to_chunk(row)) for position, row in rows("tensors")),
    ]
    return heapq.merge(*sources, key=_position)


def _digest(row: Row) -> DigestRecord:
    key = StepKey(*(row[name] for name in StepKey._fields))
    return to_digest(key, row["time"], row["world"], row["data"])


def _grouped(rows: Iterable[tuple[int, Row]]) -> dict[int, list[Row]]:
    groups: dict[int, list[Row]] = defaultdict(list)
    for position, row in rows:
        groups[position].append(row)
    return groups


class _StatsRows:
    """The rows of `stats`, which are stored by tensor, sorted back into their original order."""

    def __init__(self, table: pa.Table | None) -> None:
        if table is None:
            table = SCHEMAS["stats"].empty_table()
        positions = table["position"].to_numpy()
        ranks = table["rank"].to_numpy()
        order = np.lexsort((table["order"].to_numpy(), ranks, positions))  # by the last key first
        self._positions = positions[order]
        self._ranks = ranks[order]
        self._rows = to_rows(table, order)

    def at(self, position: int, reports: list[Report]) -> tuple[R.Array, R.Array]:
        """The rows of the step at this position in the stream, and how many each rank has."""
        first, end = np.searchsorted(self._positions, [position, position + 1])
        ranks = [report.rank for report in reports]
        end_of_rank = np.searchsorted(self._ranks[first:end], ranks, side="right")
        return self._rows[first:end], np.diff(end_of_rank, prepend=0)


def _catalogs(rows: Iterable[tuple[int, Row]]) -> Iterator[PositionedRecord]:
    for position, entries in _grouped(rows).items():
        yield position, CatalogRecord([to_entry(row) for row in entries])


def _signals(rows: Iterable[tuple[int, Row]]) -> Iterator[tuple[int, Row]]:
    """Each report's `Signals`, from its rows in both of their tables."""
    known: dict[tuple[int, int], Row] = defaultdict(dict)
    for position, row in rows:
        known[position, row["rank"]].update(item for item in row.items() if item[1] is not None)
    for (position, rank), fields in known.items():
        yield position, {"rank": rank, "signals": from_builtins(fields, Signals)}


def _report(row: Row) -> Report:
    """Rebuild a report, without its phase marks, which are stored in `spans`."""
    fields = {name: row[name] for name in Report._fields if name in row}
    return Report(**fields, phases=tuple(row[phase] for phase in PHASES))


def _steps(
    rows: Iterable[tuple[int, Row]], further_rows: Iterable[tuple[int, Row]], stats: _StatsRows
) -> Iterator[PositionedRecord]:
    """`further_rows` have the fields of a report that `steps` has no columns for."""
    further: dict[tuple[int, int], Row] = defaultdict(dict)
    for position, row in further_rows:
        further[position, row["rank"]] |= row
    for position, placed in groupby(rows, key=_position):
        of_ranks = [row for _, row in placed]
        first = of_ranks[0]
        reports = [_report(row | further.get((position, row["rank"]), {})) for row in of_ranks]
        values, counts = stats.at(position, reports)
        record = StepRecord(
            key=StepKey(*(first[name] for name in StepKey._fields)),
            time=first["time"],
            world=first["world"],
            part="late" if first["late"] else "main",
            reports=reports,
            counts=counts,
            rows=values,
        )
        yield position, record


def _follow_part(position: int, event: Row, stats: _StatsRows) -> StepRecord:
    reports = [Report(event["rank"])]
    values, counts = stats.at(position, reports)
    return StepRecord(
        key=StepKey(
            event["attempt"], "train", event["step"], event["data"]["batch"], event["role"]
        ),
        time=event["time"],
        world=event["data"]["world"],
        part="follow",
        reports=reports,
        counts=counts,
        rows=values,
    )


def _events(
    rows: Iterable[tuple[int, Row]],
    stats: _StatsRows,
    spans: Mapping[int, list[Row]],
    samples: Mapping[int, list[Row]],
) -> Iterator[PositionedRecord]:
    for position, row in rows:
        if row["kind"] == "follow":
            yield position, _follow_part(position, row, stats)
            continue
        if row["kind"] == "spans":
            row["data"]["spans"] = [_span(span) for span in spans.get(position, ())]
        elif row["kind"] == "system":
            of_host = samples.get(position, ())
            row["data"]["samples"] = {sample["name"]: sample["value"] for sample in of_host}
        yield position, Event(**row)


def _span(row: Row) -> Row:
    """Drop the attempt, role and rank, which the span's event has."""
    return {name: value for name, value in row.items() if name not in ("attempt", "role", "rank")}


def _without_phases(spans: pa.Table | None) -> pa.Table | None:
    """The rows of `spans` that came from "spans" events, and not from a step's phase marks."""
    if spans is None:
        return None
    return spans.filter(pc.not_equal(spans["category"], phase_marks.CATEGORY))
