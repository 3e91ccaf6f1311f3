"""The rows of `spans` that come from steps: one for each stretch of a phase."""

from __future__ import annotations

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...events.records import MODES, PHASES, StepRecord
from ...protocol import phase_marks
from .schemas import SCHEMAS

NUMBERS_A_SPAN = 3
"""In a report's marks: the phase, and when it began and ended. A space follows each."""
MICROSECONDS = 1e6


def with_phases(spans: pa.Table | None, steps: list[tuple[int, StepRecord]]) -> pa.Table | None:
    """Add each phase of these steps, which are given with their positions."""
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


def without_phases(spans: pa.Table | None) -> pa.Table | None:
    """The rows that came as events."""
    if spans is None:
        return None
    return spans.filter(pc.not_equal(spans["category"], phase_marks.CATEGORY))
