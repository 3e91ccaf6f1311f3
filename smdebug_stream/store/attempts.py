"""Joins the attempts of a restarted job into one training history.

An *attempt* is one start of the job's ranks. It continues the history from the step that had the
weights that it begins with. If no step had them, it keeps its own step numbers, or is appended if
those begin again at 0.
"""

from __future__ import annotations

import glob
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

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
    is_matched: bool = False
    """Whether an earlier step had the weights that the attempt began with."""


def join_attempts(table: ReadTable) -> list[AttemptRange]:
    """The ranges of steps, in order, that led to the last weights."""
    return [*histories(table)][-1]


def histories(table: ReadTable) -> Iterator[list[AttemptRange]]:
    """The history as it was before any step, and then after each attempt that trained."""
    rows = table("steps", ["attempt", "mode", "step"])
    trained = rows.filter(pc.equal(rows["mode"], "train"))
    spans = trained.group_by("attempt").aggregate([("step", "min"), ("step", "max")])
    fingerprints = _fingerprints(table) if len(spans) > 1 else {}
    history: list[AttemptRange] = []
    yield history
    for span in spans.sort_by("attempt").to_pylist():
        attempt, first = span["attempt"], span["step_min"]
        begins = _step_with(fingerprints.get(attempt, {}).get(first), history, fingerprints)
        is_matched = begins is not None
        if begins is None:
            begins = first if first or not history else history[-1].steps.stop + history[-1].shift
        history = [
            each._replace(steps=range(each.steps.start, min(each.steps.stop, begins - each.shift)))
            for each in history
            if each.steps.start + each.shift < begins
        ]
        steps = range(first, span["step_max"] + 1)
        history.append(AttemptRange(attempt, steps, begins - first, is_matched))
        yield history


def resumed_from(table: ReadTable) -> dict[int, tuple[int, int]]:
    """By attempt, the last earlier attempt and step that began with the same weights, if any."""
    last_with: dict[int, tuple[int, int]] = {}
    sources = {}
    for attempt, own in sorted(_fingerprints(table).items()):
        if (first := own[min(own)]) and first in last_with:
            sources[attempt] = last_with[first]
        last_with |= {own[step]: (attempt, step) for step in sorted(own)}
    return sources


def marker_weight(catalog: Iterable[Mapping[str, Any]]) -> str | None:
    """The weight by which steps are recognized: the last that is trained. Thinning keeps it."""
    names = [each["name"] for each in catalog if each["requires_grad"] and each["optimized"]]
    return next((name for name in reversed(names) if name.startswith("weights/")), None)


def _step_with(
    fingerprint: int | None, history: list[AttemptRange], fingerprints: dict[int, dict[int, int]]
) -> int | None:
    """The last step of the history so far whose weights had this fingerprint as it began."""
    for kept in reversed(history):
        own = fingerprints.get(kept.attempt, {})
        alike = [step for step, each in own.items() if each == fingerprint and step in kept.steps]
        if alike:
            return max(alike) + kept.shift
    return None


def _fingerprints(table: ReadTable) -> dict[int, dict[int, int]]:
    """By attempt and step, the fingerprint of the `marker_weight` on rank 0."""
    weight = marker_weight(table("catalog", ["name", "requires_grad", "optimized"]).to_pylist())
    if weight is None:
        return {}
    columns = ["attempt", "step", "fingerprint"]
    rows = table("stats", [*columns, "mode", "rank"], tensors=glob.escape(weight))
    rows = rows.filter(pc.and_(pc.equal(rows["rank"], 0), pc.equal(rows["mode"], "train")))
    attempts, steps, fingerprints = (rows.drop_null()[column].to_numpy() for column in columns)
    by_attempt = {int(attempt): attempts == attempt for attempt in np.unique(attempts)}
    return {
        attempt: dict(zip(steps[own].tolist(), fingerprints[own].tolist(), strict=True))
        for attempt, own in by_attempt.items()
    }
