"""Measures how a step's time divides among its phases (input, forward, ...) and the monitor."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, Protocol

from ...events import phase_marks
from ...events.records import PHASES

MAX_MARKS = 100_000

Timestamp = tuple[Any, float]
"""A moment in a step: what `Clock.stamp` returned, and the monitor's total seconds until then."""


class Clock(Protocol):
    """A source of timestamps: the host's, or a GPU's, whose stamps can be read only later."""

    name: str

    def stamp(self, reuse: Any = None) -> Any:
        """Take a timestamp. A stamp that is no longer needed may be handed back in `reuse`."""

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


class OverheadTimer:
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

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """A context whose time is the job's own, such as a wait for its GPU."""
        was_running = self._is_running
        if was_running:
            self.stop()
        try:
            yield
        finally:
            if was_running:
                self.start()

    @property
    def seconds(self) -> float:
        return self._total + (time.perf_counter() - self.began if self._is_running else 0.0)


class Timeline:
    """The phases of one step, in order. Each lasts until the next begins, less the monitor's time.

    A GPU computes while the host runs our code. So on its clock, our time comes off `input` alone,
    in which the GPU waits for the host.
    """

    def __init__(self, clock: Clock, own_time: OverheadTimer, phase: str = "input") -> None:
        self.clock = clock
        self.start = time.time()
        self.phase = phase
        """The current phase."""
        self._own_time = own_time
        self._marks = [(phase, self.now())]
        self._has_ended = False

    def now(self, reuse: Timestamp | None = None) -> Timestamp:
        """The present moment. One that is no longer needed may be handed back in `reuse`."""
        return self.clock.stamp(reuse and reuse[0]), self._own_time.seconds

    def enter(self, phase: str, at: Timestamp | None = None) -> None:
        """Begin a phase. "" is for time that belongs to none, such as evaluation between steps."""
        if phase != self.phase and len(self._marks) < MAX_MARKS:
            self.phase = phase
            self._marks.append((phase, at or self.now()))

    def rename(self, phase: str) -> None:
        """Relabel the current phase, from its start."""
        self.phase = phase
        self._marks[-1] = phase, self._marks[-1][1]

    def end(self, at: Timestamp | None = None) -> None:
        """End the last phase: now, or `at` an earlier moment. Only the first call counts."""
        if not self._has_ended:
            self._has_ended = True
            self.phase = ""
            self._marks.append(("", at or self.now()))

    def ready(self) -> bool:
        """Whether every stamp can be read. They may be in several streams, so all are checked."""
        return all(self.clock.passed(stamp) for _, (stamp, _) in reversed(self._marks))

    def phase_on_device(self) -> str | None:
        """The phase that the device is in, or None if it has passed every stamp so far."""
        reached = ""
        for phase, (stamp, _) in self._marks.copy():
            if not self.clock.passed(stamp):
                return reached or "input"
            reached = phase
        return None

    def cost(self) -> float:
        """The monitor's seconds within its phases, once it has ended. No device is waited for."""
        total = 0.0
        for (phase, (_, before)), (_, (_, after)) in pairwise(self._marks):
            if phase:
                total += max(after - before, 0.0)
        return total

    def report(self) -> dict[str, Any]:
        """The fields of `StepHead` that are about time. Call it once the timeline is `ready`."""
        _, (first, _) = self._marks[0]
        is_on_host = isinstance(self.clock, HostClock)
        totals = dict.fromkeys(PHASES, 0.0)
        spans = []
        end = 0.0
        for (phase, (_, own_before)), (_, (stamp, own_after)) in pairwise(self._marks):
            begin, end = end, self.clock.between(first, stamp)
            if not phase:
                continue
            length = max(end - begin, 0.0)
            own = max(own_after - own_before, 0.0) if is_on_host or phase == "input" else 0.0
            own = min(own, length)
            totals[phase] += length - own
            # The monitor's time is scattered through the phase, so half comes off each end.
            spans.append((phase, begin + own / 2, length - own))
        return {
            "start": self.start,
            "duration": end,
            "clock": self.clock.name,
            "phases": list(totals.values()),
            "marks": phase_marks.pack(spans),
        }
