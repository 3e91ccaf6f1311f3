"""Collects what a run knows of each attempt's end, from its stored tables or from live items."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from math import inf

import pyarrow.compute as pc

from ...events.endings.exits import ExitTracker, has_failed_by_itself
from ...events.ranks import from_label
from ...events.records import Alert, Event
from ...events.roles import as_seen_by, main_role
from ...events.step import Step
from ...store.run import Run, with_all_roles

KINDS = ("join", "exit", "raised", "crash", "job", "signal", "stop", "host", "startup")
LAST_STEPS = 200
"""How many of a stored attempt's steps are looked at."""


@dataclass
class AttemptHistory:
    """One attempt's events, as one role's ranks saw them, and all its alerts, in order."""

    number: int = 0
    role: str = ""
    tracker: ExitTracker = field(default_factory=ExitTracker)
    events: list[Event] = field(default_factory=list)
    alerts: list[Alert] = field(default_factory=list)
    hosts: dict[int, str] = field(default_factory=dict)
    """By rank, of those that have joined."""

    @property
    def step(self) -> int | None:
        """The first step that it did not finish. None if no rank began to train."""
        return self.tracker.next_step if self.hosts or self.tracker.next_step else None

    @property
    def running_ranks(self) -> list[int]:
        """The ranks that have joined, and whose end was not heard of."""
        return sorted(self.hosts.keys() - {exit["rank"] for exit in self.tracker.exits})

    @property
    def open_alerts(self) -> list[Alert]:
        ended = {each.evidence.get("resolves") for each in self.alerts if each.state == "resolved"}
        serious = (each for each in self.alerts if each.severity != "info")
        return [each for each in serious if each.state == "firing" and each.id not in ended]

    def take(self, item: Alert | Event) -> None:
        if isinstance(item, Alert):
            self.alerts.append(item)
        elif event := as_seen_by(self.role, item):
            self.events.append(event)
            self.tracker.take(event)
            if event.kind == "join" and event.rank is not None:
                self.hosts[event.rank] = event.data.get("host", "")


class JobHistory:
    """All attempts of a run."""

    def __init__(self) -> None:
        self._attempts: dict[int, dict[str, AttemptHistory]] = defaultdict(dict)
        """By number and role."""
        self._items: dict[int, list[Alert | Event]] = defaultdict(list)
        """By attempt. A role that joins late is given these."""

    @classmethod
    def of(cls, run: Run) -> JobHistory:
        history, run = cls(), with_all_roles(run)
        items: list[Event | Alert] = [*run.events(*KINDS), *run.alerts()]
        for item in items:
            history.take(item)
        group = ["attempt", "role"]
        rows = run.table("steps", [*group, "mode", "step", "time", "missing", "late"])
        rows = rows.filter(pc.and_(pc.equal(rows["mode"], "train"), pc.invert(rows["late"])))
        steps = rows.group_by([*group, "step", "missing"]).aggregate([("time", "max")])
        for each in steps.group_by(group).aggregate([]).to_pylist():
            is_own = (pc.field("attempt") == each["attempt"]) & (pc.field("role") == each["role"])
            tracker = history._attempt(each["attempt"], each["role"]).tracker
            for row in steps.filter(is_own).sort_by("step")[-LAST_STEPS:].to_pylist():
                tracker.trained(row["step"], row["time_max"], from_label(row["missing"]))
        return history

    @property
    def attempts(self) -> list[AttemptHistory]:
        """The oldest first, each for the role that tells most of its end. There is always one."""
        by_number = sorted(self._attempts.items())
        return [_most_telling(roles) for _, roles in by_number] or [AttemptHistory()]

    @property
    def has_an_end(self) -> bool:
        """Whether the last attempt's end was heard of. `serve` may be ended before its job is."""
        tracker = self.attempts[-1].tracker
        return bool(tracker.jobs or tracker.has_lost_a_rank or tracker.stopped_at < inf)

    def take(self, item: Step | Alert | Event) -> None:
        if isinstance(item, Step):
            if item.mode == "train":
                tracker = self._attempt(item.attempt, item.role).tracker
                tracker.trained(item.step, item.time, item.missing)
        elif isinstance(item, Alert) or item.kind in KINDS:
            is_a_join = isinstance(item, Event) and item.kind == "join"
            self._attempt(item.attempt, item.role if is_a_join else "")
            self._items[item.attempt].append(item)
            for history in self._attempts[item.attempt].values():
                history.take(item)

    def _attempt(self, number: int, role: str) -> AttemptHistory:
        roles = self._attempts[number]
        if role not in roles:
            roles[role] = AttemptHistory(number, role)
            for item in self._items[number]:
                roles[role].take(item)
        return roles[role]


def _most_telling(roles: dict[str, AttemptHistory]) -> AttemptHistory:
    """The history of the role that failed first, or that hung, or else of the main one."""
    training = {role: each for role, each in roles.items() if each.step is not None} or roles
    main = training[main_role(training)]
    if len(training) == 1:
        return main
    failure = main.tracker.first_failure()
    suspects = [failure.exit.get("of_role", main.role)] if failure else []
    hung = [each.role for each in main.open_alerts if each.rule in ("hang", "step_mismatch")]
    is_a_victim = failure is None or not has_failed_by_itself(failure.exit)
    suspects = [*hung, *suspects] if is_a_victim else suspects
    return next((training[role] for role in suspects if role in training), main)
