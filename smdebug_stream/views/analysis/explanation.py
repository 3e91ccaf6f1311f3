"""Explains one incident in titled sections of plain text, for `explain` and the page."""

from __future__ import annotations

import glob
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow.compute as pc

from ...errors import Error
from ...events.assembler import Assembler
from ...events.changes import RECENT_STEPS, ChangeTracker
from ...events.one_line import on_one_line
from ...events.ranks import in_words, to_label
from ...events.records import Alert, DigestRecord, StepRecord
from ...events.step import Step
from ...store.arrow.schemas import STEP_TABLES
from ...store.inspection import Inspection
from ...store.run import Run, with_steps_of
from .. import wording
from ..triage import checkpoints
from ..triage.harm import onset
from . import reproducer
from .verdict import Incident

MAX_RANKS, MAX_ITEMS, MAX_FRAMES = 8, 12, 6
MAX_EVIDENCE_FIELDS = 40
MAX_VALUE_LENGTH = 200
STEPS_FOLLOWED = 3
MIN_ID_LENGTH = 4
_IN_OTHER_SECTIONS = ("origin", "stacks", "exits", "calls", "resolves", "changes")
_TABLES_OF_STEPS = (*STEP_TABLES, "events", "digests")
_COLUMNS = ("nan_count", "inf_count", "min", "max", "mean", "l2")

Section = tuple[str, list[str]]


def find_incident(incidents: list[Incident], wanted: str) -> Incident:
    """Find an incident by its number in the summary, or by a prefix of its id or an alert's."""
    numbered = {str(number): each for number, each in enumerate(incidents, 1)}
    if incident := numbered.get(wanted or "1"):
        return incident
    for incident in incidents if len(wanted) >= MIN_ID_LENGTH else ():
        ids = [incident.lead.incident, *(alert.id for alert in incident.alerts)]
        if any(each.startswith(wanted.lower()) for each in ids):
            return incident
    known = [
        f"{number} ({each.lead.rule}, {each.lead.incident})" for number, each in numbered.items()
    ]
    raise Error(f"no incident is called {wanted!r}; there are {', '.join(known[:MAX_ITEMS])}")


def explain_incident(
    run: Inspection, incident: Incident, incidents: list[Incident]
) -> list[Section]:
    """The incident's sections, without empty ones. No title or line holds a line break."""
    lead = incident.lead
    run = with_steps_of(run, lead.role)
    place = f"{incidents.index(incident) + 1} of {len(incidents)}"
    title = f"Incident {lead.incident} ({place}): {lead.severity} {lead.rule}"
    sections = [
        (title, incident.message.split("\n")),
        ("What changed", _changes(run, lead)),
        ("Where it was born", list(_origin(lead.evidence.get("origin", {})))),
        (f"{lead.tensor} at step {lead.step}", _statistics_by_rank(run, lead)),
        ("What followed", [*_spread(run, lead), *_later_alerts(incident)]),
        ("Where the ranks were", list(_stacks(incident))),
        ("Evidence", [*_evidence_fields(lead), *_saved_tensors(run, lead)]),
        ("The batch", list(reproducer.about_the_batch(run, lead))),
        ("Checkpoints", _checkpoints(run, incident)),
    ]
    return [(on_one_line(title), [*map(on_one_line, lines)]) for title, lines in sections if lines]


def _changes(run: Inspection, lead: Alert) -> list[str]:
    """What changed in the job, in the steps up to the one where the rule first found the fault."""
    last = onset(lead)
    steps = range(max(last + 1 - 2 * RECENT_STEPS, 0), last + 1)
    tracker, assembler = ChangeTracker(), Assembler(run.catalog)
    for _, record in run.snapshot.records(steps=steps, names=_TABLES_OF_STEPS, form="digest"):
        if isinstance(record, StepRecord | DigestRecord) and record.key.step in steps:
            step = assembler.feed(record) if record.key.attempt == lead.attempt else None
            if isinstance(step, Step):
                tracker.follow(step)
    return [change.text for change in tracker.changes()]


def _checkpoints(run: Run, incident: Incident) -> list[str]:
    return [] if incident.resolved or not run.events("checkpoint") else checkpoints.describe(run)


def _origin(origin: Mapping[str, Any]) -> Iterator[str]:
    if not origin:
        return
    before = "" if origin.get("line_is_exact", True) else "before "
    yield f"{before}{origin['file']}:{origin['line']}"
    if origin.get("code"):
        yield f"    {origin['code']}"
    way = "the derivative of " if origin["phase"] == "backward" else ""
    layer = origin.get("module") or "the model itself"
    kind = f" ({origin['module_type']})" if "module_type" in origin else ""
    where = f"in {layer}{kind}" if "module" in origin or kind else "outside any module"
    yield f"in {way}`{origin['operator']}`, {where}"
    if origin["samples"]:
        yield f"samples: {to_label(origin['samples']).replace(',', ', ')}"


def _statistics_by_rank(run: Run, lead: Alert) -> list[str]:
    if not lead.tensor:
        return []
    rows = _rows_of(run, lead, lead.step, glob.escape(lead.tensor), ["rank", *_COLUMNS]).to_pylist()
    rows.sort(key=lambda row: (row["rank"] not in lead.ranks, row["rank"]))
    cells = [["rank", "NaN", "infinite", *_COLUMNS[2:]]]
    for row in rows[:MAX_RANKS]:
        if np.isnan(row["mean"]) and row["nan_count"] + row["inf_count"]:
            row["l2"] = np.nan  # it is stored as 0, the norm of no finite values
        cells.append([str(row["rank"]), *(f"{row[name]:,.5g}" for name in _COLUMNS)])
    lines = ["".join(f"{cell:>13}" for cell in row) for row in cells]
    return lines if rows else []


def _spread(run: Run, lead: Alert) -> Iterator[str]:
    """Which collection first had non-finite values on which ranks."""
    if lead.rule != "non_finite":
        return
    reached: set[tuple[str, int]] = set()
    for step in range(lead.step, lead.step + STEPS_FOLLOWED):
        rows = _rows_of(run, lead, step, None, ["rank", "tensor", "order", *_COLUMNS[:2]])
        bad = rows.filter(pc.greater(pc.add(rows["nan_count"], rows["inf_count"]), 0))
        news: dict[str, list[int]] = {}
        for row in bad.sort_by("order").select(["tensor", "rank"]).to_pylist():
            place = row["tensor"].partition("/")[0], row["rank"]
            if place not in reached and place[0] != "layer_inputs":
                reached.add(place)
                news.setdefault(place[0], []).append(place[1])
        if news:
            told = [f"{collection} of {in_words(ranks)}" for collection, ranks in news.items()]
            yield f"step {step}: not finite in {'; '.join(told)}"


def _later_alerts(incident: Incident) -> Iterator[str]:
    for alert in incident.other_alerts[:MAX_ITEMS]:
        yield f"step {alert.step}: {wording.level(alert)} {alert.rule}: {wording.verdict(alert)}"


def _stacks(incident: Incident) -> Iterator[str]:
    groups = [
        group
        for alert in incident.alerts
        for key in ("stacks", "calls", "exits")
        for group in alert.evidence.get(key, ())
        if isinstance(group, dict) and group.get("stack")
    ]
    ranks_of: dict[tuple[str, ...], set[int]] = {}
    for group in groups:
        ranks = ranks_of.setdefault(tuple(group["stack"][-MAX_FRAMES:]), set())
        ranks.update(group.get("ranks", [group.get("rank", 0)]))
    for stack, ranks in list(ranks_of.items())[:MAX_RANKS]:
        yield f"{in_words(ranks)}:"
        yield from (f"    {line}" for line in stack)


def _evidence_fields(lead: Alert) -> Iterator[str]:
    for key, value in list(lead.evidence.items())[:MAX_EVIDENCE_FIELDS]:
        if key not in _IN_OTHER_SECTIONS:
            yield f"{key}: {_in_words(value):.{MAX_VALUE_LENGTH}}"


def _in_words(value: Any, is_nested: bool = False) -> str:
    """A piece of JSON, without its quotes and braces."""
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, dict):
        items = [f"{key} = {_in_words(each, True)}" for key, each in value.items()]
    elif isinstance(value, list | tuple):
        items = [_in_words(each, True) for each in value[:MAX_VALUE_LENGTH]]
    else:
        return (
            f"{value:.6g}" if isinstance(value, float) else "none" if value is None else str(value)
        )
    return f"({', '.join(items)})" if is_nested else ", ".join(items) or "none"


def _saved_tensors(run: Run, lead: Alert) -> Iterator[str]:
    for rank, tensors in run.evidence(lead.incident, origin=True).items() if lead.saves else ():
        for name, value in list(tensors.items())[:MAX_ITEMS]:
            yield f"saved on rank {rank}: {name}, {value.dtype} {list(np.shape(value))}"


def _rows_of(run: Run, lead: Alert, step: int, tensors: str | None, columns: list[str]) -> Any:
    rows = run.table("stats", ["attempt", "mode", "batch", *columns], tensors=tensors, steps=step)
    for key in ("attempt", "mode", "batch"):
        rows = rows.filter(pc.equal(rows[key], getattr(lead, key)))
    return rows
