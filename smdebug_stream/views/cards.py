"""The data of the cards that the page and the report both show: verdict, incidents and time spent.

A card is one box on the screen. `cards.html` has its HTML, and escapes the text.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from ..events.ranks import in_words
from ..events.records import Alert
from ..store.inspection import Inspection
from . import wording
from .analysis import explanation, lost_time
from .analysis.facts import Facts
from .analysis.verdict import Incident, Verdict
from .terminal import summary
from .triage import Triage
from .wording import sentence

MAX_LISTED = 30
"""The most incidents, and the most remarks, that are shown."""
MAX_MESSAGE_LINES = 200
_LEVELS = {"damaged": "warning", "blind": "warning", "unfinished": "warning", "no_fault": "fine"}

Card = dict[str, Any]
"""Named fields of plain text and numbers, ready for JSON or a template."""


class Heading(NamedTuple):
    """The banner at the top: why the job failed, the worst incident, or else the verdict."""

    level: str
    title: str
    aside: str
    """How many incidents there are, if the title is the worst one's."""
    caveats: list[str]
    failure: Card | None = None
    """The particulars and details of the job's failure."""
    is_of_an_incident: bool = False
    """Whether the title is the worst incident's, which then needs no card of its own."""


def heading(verdict: Verdict, is_running: bool = False) -> Heading:
    """The heading for a verdict. With `is_running`, the caveat "not finished" is left out."""
    headline, *caveats = verdict.lines
    if is_running:
        caveats = verdict.gaps
    first = incident_card(verdict.incidents[0]) if verdict.incidents else {}
    if verdict.failure:
        card = _failure_card(verdict.failure)
        if is_the_same := card["title"] == first.get("title"):  # a rule stopped the job
            card["particulars"] |= first["particulars"]
        aside, caveats = (headline, caveats) if first else ("", verdict.gaps)
        return Heading(card["level"], card["title"], aside, caveats, card, is_the_same)
    if first:
        return Heading(first["level"], first["title"], headline, caveats, is_of_an_incident=True)
    if is_running and not caveats:
        title = (
            f"no incident so far, in {verdict.extent}" if verdict.extent else "waiting for a step"
        )
        return Heading("info", sentence(title), "", [])
    if is_running:
        headline, *caveats = caveats
    title, _, advice = headline.partition(". ")
    return Heading(_LEVELS[verdict.state], sentence(title), "", [advice] * bool(advice) + caveats)


def _failure_card(failure: Triage) -> Card:
    title, *details = failure.message.split("\n")[:MAX_MESSAGE_LINES]
    return {
        "level": "warning" if failure.cause == "preempted" else "critical",
        "title": sentence(title),
        "details": details,
        "particulars": {"cause": failure.cause, "action": failure.action},
    }


def alert_card(alert: Alert) -> Card:
    title, *details = wording.message(alert).split("\n")[:MAX_MESSAGE_LINES]
    return {"level": wording.level(alert), "rule": alert.rule, "title": title, "details": details}


def incident_card(incident: Incident) -> Card:
    """The card of an incident's lead alert, with who, when and where."""
    lead = incident.lead
    known = {
        "role": lead.role,
        "who": in_words(lead.ranks) if lead.ranks else "" if lead.role else "can't be told",
        "step": f"{lead.step:,}",
        "where": lead.tensor,
        "phase": lead.phase,
        "attempt": lead.attempt,
        "state": incident.ending,
    }
    return alert_card(lead) | {
        "level": "warning" if incident.is_over else lead.severity,
        "title": sentence(incident.title),
        "id": lead.incident,
        "particulars": {key: str(value) for key, value in known.items() if value},
    }


def explained_card(run: Inspection, incident: Incident, incidents: list[Incident]) -> Card:
    """An incident's card, with the sections that `explain` prints below its message."""
    return incident_card(incident) | {
        "sections": explanation.explain_incident(run, incident, incidents)[1:]
    }


def remark_cards(alerts: list[Alert], incidents: list[Incident]) -> list[Card]:
    """The latest alerts that belong to no incident: those at `info`, and the monitor's own."""
    shown = {incident.lead.incident for incident in incidents}
    remarks = [alert for alert in alerts if alert.state == "firing" and alert.incident not in shown]
    return [alert_card(alert) for alert in remarks[-MAX_LISTED:]]


def time_and_checks(run: Inspection, facts: Facts, verbose: bool) -> Card:
    """Where the job's wall time went, how to lose less of it, and what was checked."""
    parts = lost_time.breakdown(run, facts)
    advice = lost_time.advice(parts)
    return {
        "whole": wording.duration(sum(parts.values())),
        "shares": [
            {
                "part": part,
                "time": wording.duration(parts[part]),
                "share": share,
                "is_training": part == lost_time.TRAINING,
            }
            for part, share in lost_time.shares(parts).items()
        ],
        "advice": advice and f"{sentence(advice)}.",
        "checks": summary.checks(run, facts, verbose),
    }
