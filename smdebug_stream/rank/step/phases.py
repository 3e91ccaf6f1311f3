"""Measures how a step's time divides among its phases (input, forward, ...) and the monitor."""

from __future__ import annotations

import time
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple, Protocol

from ...events.records import PHASES
from ...protocol import phase_marks

MAX_MARKS = 100_000


class Clock(Protocol):
    """A source of timestamps: the host's, or a GPU's, whose stamps can be read only later."""

    name: str

    def stamp(self, reuse: Any = None) -> Any:
        """Mark the present. A stamp that is no longer needed may be handed back in `reuse`."""

    def passed(self, stamp: Any) -> bool:
        """Whether the stamp's time can be read without waiting."""

    def between(self, first: Any, last: Any) -> float: ...


class HostClock:
    """The `Clock` for work on the CPU, which is `time.perf_counter`."""

    name = "host"

    def stamp(self, reuse: Any = None) -> float:
        return time.perf_counter()

    def passed(self, stamp: float) -> bool:
        return True

    def between(self, first: float, last: float) -> float:
        return last - first


class OwnTime:
    """A stopwatch for the time that the job spends in the monitor's code, by the host's clock."""

    def __init__(self) -> None:
        self.began = 0.0
        """When it was last started, by `time.perf_counter`."""
        self._is_running = False
        self._total = 0.0

    def start(self) -> bool:
        """Returns False if it is running already. Only the caller that started it may stop it."""
        if self._is_running:
            return False
        self.began = time.perf_counter()
        self._is_running = True
        return True

    def stop(self) -> None:
        self._total += time.perf_counter() - self.began
        self._is_running = False

    @property
    def seconds(self) -> float:
        return self._total + (time.perf_counter() - self.began if self._is_running else 0.0)


class Timestamp(NamedTuple):
    """A moment in a step, with the monitor's total time up to that moment."""

    stamp: Any
    """What `Clock.stamp` returned."""
    own_seconds: float
    """What `OwnTime` showed then."""


class Timeline:
    """The phases of one step, in order. Each lasts until the next begins, less the monitor's time.

    A GPU computes while the host runs our code. So on its clock, our time comes off `input` alone,
    in which the GPU waits for the host.
    """

    def __init__(self, clock: Clock, own_time: OwnTime, phase: str = "input") -> None:
        self.clock = clock
        self.start = time.time()
        self._own_time = own_time
        self._marks = [(phase, self.now())]
        self._has_ended = False

    @property
    def phase(self) -> str:
        return self._marks[-1][0]

    def now(self, reuse: Timestamp | None = None) -> Timestamp:
        """The present moment. One that is no longer needed may be handed back in `reuse`."""
        return Timestamp(self.clock.stamp(reuse and reuse.stamp), self._own_time.seconds)

    def enter(self, phase: str, at: Timestamp | None = None) -> None:
        """Begin a phase. "" is for time that belongs to none, such as evaluation between steps."""
        if phase != self.phase and len(self._marks) < MAX_MARKS:
            self._marks.append((phase, at or self.now()))

    def rename(self, phase: str) -> None:
        """Relabel the current phase, from its start."""
        self._marks[-1] = phase, self._marks[-1][1]

    def end(self, at: Timestamp | None = None) -> None:
        """End the last phase: now, or `at` an earlier moment. Only the first call counts."""
        if not self._has_ended:
            self._has_ended = True
            self._marks.append(("", at or self.now()))

    def ready(self) -> bool:
        """Whether every stamp can be read. They may be in several streams, so all are checked."""
        return all(self.clock.passed(moment.stamp) for _, moment in reversed(self._marks))

    def phase_on_device(self) -> str | None:
        """The phase that the device is in, or None if it has passed every stamp so far."""
        reached = ""
        for phase, moment in self._marks.copy():
            if not self.clock.passed(moment.stamp):
                return reached or "input"
            reached = phase
        return None

    def cost(self) -> float:
        """The monitor's seconds within its phases, once it has ended. No device is waited for."""
        return sum(own for (phase, _), own in zip(self._marks, self._own(), strict=False) if phase)

    def spans(self) -> list[tuple[str, float, float]]:
        """Each phase, with its start and its length in seconds from the step's start.

        The monitor's time is scattered through a phase. Half of it comes off each end.
        """
        first = self._marks[0][1].stamp
        times = pairwise(self.clock.between(first, moment.stamp) for _, moment in self._marks)
        is_on_host = isinstance(self.clock, HostClock)
        spans = []
        for (phase, _), (begin, end), own in zip(self._marks, times, self._own(), strict=False):
            length = max(end - begin, 0.0)
            ours = min(own, length) if is_on_host or phase == "input" else 0.0
            if phase:
                spans.append((phase, begin + ours / 2, length - ours))
        return spans

    def _own(self) -> Iterator[float]:
        """The monitor's seconds from each mark to the next."""
        readings = (moment.own_seconds for _, moment in self._marks)
        return (max(later - earlier, 0.0) for earlier, later in pairwise(readings))

    def report(self) -> dict[str, Any]:
        """The fields of `StepHead` that are about time."""
        spans = self.spans()
        totals = dict.fromkeys(PHASES, 0.0)
        for phase, _, length in spans:
            totals[phase] += length
        return {
            "start": self.start,
            "duration": self.clock.between(self._marks[0][1].stamp, self._marks[-1][1].stamp),
            "clock": self.clock.name,
            "phases": list(totals.values()),
            "marks": phase_marks.pack(spans),
        }
