"""The verdict and the incidents as the report and the live page word them. All is plain text."""

from __future__ import annotations

from typing import NamedTuple

from ...events.ranks import in_words
from ...events.records import Alert
from .. import wording
from ..console import printable, printable_line
from . import lost_time
from .verdict import Incident, Verdict

MAX_MESSAGE_LINES = 200
_LEVELS = {"damaged": "warning", "blind": "warning", "unfinished": "warning", "no_fault": "fine"}


class Heading(NamedTuple):
    level: str
    title: str
    aside: str
    """How many incidents there are, if the title is the worst one's."""
    caveats: list[str]


class AlertText(NamedTuple):
    level: str
    rule: str
    title: str
    details: list[str]


class TimeShare(NamedTuple):
    part: str
    time: str
    share: float
    is_training: bool


def heading(verdict: Verdict, is_running: bool = False) -> Heading:
    """A run that is known to be running needs no caveat about being unfinished."""
    headline, *caveats = map(printable, verdict.lines)
    if is_running:
        caveats = list(map(printable, verdict.gaps))
    if verdict.incidents:
        first = incident_message(verdict.incidents[0])
        return Heading(first.level, first.title, headline, caveats)
    if is_running and not caveats:
        title = (
            f"no incident so far, in {verdict.extent}" if verdict.extent else "waiting for a step"
        )
        return Heading("info", sentence(title), "", [])
    if is_running:
        headline, *caveats = caveats
    title, _, advice = headline.partition(". ")
    return Heading(_LEVELS[verdict.state], sentence(title), "", [advice] * bool(advice) + caveats)


def particulars(incident: Incident) -> dict[str, str]:
    lead = incident.lead
    known = {
        "who": in_words(lead.ranks) if lead.ranks else "can't be told",
        "step": f"{lead.step:,}",
        "where": lead.tensor,
        "phase": lead.phase,
        "attempt": lead.attempt,
        "state": incident.ending,
    }
    return {label: printable_line(str(value)) for label, value in known.items() if value}


def message(alert: Alert) -> AlertText:
    title, *details = printable(wording.message(alert)).split("\n")[:MAX_MESSAGE_LINES]
    return AlertText(wording.level(alert), printable(alert.rule), title, details)


def incident_message(incident: Incident) -> AlertText:
    level = "warning" if incident.is_over else incident.lead.severity
    return message(incident.lead)._replace(level=level, title=sentence(printable(incident.title)))


def remarks(alerts: list[Alert], incidents: list[Incident]) -> list[Alert]:
    """The alerts that are in no incident: those at `info`, and the monitor's own."""
    shown = {incident.lead.incident for incident in incidents}
    return [alert for alert in alerts if alert.state == "firing" and alert.incident not in shown]


def wall_time(parts: lost_time.Parts) -> tuple[list[TimeShare], list[str]]:
    """Its parts, and what the largest loss would give back."""
    whole = sum(parts.values())
    shares = [
        TimeShare(part, wording.duration(seconds), seconds / whole, part == lost_time.TRAINING)
        for part, seconds in parts.items()
        if seconds >= lost_time.LEAST_SHARE_LISTED * whole
    ]
    advice = [f"{sentence(line.removeprefix('time: '))}." for line in lost_time.describe(parts)[1:]]
    return shares, advice


def sentence(text: str) -> str:
    return text[:1].upper() + text[1:]
