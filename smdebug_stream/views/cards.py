"""The text that the page and the report both show: verdict, incidents, time spent and checks.

A card is the data for one box on the screen. The page gets it as JSON, and the report's template
gets it as it is. It holds no markup.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from ..events.ranks import in_words
from ..events.records import Alert
from ..store.inspection import Inspection
from . import wording
from .analysis import lost_time
from .analysis.facts import Facts
from .analysis.verdict import Incident, Verdict
from .console import printable, printable_line
from .terminal import summary

MAX_MESSAGE_LINES = 200
_LEVELS = {"damaged": "warning", "blind": "warning", "unfinished": "warning", "no_fault": "fine"}

Card = dict[str, Any]
"""Named fields of plain text and numbers, ready for JSON or a template."""


class Heading(NamedTuple):
    """The banner at the top: the worst incident, or else the verdict, with its caveats."""

    level: str
    title: str
    aside: str
    """How many incidents there are, if the title is the worst one's."""
    caveats: list[str]


def heading(verdict: Verdict, is_running: bool = False) -> Heading:
    """With `is_running`, the caveat that the run is not finished is left out."""
    headline, *caveats = map(printable, verdict.lines)
    if is_running:
        caveats = list(map(printable, verdict.gaps))
    if verdict.incidents:
        first = incident_card(verdict.incidents[0])
        return Heading(first["level"], first["title"], headline, caveats)
    if is_running and not caveats:
        title = (
            f"no incident so far, in {verdict.extent}" if verdict.extent else "waiting for a step"
        )
        return Heading("info", sentence(title), "", [])
    if is_running:
        headline, *caveats = caveats
    title, _, advice = headline.partition(". ")
    return Heading(_LEVELS[verdict.state], sentence(title), "", [advice] * bool(advice) + caveats)


def alert_card(alert: Alert) -> Card:
    title, *details = printable(wording.message(alert)).split("\n")[:MAX_MESSAGE_LINES]
    level, rule = wording.level(alert), printable(alert.rule)
    return {"level": level, "rule": rule, "title": title, "details": details}


def incident_card(incident: Incident) -> Card:
    """The card of an incident's lead alert, with who, when and where."""
    lead = incident.lead
    known = {
        "who": in_words(lead.ranks) if lead.ranks else "can't be told",
        "step": f"{lead.step:,}",
        "where": lead.tensor,
        "phase": lead.phase,
        "attempt": lead.attempt,
        "state": incident.ending,
    }
    return alert_card(lead) | {
        "level": "warning" if incident.is_over else lead.severity,
        "title": sentence(printable(incident.title)),
        "id": lead.incident,
        "step": lead.step,
        "attempt": lead.attempt,
        "tensor": lead.tensor,
        "phase": lead.phase,
        "particulars": {key: printable_line(str(value)) for key, value in known.items() if value},
    }


def remarks(alerts: list[Alert], incidents: list[Incident]) -> list[Alert]:
    """The alerts that belong to no incident: those at `info`, and the monitor's own."""
    shown = {incident.lead.incident for incident in incidents}
    return [alert for alert in alerts if alert.state == "firing" and alert.incident not in shown]


def account_card(run: Inspection, facts: Facts, verbose: bool) -> Card:
    """Where the job's wall time went, what the largest loss cost, and what was checked."""
    parts = {} if facts.damaged else lost_time.account(run, facts)
    whole = sum(parts.values())
    shares = [
        {
            "part": part,
            "time": wording.duration(seconds),
            "share": seconds / whole,
            "is_training": part == lost_time.TRAINING,
        }
        for part, seconds in parts.items()
        if seconds >= lost_time.MIN_SHARE_LISTED * whole
    ]
    advice = [f"{sentence(line.removeprefix('time: '))}." for line in lost_time.describe(parts)[1:]]
    checks = list(map(printable, summary.checks(run, facts, verbose)))
    return {"whole": wording.duration(whole), "shares": shares, "advice": advice, "checks": checks}


def sentence(text: str) -> str:
    return text[:1].upper() + text[1:]
