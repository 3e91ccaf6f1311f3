"""Decides when the steps of one group of ranks close.

For the oldest open step of a mode, each rank is in one of these states:

    awaited     It has not finished through that step.
    finished    It has sent that step or a later one, or its process has ended.
    given up    It sent nothing for the mode's deadline while a step waited for it. It is awaited
                again as soon as it delivers a step that has not closed.

Invariants:
- A step closes when no rank is awaited. It closes once, and a mode's steps close in order.
- Evaluation before step s is over on a rank that has finished training step s.
- No mode waits for another.
"""

from __future__ import annotations

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from ...events.records import MODES
from ...protocol.frames import StepFrame
from .bundles import Bundle

Mark = tuple[int, int]
"""A step and a batch."""

NOTHING: Mark = (-1, 0)
LAST_BATCH = 2**62
DEADLINES = {"train": 30.0, "eval": 10.0, "predict": 10.0}
"""In seconds."""


@dataclass
class OpenStep:
    """A step that some ranks have sent, and that has not closed yet."""

    opened: float
    bundles: list[Bundle] = field(default_factory=list)
    follows: list[StepFrame] = field(default_factory=list)
    waiting_for: set[int] | None = None
    """Worked out when the step becomes its mode's oldest, so that a frame costs O(1)."""


class Watermark:
    """How far each rank has come in one mode, such as training, and that mode's open steps."""

    def __init__(self, mode: str, world: int, closed: Mark = NOTHING) -> None:
        self.mode, self.world, self.closed = mode, world, closed
        self.given_up: set[int] = set()
        self.open: dict[Mark, OpenStep] = {}
        self._oldest: list[Mark] = []
        """The keys of `open`, as a heap."""
        self._finished = [NOTHING] * world

    def deliver(self, ranks: Sequence[int], mark: Mark, now: float) -> OpenStep:
        if mark not in self.open:
            self.open[mark] = OpenStep(now)
            heapq.heappush(self._oldest, mark)
        if self.given_up:
            self.given_up.difference_update(ranks)
        return self.open[mark]

    def finish(self, ranks: Sequence[int], mark: Mark) -> None:
        """Note that the ranks will send nothing more up to and including `mark`."""
        finished = self._finished
        for rank in ranks:
            if finished[rank] < mark:
                finished[rank] = mark
        oldest = self.oldest()
        if oldest is not None and mark >= oldest and (waiting := self.open[oldest].waiting_for):
            waiting.difference_update(ranks)

    def oldest(self) -> Mark | None:
        return self._oldest[0] if self._oldest else None

    def waiting_for(self) -> set[int]:
        """The ranks that the oldest open step awaits."""
        mark = self._oldest[0]
        step = self.open[mark]
        if step.waiting_for is None:
            behind = {rank for rank, finished in enumerate(self._finished) if finished < mark}
            step.waiting_for = behind - self.given_up
        return step.waiting_for

    def give_up(self, ranks: set[int]) -> None:
        self.given_up |= ranks
        self.waiting_for().difference_update(ranks)

    def pop(self) -> OpenStep:
        self.closed = heapq.heappop(self._oldest)
        if self._oldest:
            self.open[self._oldest[0]].waiting_for = None
        return self.open.pop(self.closed)


class AttemptWatermarks:
    """The watermarks of all modes, for one role in one attempt."""

    def __init__(self, world: int, closed: dict[str, Mark] | None = None) -> None:
        self.world = world
        self.modes = {
            mode: Watermark(mode, world, (closed or {}).get(mode, NOTHING)) for mode in MODES
        }
        self._heard: dict[int, float] = {}
        """When each rank last sent a step."""

    def closed(self) -> dict[str, Mark]:
        """By mode, the last step that has closed."""
        return {mode: watermark.closed for mode, watermark in self.modes.items()}

    def deliver(self, ranks: Sequence[int], mode: str, mark: Mark, now: float) -> OpenStep | None:
        """Note that these ranks have sent a step. Returns that step, or None if it has closed."""
        self._heard.update(dict.fromkeys(ranks, now))
        watermark = self.modes[mode]
        step = watermark.deliver(ranks, mark, now) if mark > watermark.closed else None
        # Evaluation comes before the training step whose number it has.
        others_through = mark[0] if mode == "train" else mark[0] - 1
        for other in self.modes.values():
            other.finish(ranks, mark if other is watermark else (others_through, LAST_BATCH))
        return step

    def open_step_of(self, frame: StepFrame, now: float) -> OpenStep | None:
        """The step that a frame of later values belongs to, or None if that has closed."""
        self._heard[frame.report.rank] = now
        return self.modes[frame.mode].open.get((frame.step, 0))

    def end(self, rank: int) -> None:
        for watermark in self.modes.values():
            watermark.finish((rank,), (LAST_BATCH, LAST_BATCH))

    def expire(self, now: float, also_the_slow: bool = False) -> None:
        """Give up on the ranks that have been silent for too long."""
        for watermark in self.modes.values():
            oldest = watermark.oldest()
            if oldest is None:
                continue
            cutoff = now - DEADLINES[watermark.mode]
            if watermark.open[oldest].opened <= cutoff:
                awaited = watermark.waiting_for()
                silent = {rank for rank in awaited if self._heard.get(rank, cutoff) <= cutoff}
                watermark.give_up(set(awaited) if also_the_slow else silent)

    def close(self, force: bool = False) -> Iterator[OpenStep]:
        """The steps that can close, oldest first. With `force`, all of them."""
        while watermark := self._next_to_close(force):
            yield watermark.pop()

    def _next_to_close(self, force: bool) -> Watermark | None:
        ready = []
        for order, watermark in enumerate(self.modes.values()):
            oldest = watermark.oldest()
            if oldest is not None and (force or not watermark.waiting_for()):
                ready.append((oldest[0], order, watermark))
        return min(ready)[-1] if ready else None
