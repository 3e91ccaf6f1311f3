"""Tracks which of one rule's alerts are open, and gives each alert its id and its incident.

A condition is closed or open:

    state    finding                                   then     alert
    closed   due at a step                             open     firing
    closed   due, but explained or MAX_OPEN are open   closed
    closed   raised at an event, with a key            open     firing, in its cause's incident
    closed   raised at an event, with no key           closed   firing, in its cause's incident
    open     due or raised again                       open
    open     absent for `clear_after` steps            closed   resolved
    open     resolved by its rule                      closed   resolved

An id depends only on the rule's own findings, so a replay or a restart gives the same ids.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from dataclasses import replace

from msgspec import Struct

from ...events.records import Alert
from ...events.roles import with_role
from ..operator import IMPLICIT, Scope
from .findings import MAX_OPEN, MAX_REMEMBERED, RELAPSE_STEPS, AtStep, Cause, FindingDetails

MAX_AT_EVENTS = 100
"""After this many alerts at events, those with no key are dropped."""
MAX_FLAPS = 8
"""After this many alerts in one incident, a condition must be absent for RELAPSE_STEPS to resolve.
"""
ID_DIGITS = 12
BY_EVENT = ""
"""The `mode` of a condition that an event raised, which no step can resolve."""

FindCause = Callable[[FindingDetails], Cause | None]


class Condition(Struct):
    """A problem whose alert has fired and is not yet resolved."""

    alert: Alert
    mode: str
    """The mode whose steps count toward its end."""
    began: int
    scope: Scope | None
    """The latest scope that its rule gave."""
    quiet: int = 0


class RuleAlerts(Struct):
    """The open alerts and the current incident of one instance of a rule."""

    open: dict[str, Condition] = {}
    incident: str = ""
    """The id of the latest incident."""
    fired_in_incident: int = 0
    fired_at_events: int = 0
    last_step: int = 0
    """The step of the latest alert."""
    alerts_at_last_step: int = 0

    def at_step(self, finding: AtStep, find_cause: FindCause, elsewhere: str = "") -> list[Alert]:
        """`elsewhere` is an incident that the rule has open in another role, which has spread."""
        alerts = self._end_quiet_conditions(finding)
        for details in finding.due:
            key = details.alert.key
            if key in self.open:
                self.open[key].scope = details.scope
            elif len(self.open) < MAX_OPEN and not find_cause(details):
                alert = self._fire(details.alert, elsewhere)
                alert = replace(alert, ranks=()) if elsewhere else alert
                self.open[key] = Condition(alert, finding.mode, details.began, details.scope)
                alerts.append(alert)
        return alerts

    def at_event(self, details: FindingDetails, find_cause: FindCause) -> list[Alert]:
        """Fire an alert for an event. An event comes only once, so it fires even as an effect."""
        alert = details.alert
        has_key = not alert.key.startswith(IMPLICIT)
        if alert.key in self.open or (not has_key and self.fired_at_events >= MAX_AT_EVENTS):
            return []
        self.fired_at_events += 1
        if cause := find_cause(details):
            not_victims = tuple(sorted(set(alert.ranks) & set(cause.ranks)))
            alert = self._fire(replace(alert, ranks=not_victims), cause.incident)
        else:
            alert = self._fire(alert)
        if has_key:
            self.open[alert.key] = Condition(alert, BY_EVENT, details.began, details.scope)
        if len(self.open) > MAX_REMEMBERED:
            del self.open[next(iter(self.open))]
        return [alert]

    def open_incident(self) -> str:
        """The incident of its open alerts above `info`, if it has any."""
        serious = (each.alert for each in self.open.values() if each.alert.severity != "info")
        return next((alert.incident for alert in serious), "")

    def resolve(self, key: str, step: int, time: float, message: str = "") -> list[Alert]:
        if key not in self.open:
            return []
        firing = self.open.pop(key).alert
        verdict = firing.message.partition("\n")[0]
        resolved = replace(
            firing,
            state="resolved",
            time=time,
            step=max(step, firing.step),
            message=message or f"over by step {step}: {verdict}",
            evidence={"resolves": firing.id},
            saves={},
        )
        return [self._identify(resolved)]

    def _end_quiet_conditions(self, finding: AtStep) -> list[Alert]:
        steps_to_resolve = finding.clear_after
        if self.fired_in_incident >= MAX_FLAPS:
            steps_to_resolve = max(steps_to_resolve, RELAPSE_STEPS)
        active = set(finding.active)
        alerts = []
        for key, condition in list(self.open.items()):
            if key in active:
                condition.quiet = 0
            elif condition.mode == finding.mode:
                condition.quiet += 1
                if condition.quiet >= steps_to_resolve:
                    alerts += self.resolve(key, finding.step, finding.time)
        return alerts

    def _fire(self, alert: Alert, incident_of_cause: str = "") -> Alert:
        is_relapse = alert.step - self.last_step <= RELAPSE_STEPS
        continues_incident = self.incident and (self.open or is_relapse)
        has_another_cause = incident_of_cause not in ("", self.incident)
        alert = self._identify(alert)
        if has_another_cause or not continues_incident:
            self.incident = incident_of_cause or alert.id
            self.fired_in_incident = 0
        self.fired_in_incident += 1
        return replace(alert, incident=self.incident)

    def _identify(self, alert: Alert) -> Alert:
        if alert.step != self.last_step:
            self.last_step = alert.step
            self.alerts_at_last_step = 0
        self.alerts_at_last_step += 1
        where = (alert.attempt, alert.rule, alert.mode, alert.step, alert.batch)
        parts = (*where, alert.key, alert.state, self.alerts_at_last_step)
        text = with_role(alert.role, repr(parts))
        return replace(alert, id=hashlib.sha256(text.encode()).hexdigest()[:ID_DIGITS])
