"""Computes the verdict on a run's health, so that every view shows the same one.

Its state is the first of these that holds:

    incidents     a rule raised an alert above `info`
    damaged       one of the run's files is lost or changed
    failed        the job's last attempt did not end well
    blind         something that the job has was not seen, or no training was
    unfinished    the run has not ended
    no_fault      none of the above. Only then does any view say "no fault found".

An incident is over once its alerts are resolved, or the job has restarted and trained again.
"""

from __future__ import annotations

import os
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ...errors import Error
from ...events.records import SEVERITIES, Alert, Event, Metric
from ...events.step import Step
from ...store.inspection import Inspection
from .. import wording
from ..triage import JobHistory, Triage, diagnose
from ..wording import count
from . import blind_spots
from .blind_spots import BlindSpot
from .facts import Facts

STATES = ("incidents", "damaged", "failed", "blind", "unfinished", "no_fault")
CHECKING_SECONDS = 2.0
"""Time limit for checksums of files that a view doesn't read. `report` and `replay` have none."""
MAX_FILES_NAMED = 3
MAX_BLIND_SPOTS = 10
NO_TRAINING = "no training was seen, so nothing can be said of this job's health"
_RECORDS_OF_THE_JOB = ("catalog/", "events/", "steps/", "log/")
_ON_DAMAGE = "Alerts may be lost too. Copy the run again from where it was written."
_UNFINISHED = (
    "not finished: The job is still running, or its monitor was killed."
    " If it was, `smdebug-stream import` adds the ranks' spools and finishes the run."
)


@dataclass(frozen=True)
class Incident:
    """A group of alerts that have one cause, and whether the problem is still going on."""

    alerts: list[Alert]
    """Oldest first. At least one is above `info`."""
    is_before_a_restart: bool = False
    """Whether a later attempt has trained."""
    is_of_a_finished_run: bool = False

    @property
    def lead(self) -> Alert:
        """The alert that represents the incident: the first one above `info`.

        If that one is resolved and its rule has an open critical alert, it is the open one.
        """
        first = next(alert for alert in self.alerts if alert.severity != "info")
        own = [alert for alert in self._open if alert.rule == first.rule]
        return next((each for each in own if each is first or each.severity == "critical"), first)

    @property
    def other_alerts(self) -> list[Alert]:
        lead = self.lead
        return [alert for alert in self.alerts if alert is not lead]

    @property
    def resolved(self) -> bool:
        """Whether all its alerts above `info` have ended."""
        return not self._open

    @property
    def is_over(self) -> bool:
        return self.resolved or self.is_before_a_restart

    @property
    def ending(self) -> str:
        """Why the incident is over, in words. Empty if it is still open."""
        return "resolved" if self.resolved else "before a restart" if self.is_over else ""

    @property
    def finding(self) -> str:
        """The lead alert's first line. A hang that has ended is put in the past tense."""
        line = wording.verdict(self.lead)
        if self.lead.rule == "hang" and (self.is_over or self.is_of_a_finished_run):
            return wording.hang_in_the_past(line)
        return line

    @property
    def title(self) -> str:
        return f"{self.finding} ({self.ending})" if self.is_over else self.finding

    @property
    def message(self) -> str:
        """The title, and then the lead's numbers and advice."""
        return "\n".join([self.title, *wording.message(self.lead).split("\n")[1:]])

    @cached_property
    def _open(self) -> list[Alert]:
        serious = [alert for alert in self.alerts if alert.severity != "info"]
        ended = {alert.evidence.get("resolves") for alert in serious if alert.state == "resolved"}
        return [alert for alert in serious if alert.state == "firing" and alert.id not in ended]


@dataclass(frozen=True, kw_only=True)
class Verdict:
    """The conclusion about a run: its incidents, its damaged files, and what was not seen."""

    incidents: list[Incident]
    """Without the monitor's own. Ongoing ones come first, and within each group the most severe."""
    damaged: dict[str, str]
    blind_spots: list[BlindSpot]
    finished: bool
    extent: str
    """How much was seen, as in "30 steps on 2 ranks". Empty if no training was seen."""
    how_to_be_seen: str
    failure: Triage | None = None
    """Why the job of a finished run ended, unless it ended well."""

    @property
    def state(self) -> str:
        if self.incidents:
            return "incidents"
        if self.damaged:
            return "damaged"
        if self.failure:
            return "failed"
        if self.blind_spots or (self.finished and not self.extent):
            return "blind"
        return "no_fault" if self.finished else "unfinished"

    @property
    def gaps(self) -> list[str]:
        """A line on the damage, and one on each thing that was not seen."""
        lines = [self._damage_line()] if self.damaged else []
        is_explained = self.failure and self.failure.cause != "unknown"
        if not self.extent and self.finished and not self.damaged and not is_explained:
            lines.append(f"{NO_TRAINING}. {self.how_to_be_seen}")
        spots = self.blind_spots
        lines += [f"not seen: {spot.missing} {spot.advice}" for spot in spots[:MAX_BLIND_SPOTS]]
        if len(spots) > MAX_BLIND_SPOTS:
            lines.append(f"not seen: {count(len(spots) - MAX_BLIND_SPOTS, 'more thing')}")
        return [line.replace("\n", "\\n") for line in lines]

    @property
    def caveats(self) -> list[str]:
        """Every reason why a lack of alerts may not mean that the job is healthy."""
        return self.gaps if self.finished else [*self.gaps, _UNFINISHED]

    @property
    def lines(self) -> list[str]:
        """The headline, and then what qualifies it."""
        if self.incidents:
            return [self._incidents_line(), *self.caveats]
        if self.failure and not self.damaged:
            after = f", after {self.extent}" if self.extent else ""
            return [f"the job did not end well{after}", *self.caveats]
        if not self.caveats:
            return [f"no fault found in {self.extent}"]
        if not self.extent or self.damaged:
            return self.caveats
        return [*self.caveats, f"what was seen of {self.extent} raised no incident"]

    @property
    def failure_lines(self) -> list[str]:
        """What `triage` prints, unless the job ended well. Terminal views end with it."""
        return self.failure.lines if self.failure else []

    @property
    def headline(self) -> str:
        return self.lines[0]

    @property
    def no_incident(self) -> str:
        """What to say where an incident is asked for and there is none."""
        if self.damaged:
            return "no incident is known, but the run is damaged"
        if not self.finished:
            return "no incident is known, but the run is not finished"
        if self.failure:
            return "no incident is known, but the job did not end well"
        if self.state == "blind":
            return "no incident is known, but not everything was seen"
        return "the run has no incident"

    def to_dict(self) -> dict[str, Any]:
        return {
            "state": self.state,
            "headline": self.headline,
            "finished": self.finished,
            "incidents": [
                {"id": each.lead.incident, "rule": each.lead.rule, "resolved": each.resolved}
                for each in self.incidents
            ],
            "damaged": dict(self.damaged),
            "not_seen": [spot._asdict() for spot in self.blind_spots],
            **({"triage": self.failure.to_dict()} if self.failure else {}),
        }

    def _incidents_line(self) -> str:
        line = count(len(self.incidents), "incident")
        if self.extent:
            line += f" in {self.extent}"
        if self.damaged:
            line += "; the run is damaged"
        if self.blind_spots:
            line += "; not everything was seen"
        return line if self.finished else f"{line}; the run is not finished"

    def _damage_line(self) -> str:
        named = [f"{name} ({problem})" for name, problem in self.damaged.items()]
        if len(named) > MAX_FILES_NAMED:
            named[MAX_FILES_NAMED:] = ["and " + count(len(named) - MAX_FILES_NAMED, "more file")]
        return f"damaged: {', '.join(named)}. {_ON_DAMAGE}"


def judge(facts: Facts) -> Verdict:
    """Compute the verdict from what is known of a run."""
    # What a damaged run lacks may have been in the lost files, so it is not called a blind spot.
    lost_a_record = any(name.startswith(_RECORDS_OF_THE_JOB) for name in facts.damaged)
    return Verdict(
        incidents=_incidents(facts),
        damaged=dict(facts.damaged),
        blind_spots=[] if lost_a_record else blind_spots.find(facts),
        finished=facts.finished,
        how_to_be_seen=facts.why_unwatched or blind_spots.HOW_TO_BE_SEEN,
        extent=_extent(facts),
        failure=facts.ending if facts.ending and facts.ending.cause != "none" else None,
    )


class LiveVerdict:
    """Keeps a verdict up to date from a subscription's items.

    It starts from the stored run, if there is one to read. Given only a bus's address, it has
    nothing but the items.
    """

    def __init__(self, run: str | os.PathLike[str] | None = None) -> None:
        self._run = run
        self._facts = self._stored() or Facts()
        self._history = JobHistory()

    def take(self, item: object) -> None:
        if self._facts.finished or isinstance(item, Metric | None):
            return
        if isinstance(item, Step | Alert | Event):
            self._facts.take(item)
            self._history.take(item)
        else:  # a subscription's `Gap`
            self._facts.skipped_steps = True

    def end(self) -> None:
        """Call this after the subscription's last item."""
        if not self._facts.finished:
            self._facts.finished = True
            if self._history.has_an_end:
                self._facts.ending = diagnose(self._history.attempts[-1])
            self._facts = self._stored() or self._facts

    def now(self) -> Verdict:
        return judge(self._facts)

    def _stored(self) -> Facts | None:
        try:
            return Facts.of(Inspection(self._run), CHECKING_SECONDS) if self._run else None
        except Error:  # an address, or a run that has not begun
            return None


def _incidents(facts: Facts) -> list[Incident]:
    grouped = defaultdict(list)
    for alert in facts.alerts.values():
        if alert.rule != "monitor":
            grouped[alert.incident].append(alert)
    latest = {
        role: max((number for number, each in own.attempts.items() if each.steps), default=0)
        for role, own in facts.by_role().items()
    }
    incidents = [
        Incident(
            group,
            group[0].attempt < latest.get(group[0].role, min(latest.values())),
            facts.finished,
        )
        for group in grouped.values()
        if any(alert.severity != "info" for alert in group)
    ]
    ongoing = [each for each in incidents if not each.is_over]
    over = [each for each in reversed(incidents) if each.is_over]  # the latest first
    return sorted(
        ongoing + over, key=lambda each: (each.is_over, -SEVERITIES.index(each.lead.severity))
    )


def _extent(facts: Facts) -> str:
    extents = {role: _extent_of_role(own) for role, own in facts.by_role().items()}
    return " and ".join(f"{own} of {role}" if role else own for role, own in extents.items() if own)


def _extent_of_role(facts: Facts) -> str:
    trained = [attempt for attempt in facts.attempts.values() if attempt.steps]
    if not trained:
        return ""
    ranks = {rank for attempt in trained for rank in attempt.last_step}
    extent = f"{count(facts.steps, 'step')} on {count(len(ranks), 'rank')}"
    return f"{extent}, in {len(trained)} attempts" if len(trained) > 1 else extent
