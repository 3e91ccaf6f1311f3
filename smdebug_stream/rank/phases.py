"""Divides a rank's time among the phases of its steps."""

from __future__ import annotations

import time
from typing import Any, Protocol

from ..events import phase_marks
from ..events.records import PHASES

MOST_MARKS = 100_000


class Clock(Protocol):
    name: str

    def stamp(self, reuse: Any = None) -> Any:
        """Mark the present. A stamp that is no longer needed may be handed back in `reuse`."""

    def passed(self, stamp: Any) -> bool:
        """Whether its time can be read without waiting."""

    def between(self, first: Any, last: Any) -> float: ...


class HostClock:
    name = "host"

    def stamp(self, reuse: Any = None) -> float:
        return time.perf_counter()

    def passed(self, stamp: float) -> bool:
        return True

    def between(self, first: float, last: float) -> float:
        return last - first


class Timeline:
    """The phases of one step, in order. Each lasts until the next begins."""

    def __init__(self, clock: Clock, phase: str = "input") -> None:
        self.clock = clock
        self.start = time.time()
        self._marks: list[tuple[str, Any]] = [(phase, clock.stamp())]
        self._has_ended = False

    @property
    def phase(self) -> str:
        return self._marks[-1][0]

    def enter(self, phase: str, stamp: Any = None) -> None:
        """The empty phase is time that belongs to none, such as evaluation between two steps."""
        if phase != self.phase and len(self._marks) < MOST_MARKS:
            self._marks.append((phase, self.clock.stamp() if stamp is None else stamp))

    def rename(self, phase: str) -> None:
        """The present phase has turned out to be another."""
        self._marks[-1] = phase, self._marks[-1][1]

    def end(self, stamp: Any = None) -> None:
        """Now, or at an earlier `stamp`. Only the first call counts."""
        if not self._has_ended:
            self._has_ended = True
            self._marks.append(("", self.clock.stamp() if stamp is None else stamp))

    def ready(self) -> bool:
        """Marks may lie in several streams, so the last doesn't speak for all."""
        return all(self.clock.passed(stamp) for _, stamp in reversed(self._marks))

    def phase_on_device(self) -> str | None:
        """Where the device is, unless it has passed every mark so far."""
        reached = ""
        for phase, stamp in self._marks.copy():
            if not self.clock.passed(stamp):
                return reached or "input"
            reached = phase
        return None

    def spans(self) -> list[tuple[str, float, float]]:
        """Each phase, with its start and its length in seconds from the step's start."""
        times = [self.clock.between(self._marks[0][1], stamp) for _, stamp in self._marks]
        return [
            (phase, begin, max(end - begin, 0.0))
            for (phase, _), begin, end in zip(self._marks, times, times[1:], strict=False)
            if phase
        ]

    def report(self) -> dict[str, Any]:
        """The fields of `StepHead` that are about time."""
        spans = self.spans()
        totals = dict.fromkeys(PHASES, 0.0)
        for phase, _, length in spans:
            totals[phase] += length
        return {
            "start": self.start,
            "duration": self.clock.between(self._marks[0][1], self._marks[-1][1]),
            "clock": self.clock.name,
            "phases": list(totals.values()),
            "marks": phase_marks.pack(spans),
        }
