"""Gives a step to what is sent by processes that take none: a driver's metrics, a generator's news.

A frame belongs to the last step of the main role that had ended when it was made. Frames and steps
come over different connections, in any order. So a frame waits until a later step has closed, or
for WAIT_SECONDS. Before the job's first step it waits for that.
"""

from __future__ import annotations

import bisect
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from ...events import rows as R
from ...protocol.frames import EventFrame, StepFrame
from .members import Member

WAIT_SECONDS = 5.0
MAX_WAITING = 10_000
KEPT_STEPS = 10_000


class WaitingFrame(NamedTuple):
    """A frame that has no step yet."""

    time: float
    """When it was made."""
    arrived: float
    """On the merge's clock."""
    sender: Member
    frame: StepFrame | EventFrame


class StepEnds:
    """When one role's latest training steps ended, and which metrics the last one was given."""

    def __init__(self) -> None:
        self._ends: deque[tuple[float, int]] = deque(maxlen=KEPT_STEPS)
        self._step = self._batch = -1
        self._entries: set[float] = set()

    def __bool__(self) -> bool:
        return bool(self._ends)

    def add(self, time: float, step: int) -> None:
        self._ends.append((time, step))

    def step_at(self, time: float) -> int:
        ended = bisect.bisect(self._ends, (time, float("inf")))
        return self._ends[ended - 1][1] if ended else max(self._ends[0][1] - 1, 0)

    def batch_for(self, step: int, frame: StepFrame) -> int:
        """A metric that is logged again in one step goes under the next `batch`."""
        entries = set(frame.rows[:, R.ENTRY].tolist())
        if step != self._step or entries & self._entries:
            self._batch = self._batch + 1 if step == self._step else 0
            self._step, self._entries = step, set()
        self._entries |= entries
        return self._batch


class WaitingFrames:
    """The frames that have no step yet, in the order in which they were made."""

    def __init__(self) -> None:
        self._frames: list[WaitingFrame] = []

    def __bool__(self) -> bool:
        return bool(self._frames)

    def add(self, sender: Member, frame: StepFrame | EventFrame, now: float) -> None:
        time = frame.report.start if isinstance(frame, StepFrame) else frame.time
        waiting = WaitingFrame(time, now, sender, frame)
        bisect.insort(self._frames, waiting, key=lambda each: each.time)

    def due(self, made_before: float, now: float) -> Iterator[WaitingFrame]:
        """Take out those that were made before a time, or have waited for long enough."""
        while self._frames and (
            self._frames[0].time < made_before or self._frames[0].arrived + WAIT_SECONDS <= now
        ):
            yield self._frames.pop(0)

    def acknowledge(self) -> None:
        """Count all as stored, while no step has come. Their processes must be able to end."""
        for each in self._frames:
            each.sender.take(each.frame.seq)
        del self._frames[:-MAX_WAITING]
