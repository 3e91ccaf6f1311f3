"""Debounces a rule's alerts: a condition is passed on once it has held for `fire_after` steps.

This also keeps the traffic to the incident stage small. A rule with nothing to report sends no
finding, and one that finds thousands of conditions at a step sends a few of them.
"""

from __future__ import annotations

from collections.abc import Container, Sequence
from dataclasses import fields

import msgspec
from msgspec import Struct

from ..events.records import Alert, Event, json_safe
from ..events.step import Step
from ..masking import masked
from .incidents.findings import (
    MAX_OPEN,
    MAX_REMEMBERED,
    RELAPSE_STEPS,
    AtEvent,
    AtStep,
    Finding,
    FindingDetails,
    Resolved,
)
from .operator import IMPLICIT, Operator, ScopedAlert

MAX_DUE = 4 * MAX_OPEN
"""Conditions in one finding. It leaves room for those already open, and for other rules' effects.
"""


class Streak(Struct):
    """Counts the consecutive steps at which one condition has held."""

    mode: str
    """The mode whose steps can break it."""
    since: int = 0
    length: int = 0
    quiet: int = 0
    """Steps since it last held."""
    sent: bool = msgspec.field(default=False, name="claimed")
    """Whether it was sent to the incident stage, which may therefore have an alert open for it."""
    ranks: tuple[int, ...] = ()
    """The ranks that it last blamed."""


class Debouncer(Struct):
    """The debouncing state of one rule in one attempt: a `Streak` for each of its conditions."""

    streaks: dict[str, Streak] = {}
    raised: dict[str, None] = {}
    """The keys that events have raised and that are not resolved, oldest first."""

    def at_step(
        self,
        rule: Operator,
        step: Step,
        alerts: Sequence[Alert],
        kept_open: Container[str],
        position: int,
    ) -> list[Finding]:
        """Update the streaks with one step's alerts, and return what the incident stage must know.

        A condition continues if it is found again, is in `kept_open`, or blames a rank that is
        missing from the step.
        """
        found: dict[str, Alert] = {}
        for alert in alerts:
            found.setdefault(alert.key, alert)
        may_be_open = any(streak.sent for streak in self.streaks.values())
        unseen = [
            key
            for key, streak in self.streaks.items()
            if streak.sent and (key in kept_open or _is_missing_any(step, streak.ranks))
        ]
        self._break_streaks(rule, step, found, unseen)
        due = self._extend_streaks(rule, step, found)
        if not due and not may_be_open:
            return []
        finding = AtStep(
            position=position,
            rule=rule.name,
            attempt=step.attempt,
            role=step.role,
            mode=step.mode,
            step=int(step.step),
            time=float(step.time),
            due=due,
            active=[json_safe(key) for key in (*found, *unseen) if self.streaks[key].sent],
            clear_after=int(rule.clear_after),
        )
        return [finding]

    def at_event(self, rule: str, at: Step | Event, alert: Alert, position: int) -> list[Finding]:
        details = _checked_details(rule, alert, alert.step, {})
        if not alert.key.startswith(IMPLICIT):
            self.raised[alert.key] = None
        if len(self.raised) > MAX_REMEMBERED:
            del self.raised[next(iter(self.raised))]
        return [
            AtEvent(position=position, rule=rule, attempt=at.attempt, role=at.role, details=details)
        ]

    def resolve(self, rule: str, at: Step | Event, end: Alert, position: int) -> list[Finding]:
        streak = self.streaks.pop(end.key, None)
        if end.key not in self.raised and not (streak and streak.sent):
            return []
        self.raised.pop(end.key, None)
        finding = Resolved(
            position=position,
            rule=rule,
            attempt=at.attempt,
            role=at.role,
            key=json_safe(str(end.key)),
            step=int(end.step),
            time=float(end.time),
            message=masked(json_safe(str(end.message))),
        )
        return [finding]

    def _break_streaks(
        self, rule: Operator, step: Step, found: dict[str, Alert], unseen: list[str]
    ) -> None:
        longest_open = max(rule.clear_after, RELAPSE_STEPS)
        for key, streak in list(self.streaks.items()):
            if key in found or streak.mode != step.mode:
                continue
            streak.length = 0
            streak.quiet = 0 if key in unseen else streak.quiet + 1
            if not streak.sent or streak.quiet >= longest_open:
                del self.streaks[key]

    def _extend_streaks(
        self, rule: Operator, step: Step, found: dict[str, Alert]
    ) -> list[FindingDetails]:
        due: list[FindingDetails] = []
        for key, alert in found.items():
            streak = self.streaks.setdefault(key, Streak(step.mode))
            if not streak.length:
                streak.mode = step.mode
                streak.since = int(step.step)
            streak.length += 1
            streak.quiet = 0
            if streak.length < rule.fire_after or len(due) == MAX_DUE:
                continue
            evidence = {}
            if rule.fire_after > 1:
                evidence["since_step"] = streak.since
            if len(found) > MAX_OPEN:
                evidence["conditions_found"] = len(found)
            due.append(_checked_details(rule.name, alert, streak.since, evidence))
            streak.sent, streak.ranks = True, due[-1].alert.ranks
        return due


def _is_missing_any(step: Step, ranks: Sequence[int]) -> bool:
    return bool(step.missing) and not set(step.missing).isdisjoint(ranks)


def _checked_details(
    rule: str, alert: Alert, since: int, evidence: dict[str, int]
) -> FindingDetails:
    """Validate an alert and mask its secrets, here where a bad alert fails only its own rule."""
    given = {field.name: getattr(alert, field.name) for field in fields(Alert)}
    given |= {"rule": rule, "evidence": {**evidence, **alert.evidence}}
    given = json_safe(given)
    given |= masked({"message": given["message"], "evidence": given["evidence"]})
    checked = msgspec.convert(given, Alert, strict=False)
    scope = alert.scope if isinstance(alert, ScopedAlert) else None
    began = since if scope is None or scope.began is None else scope.began
    return FindingDetails(checked, int(began), scope)
