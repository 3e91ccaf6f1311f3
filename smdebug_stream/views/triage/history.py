"""Collects what a run knows of each attempt's end, from its stored tables or from live items."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from math import inf

import pyarrow.compute as pc

from ...events.endings.exits import ExitTracker
from ...events.ranks import from_label
from ...events.records import Alert, Event
from ...events.step import Step
from ...store.run import Run

KINDS = ("join", "exit", "raised", "crash", "job", "signal", "stop", "host", "startup")
LAST_STEPS = 200
"""How many of a stored attempt's steps are looked at."""


@dataclass
class AttemptHistory:
    """One attempt's events and alerts, in the order of the stream."""

    number: int = 0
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


class JobHistory:
    """All attempts of a run."""

    def __init__(self) -> None:
        self._attempts: dict[int, AttemptHistory] = defaultdict(AttemptHistory)

    @classmethod
    def of(cls, run: Run) -> JobHistory:
        history = cls()
        items: list[Event | Alert] = [*run.events(*KINDS), *run.alerts()]
        for item in items:
            history.take(item)
        rows = run.table("steps", ["attempt", "mode", "step", "time", "missing", "late"])
        rows = rows.filter(pc.and_(pc.equal(rows["mode"], "train"), pc.invert(rows["late"])))
        steps = rows.group_by(["attempt", "step", "missing"]).aggregate([("time", "max")])
        for number in pc.unique(steps["attempt"]).to_pylist():
            own = steps.filter(pc.equal(steps["attempt"], number)).sort_by("step")
            tracker = history._attempt(number).tracker
            for row in own[-LAST_STEPS:].to_pylist():
                tracker.trained(row["step"], row["time_max"], from_label(row["missing"]))
        return history

    @property
    def attempts(self) -> list[AttemptHistory]:
        """The oldest first. There is always one."""
        return [self._attempts[number] for number in sorted(self._attempts)] or [AttemptHistory()]

    @property
    def has_an_end(self) -> bool:
        """Whether the last attempt's end was heard of. `serve` may be ended before its job is."""
        tracker = self.attempts[-1].tracker
        return bool(tracker.jobs or tracker.has_lost_a_rank or tracker.stopped_at < inf)

    def take(self, item: Step | Alert | Event) -> None:
        if isinstance(item, Alert):
            self._attempt(item.attempt).alerts.append(item)
        elif isinstance(item, Step):
            if item.mode == "train":
                self._attempt(item.attempt).tracker.trained(item.step, item.time, item.missing)
        elif item.kind in KINDS:
            attempt = self._attempt(item.attempt)
            attempt.events.append(item)
            attempt.tracker.take(item)
            if item.kind == "join" and item.rank is not None:
                attempt.hosts[item.rank] = item.data.get("host", "")

    def _attempt(self, number: int) -> AttemptHistory:
        attempt = self._attempts[number]
        attempt.number = number
        return attempt
