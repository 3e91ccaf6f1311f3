"""Spans that wait to be sent, and the source of those for garbage collection."""

from __future__ import annotations

import contextlib
import gc
import operator
import time
from collections import deque
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

from ...events.records import plain

MAX_WAITING = 20_000
BRIEF = 0.001
"""Seconds. A wait or a collection under this is of no interest."""
MAX_ARGUMENTS = 16
LONGEST_KEY = 50
LONGEST_NAME = 200


class RecordedSpan(NamedTuple):
    name: str
    category: str
    start: float
    duration: float
    step: int | None = None
    track: str = ""
    args: Mapping[str, Any] | None = None

    def to_json(self) -> dict[str, Any]:
        return self._asdict() | {
            "name": plain(self.name[:LONGEST_NAME]),
            "track": plain(self.track[:LONGEST_NAME]),
            "args": small(self.args) if self.args else {},
        }


def small(args: Mapping[str, Any]) -> dict[str, Any]:
    """A few numbers and short texts. Nothing keeps the user's objects alive."""
    kept = {}
    for key, value in list(args.items())[:MAX_ARGUMENTS]:
        is_number = isinstance(value, int | float)
        kept[str(key)[:LONGEST_KEY]] = value if is_number else str(value)[:LONGEST_NAME]
    return plain(kept)


class SpanBuffer:
    """Any thread may add."""

    def __init__(self) -> None:
        self._waiting: deque[RecordedSpan] = deque()
        self.overflowed = False

    def add(self, span: RecordedSpan) -> None:
        if len(self._waiting) < MAX_WAITING:
            self._waiting.append(span)
        else:
            self.overflowed = True

    def take(self) -> list[RecordedSpan]:
        return [self._waiting.popleft() for _ in range(len(self._waiting))]


class GcSpans:
    """Times garbage collections with a callback that runs no Python code.

    Python code there would be the first to run after a long collection. A signal's handler would
    then run inside it, and the collector would swallow the KeyboardInterrupt or SystemExit.

    So the callback is made of built-in parts. The collector calls it with "start" or "stop" and a
    dict. It is `getattr`, with that dict as the default, on an object whose two properties of
    those names each append a reading of the clock.
    """

    def __init__(self) -> None:
        self._stamps: deque[float] = deque(maxlen=MAX_WAITING)
        """When each began, and minus when each ended."""
        self._previous = 0.0
        now = iter(time.time, None)
        minus_now = map(operator.neg, now)
        stampers = {"start": self._stamper(now), "stop": self._stamper(minus_now)}
        self._callback = partial(getattr, type("Stampers", (), stampers)())
        gc.callbacks.append(self._callback)

    def _stamper(self, readings: Iterator[float]) -> property:
        return property(partial(next, map(self._stamps.append, readings)))

    def pauses(self) -> Iterator[tuple[float, float]]:
        """The start and length of each since the last call, unless it was brief."""
        while self._stamps:
            began = self._previous
            stamp = self._previous = self._stamps.popleft()
            if began > 0 and stamp < 0:
                length = -stamp - began
                if length >= BRIEF:
                    yield began, length

    def close(self) -> None:
        with contextlib.suppress(ValueError):
            gc.callbacks.remove(self._callback)
