"""The answers for a run's first view, and for an incident."""

from __future__ import annotations

import time
from typing import Any

from ...errors import Error
from .. import wording
from ..analysis import cards, lost_time, story
from ..analysis.verdict import Incident
from ..charts import figures
from ..charts.binning import StepRange
from ..charts.figures import Figure
from ..charts.tracks import Rows
from ..console import printable
from ..terminal import summary
from .questions import Chart, Question, Unanswerable
from .watched import Watched

Answer = dict[str, Any]
MAX_LISTED = 30
FEW_STEPS = 10
"""Among more, the first step is left out of the phases. Its start-up would dwarf the rest."""
SILENT_SECONDS = 90.0
"""A bus stores a tick every second, so one that has stored none for this long is gone."""
TRACK_OF: dict[Chart, str] = {
    "loss": "loss",
    "norm": "norm",
    "rate": "rate",
    "throughput": "pace",
    "phases": "pace",
}


def state_of(watched: Watched) -> str:
    moment = watched.now()
    if moment.facts.finished:
        return "finished"
    is_heard = watched.has_bus or time.time() - moment.last_heard < SILENT_SECONDS
    return "running" if is_heard else "silent"


def span_of(watched: Watched, asked: Question) -> StepRange:
    """By default all steps of the worst incident's attempt or, while it runs, of the latest."""
    last_steps = watched.last_steps()
    if not last_steps:
        raise Unanswerable("No step has been seen yet.")
    attempt = asked.attempt
    if attempt not in last_steps:
        incidents = watched.verdict().incidents if watched.now().facts.finished else []
        attempts = [each.lead.attempt for each in incidents if each.lead.attempt in last_steps]
        attempt = attempts[0] if attempts else max(last_steps)
    assert attempt is not None
    return narrowed(
        StepRange(watched.now().facts.attempts[attempt].first, last_steps[attempt], attempt), asked
    )


def narrowed(whole: StepRange, asked: Question) -> StepRange:
    first = min(max(whole.first, asked.first or 0), whole.last)
    last = whole.last if asked.last is None else max(min(asked.last, whole.last), first)
    return StepRange(first, last, whole.attempt)


def marks_of(watched: Watched, span: StepRange) -> list[tuple[int, str]]:
    leads = [incident.lead for incident in watched.verdict().incidents]
    return [(lead.step, lead.rule) for lead in leads if lead.attempt == span.attempt]


def status(watched: Watched, asked: Question) -> Answer:
    state, verdict, facts = state_of(watched), watched.verdict(), watched.now().facts
    last_steps = watched.last_steps()
    whole = span_of(watched, Question(attempt=asked.attempt)) if last_steps else None
    remarks = cards.remarks(watched.alerts(), verdict.incidents)
    return {
        "version": watched.version,
        "stored": watched.stored_version,
        "state": state,
        "verdict": verdict.state,
        "heading": cards.heading(verdict, is_running=state == "running")._asdict(),
        "incidents": [_incident(each) for each in verdict.incidents[:MAX_LISTED]],
        "remarks": [cards.message(alert)._asdict() for alert in remarks[-MAX_LISTED:]],
        "steps": facts.steps,
        "ranks": max((each.world for each in list(facts.attempts.values())), default=0),
        "began": watched.now().run.manifest.get("created"),
        "attempts": list(last_steps),
        "span": whole and whole._asdict(),
    }


def chart(watched: Watched, asked: Question) -> Answer:
    span = span_of(watched, asked)
    assert span.attempt is not None
    lined = watched.lined(span.attempt)
    rows = watched.track(TRACK_OF[asked.chart], span.attempt, lined)
    unit = ""
    figure: Figure | None
    if asked.chart == "loss":
        figure = figures.loss(rows, span, lined, watched.blamed(span.attempt))
    elif asked.chart == "phases":
        unit = "mean ms"
        if span.last - span.first >= FEW_STEPS and len(rows[0]) and rows[0][0] >= span.first:
            rows, unit = (rows[0][1:], rows[1][1:]), f"{unit}, after the first step"
        figure = figures.phases_over_time(rows, span)
    else:
        if asked.chart == "throughput":
            rows, unit = figures.throughput(rows)
        grid = figures.grid_of(rows, span, [[0]])
        figure = figures.curves(grid, span, [""], may_be_log=asked.chart == "norm")
        unit = " ".join(filter(None, [_latest(rows, span), unit]))
    return {"figure": figures.marked(figure, marks_of(watched, span)), "aside": unit}


def account(watched: Watched, asked: Question) -> Answer:
    key = "account", watched.stored_version
    moment = watched.now()

    def work() -> Answer:
        facts = moment.stored_facts
        parts = {} if facts.damaged else lost_time.account(moment.run, facts)
        shares, advice = cards.wall_time(parts)
        checks = summary.checks(moment.run, facts, verbose=False)
        return {
            "whole": wording.duration(sum(parts.values())),
            "shares": [share._asdict() for share in shares],
            "advice": advice,
            "checks": list(map(printable, checks)),
        }

    return moment.once(key, work)


def incident(watched: Watched, asked: Question) -> Answer:
    moment, verdict = watched.now(), watched.verdict()
    incidents = verdict.incidents
    if not incidents:
        raise Unanswerable(f"{cards.sentence(verdict.no_incident)}.")
    try:
        chosen = story.choose(incidents, asked.incident)
    except Error as error:
        raise Unanswerable(f"{cards.sentence(str(error))}.") from None
    key = "story", chosen.lead.id, len(chosen.alerts)
    _, *sections = moment.once(key, lambda: story.tell(moment.run, chosen, incidents))
    told = [
        {"title": printable(title), "text": printable("\n".join(own))} for title, own in sections
    ]
    return _incident(chosen) | {"sections": told}


def _incident(incident: Incident) -> Answer:
    lead = incident.lead
    return {
        "id": lead.incident,
        "step": lead.step,
        "attempt": lead.attempt,
        "tensor": lead.tensor,
        "phase": lead.phase,
        "particulars": cards.particulars(incident),
        **cards.incident_message(incident)._asdict(),
    }


def _latest(rows: Rows, span: StepRange) -> str:
    steps, values = rows
    inside = values[steps <= span.last]
    if not len(inside):
        return ""
    value = inside[-1, 0]
    return f"{value:,.0f}" if value >= 1000 else f"{value:.4g}".replace("nan", "not finite")
