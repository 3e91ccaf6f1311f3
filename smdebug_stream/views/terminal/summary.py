"""Builds the summary that is printed when a run ends.

It gives the verdict, the incidents, what was checked, what could not be seen, how the job and the
monitor fared, and where the time went. Unless the job ended well, it ends with why it ended.
"""

from __future__ import annotations

import pyarrow as pa
import pyarrow.compute as pc

from ...client import rotation
from ...events.records import Event
from ...protocol.capture import OUTPUT_PERIODS
from ...protocol.disk import in_units
from ...store import thinned
from ...store.inspection import Inspection
from ...store.manifest import problems_in
from ...store.run import Run
from ...store.write.file_writer import row_bytes
from .. import wording
from ..analysis import blind_spots, coverage, lost_time
from ..analysis.facts import Facts
from ..analysis.verdict import CHECKING_SECONDS, judge
from ..triage.harm import is_a_return
from ..wording import count, number

MAX_INCIDENTS = 10
DAY_SECONDS = 86_400
_COLUMNS = ["mode", "step", "late", "cost", "duration"]


def describe(run: Run, verbose: bool = False) -> list[str]:
    """The summary's lines. With `verbose`, it also names the rules that don't apply to this job."""
    inspection = Inspection(run.location).of_role()
    facts = Facts.of(inspection, CHECKING_SECONDS)
    verdict = judge(facts)
    headline, *caveats = verdict.lines
    lines = [headline]
    for incident in verdict.incidents[:MAX_INCIDENTS]:
        lead = incident.lead
        state = f" ({incident.ending})" if incident.is_over else ""
        lines.append(f"{lead.severity} {lead.rule}{state}: {incident.finding}")
        if "origin" in lead.evidence and lead.rule == "non_finite":
            lines.append(f"  {wording.message(lead).splitlines()[-1]}")
        if returns := list(filter(is_a_return, incident.other_alerts)):
            times = f" ({count(len(returns), 'return')} in all)" * (len(returns) > 1)
            lines.append(f"  {wording.verdict(returns[-1])}{times}")
    if len(verdict.incidents) > MAX_INCIDENTS:
        lines.append(f"and {count(len(verdict.incidents) - MAX_INCIDENTS, 'more incident')}")
    lines += [*caveats, *checks(inspection, facts, verbose)]
    lines += _time_spent(lost_time.breakdown(inspection, facts))
    lines += _disk_usage(inspection)
    return [*lines, f"stored in {run.location}", *verdict.failure_lines]


def checks(run: Inspection, facts: Facts, verbose: bool) -> list[str]:
    """Lines on what was checked, the job's end, and the monitor's health.

    No rule of a damaged or unfinished run is called passed, since its alert may be lost, or still
    to come.
    """
    steps = run.table("steps", _COLUMNS)
    trained = steps.filter(pc.equal(steps["mode"], "train"))
    events = run.events("note", "job", "stop")
    lines = []
    if facts.steps and facts.finished and not facts.damaged:
        lines = coverage.describe(facts, verbose, blind_spots.has_lost_steps(facts))
    lines += [f"not kept: {text}" for text in facts.notes if blind_spots.is_about_extras(text)]
    lines += thinned.describe(run.thinned())
    lines += [f"job: {text}" for text in _ending(events)]
    listed = problems_in(run.manifest)
    budget = run.table("budget", ["mode", "device_cost"])
    budget = budget.filter(pc.equal(budget["mode"], "train"))
    lines.append(f"monitor: {_health(facts, trained, budget, listed)}")
    lines += [f"monitor: {text}" for text in _rotation(run, facts)]
    lines += [f"monitor: {text}" for text in listed]
    notes = [event.data for event in events if event.kind == "note"]
    own = {str(note.get("text")) for note in notes if note.get("about") in ("cost", "recheck")}
    lines += [f"monitor: {text}" for text in sorted(own)]
    if not facts.has_checksums:
        lines.append("files: some were stored with no checksums, so damage may go unnoticed")
    if facts.unchecked_files:
        unread = count(facts.unchecked_files, "file")
        lines.append(f"files: there was no time to look for damage in {unread}; `report` does")
    return lines


def _disk_usage(run: Inspection) -> list[str]:
    """The run's size and, unless it was thinned, how much a day of such training would add."""
    sizes = run.file_sizes()
    steps = run.table("steps", ["attempt", "start", "time"])
    attempts = steps.group_by("attempt").aggregate([("start", "min"), ("time", "max")]).to_pylist()
    seconds = sum(each["time_max"] - each["start_min"] for each in attempts)
    line = f"disk: {in_units(sum(sizes.values()))}"
    if seconds > 0 and run.finished and not run.thinned():
        growth = in_units(row_bytes(sizes) / seconds * DAY_SECONDS)
        line += f", growing by about {growth} a day; --keep-size sets a limit"
    return [line] if attempts else []


def _time_spent(parts: lost_time.Parts) -> list[str]:
    if not parts:
        return []
    shares = ", ".join(f"{part} {share:.0%}" for part, share in lost_time.shares(parts).items())
    texts = f"{wording.duration(sum(parts.values()))}, of which {shares}", lost_time.advice(parts)
    return [f"time: {text}" for text in texts if text]


def _rotation(run: Run, facts: Facts) -> list[str]:
    """A line on how often each collection was read, if the budget made some take turns."""
    has_local = "local_gradients" in facts.collections
    rotating = {
        "outputs": "each layer's output was",
        "weights": "each weight and its gradient were" if has_local else "each weight was",
    }
    parts, longest = [], 1
    for collection, subject in rotating.items():
        if periods := sorted(set(rotation.periods(run, collection)[1].tolist())):
            steps = f"{periods[0]} to {periods[-1]}" if len(periods) > 1 else periods[0]
            parts.append(f"{subject} read every {steps} steps")
            longest = max(longest, periods[-1])
    if not parts:
        return []
    text = f"for the sake of capture.budget, {', '.join(parts)}, and the rest at every step"
    if longest == OUTPUT_PERIODS[-1]:
        text += f"; {longest} is the least often, so the budget may not have been kept"
    return [f"{text}; capture.every = 1 reads everything"]


def _ending(events: list[Event]) -> list[str]:
    """Whether the monitor stopped the job, and its exit status."""
    texts = []
    stops = [event.data for event in events if event.kind == "stop"]
    if stops:
        step = stops[-1]["step"]
        how = " by signals" if stops[-1]["force"] else "" if step is None else f" after step {step}"
        texts.append(f"stopped{how}, for {stops[-1]['reason']}")
    # Each host reports an exit status. Of the distinct ones, the last to appear is shown.
    statuses = list(dict.fromkeys(event.data["status"] for event in events if event.kind == "job"))
    if statuses:
        status = statuses[-1]
        texts.append(f"exit status {status}" if status >= 0 else f"ended by signal {-status}")
    return texts


def _count_of_problems(facts: Facts, listed: list[str]) -> str:
    """Count the monitor's problems. One that is `listed` and has an alert too counts once."""
    alerted = [
        alert.message
        for alert in facts.alerts.values()
        if alert.rule == "monitor" and alert.state == "firing" and alert.severity != "info"
    ]
    only_listed = [text for text in listed if not any(text in message for message in alerted)]
    # The `monitor` rule may itself be off, or held up.
    in_alerts = max(len(alerted), len(facts.faults) + bool(facts.dropped)) + len(facts.damaged)
    if in_alerts:
        return f"{count(in_alerts + len(only_listed), 'problem')} (see `alerts`)"
    if only_listed:
        return count(len(only_listed), "problem")
    return "no problems" if facts.finished else "still running, or killed before the run's end"


def _health(facts: Facts, trained: pa.Table, budget: pa.Table, listed: list[str]) -> str:
    parts = [_count_of_problems(facts, listed)]
    late = pc.sum(trained["late"]).as_py()
    if late:
        parts.append(f"{count(late, 'report')} came too late for the rules, and are stored")
    warmed_up = pc.greater(trained["step"], 0)
    steady = trained.filter(pc.and_(warmed_up, pc.greater(trained["duration"], 0)))
    if len(steady):
        cost_ms = pc.approximate_median(steady["cost"]).as_py() * 1000
        step_ms = pc.approximate_median(steady["duration"]).as_py() * 1000
        share = cost_ms / step_ms
        took = f"{number(cost_ms, 2)} ms of a {step_ms:,.1f} ms step ({share:.1%})"
        parts.append(f"its hooks took {took}")
        if (on_device := pc.mean(budget["device_cost"]).as_py()) is not None:
            device_ms = on_device * 1000
            parts.append(
                f"on the GPU it took {number(device_ms, 2)} ms ({device_ms / step_ms:.1%})"
            )
    return "; ".join(parts)
