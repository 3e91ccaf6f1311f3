"""Joins the attempts of a restarted job into one training history.

An *attempt* is one start of the job's ranks. It continues the history from the step that had the
weights that it begins with. If no step had them, it keeps its own step numbers, or is appended if
those begin again at 0.
"""

from __future__ import annotations

import glob
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

ReadTable = Callable[..., pa.Table]
"""`Run.table`."""


class AttemptRange(NamedTuple):
    """The steps of one attempt that no later attempt did again."""

    attempt: int
    steps: range
    """As the attempt numbered them."""
    shift: int
    """Add this to get their numbers in the joined history."""


def join_attempts(table: ReadTable) -> list[AttemptRange]:
    """The ranges of steps, in order, that led to the last weights."""
    rows = table("steps", ["attempt", "mode", "step"])
    trained = rows.filter(pc.equal(rows["mode"], "train"))
    spans = trained.group_by("attempt").aggregate([("step", "min"), ("step", "max")])
    marks = _marks(table) if len(spans) > 1 else {}
    line: list[AttemptRange] = []
    for span in spans.sort_by("attempt").to_pylist():
        attempt, first = span["attempt"], span["step_min"]
        begins = _place_of(marks.get(attempt, {}).get(first), line, marks)
        if begins is None:
            begins = first if first or not line else line[-1].steps.stop + line[-1].shift
        line = [
            each._replace(steps=range(each.steps.start, min(each.steps.stop, begins - each.shift)))
            for each in line
            if each.steps.start + each.shift < begins
        ]
        line.append(AttemptRange(attempt, range(first, span["step_max"] + 1), begins - first))
    return line


def _place_of(
    mark: int | None, line: list[AttemptRange], marks: dict[int, dict[int, int]]
) -> int | None:
    """The last step of the history so far that began with the weights of this fingerprint."""
    for stretch in reversed(line):
        own = marks.get(stretch.attempt, {})
        alike = [step for step, each in own.items() if each == mark and step in stretch.steps]
        if alike:
            return max(alike) + stretch.shift
    return None


def _marks(table: ReadTable) -> dict[int, dict[int, int]]:
    """By attempt and step, the fingerprint of the last weight that is trained, on rank 0."""
    entries = table("catalog", ["name", "requires_grad", "optimized"]).to_pylist()
    names = [each["name"] for each in entries if each["requires_grad"] and each["optimized"]]
    weights = [name for name in names if name.startswith("weights/")]
    if not weights:
        return {}
    columns = ["attempt", "step", "fingerprint"]
    rows = table("stats", [*columns, "mode", "rank"], tensors=glob.escape(weights[-1]))
    rows = rows.filter(pc.and_(pc.equal(rows["rank"], 0), pc.equal(rows["mode"], "train")))
    attempts, steps, marks = (rows.drop_null()[column].to_numpy() for column in columns)
    by_attempt = {int(attempt): attempts == attempt for attempt in np.unique(attempts)}
    return {
        attempt: dict(zip(steps[own].tolist(), marks[own].tolist(), strict=True))
        for attempt, own in by_attempt.items()
    }
