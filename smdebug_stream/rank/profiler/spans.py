"""Spans, which are named intervals of time, and their sources inside a rank.

The sources are garbage collections, and other tools' files in Chrome's trace format: torch's,
and Horovod's and SMDDP's while they grow.
"""

from __future__ import annotations

import contextlib
import gc
import json
import operator
import os
import re
import time
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

from ...events.records import json_safe

MAX_WAITING = 20_000
MIN_SPAN_SECONDS = 0.001
"""A shorter wait or garbage collection is of no interest."""
MAX_ARGUMENTS = 16
MAX_KEY_LENGTH = 50
MAX_NAME_LENGTH = 200

PIECE_BYTES = 1 << 20
MAX_NESTED = 65
MICROSECONDS = 1e6
_BETWEEN_EVENTS = re.compile(r"[\s\[\],]*")
TraceEvent = dict[str, Any]
Place = tuple[Any, Any]
"""A process and a thread."""


class RecordedSpan(NamedTuple):
    """A named interval of time on one rank, which has yet to be sent."""

    name: str
    category: str
    start: float
    duration: float
    step: int | None = None
    track: str = ""
    args: Mapping[str, Any] | None = None

    def to_json(self) -> dict[str, Any]:
        return self._asdict() | {
            "name": json_safe(self.name[:MAX_NAME_LENGTH]),
            "track": json_safe(self.track[:MAX_NAME_LENGTH]),
            "args": truncated_args(self.args) if self.args else {},
        }


def truncated_args(args: Mapping[str, Any]) -> dict[str, Any]:
    """Cut a span's arguments down to a few numbers and short strings, keeping no object alive."""
    kept = {}
    for key, value in list(args.items())[:MAX_ARGUMENTS]:
        is_number = isinstance(value, int | float)
        kept[str(key)[:MAX_KEY_LENGTH]] = value if is_number else str(value)[:MAX_NAME_LENGTH]
    return json_safe(kept)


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
        """The start time of each collection, and its end time negated."""
        self._previous = 0.0
        now = iter(time.time, None)
        minus_now = map(operator.neg, now)
        stampers = {"start": self._stamper(now), "stop": self._stamper(minus_now)}
        self._callback = partial(getattr, type("Stampers", (), stampers)())
        gc.callbacks.append(self._callback)

    def _stamper(self, readings: Iterator[float]) -> property:
        return property(partial(next, map(self._stamps.append, readings)))

    def pauses(self) -> Iterator[tuple[float, float]]:
        """The start and length of each collection since the last call, unless it was brief."""
        while self._stamps:
            began = self._previous
            stamp = self._previous = self._stamps.popleft()
            if began > 0 and stamp < 0:
                length = -stamp - began
                if length >= MIN_SPAN_SECONDS:
                    yield began, length

    def close(self) -> None:
        with contextlib.suppress(ValueError):
            gc.callbacks.remove(self._callback)


class ChromeTraceParser:
    """Turns events of Chrome's trace format into spans. Their times count from `origin`.

    An event's "ph" says what it is: "B" begins a span, "E" ends one, "X" is a whole one, and "M"
    says something about the file.
    """

    def __init__(self, category: str, origin: float | None = None) -> None:
        self._category = category
        self._origin = origin
        self._names: dict[Any, str] = {}
        """The names of threads, and of whole processes."""
        self._open: dict[Place, deque[TraceEvent]] = defaultdict(lambda: deque(maxlen=MAX_NESTED))

    def spans(self, events: Iterable[TraceEvent]) -> Iterator[RecordedSpan]:
        for event in events:
            kind = event.get("ph")
            args = event.get("args") or {}
            place = event.get("pid"), event.get("tid")
            if kind == "M":
                self._read_metadata(event.get("name"), args, place)
            elif kind == "B":
                self._open[place].append(event)
            elif kind == "E" and self._open[place]:
                begin = self._open[place].pop()
                length = float(event["ts"]) - float(begin["ts"])
                yield self._span(begin, length, place, begin.get("args") or args)
            elif kind == "X":
                yield self._span(event, float(event.get("dur", 0)), place, args)

    def _read_metadata(self, about: str | None, args: dict[str, Any], place: Place) -> None:
        if "start_time_since_epoch_in_micros" in args:
            self._origin = args["start_time_since_epoch_in_micros"] / MICROSECONDS
        elif about == "thread_name" and "name" in args:
            self._names[place] = str(args["name"]).strip()
        elif about == "process_name" and "name" in args:
            self._names[place[0]] = str(args["name"]).strip()

    def _span(
        self, event: TraceEvent, length: float, place: Place, args: dict[str, Any]
    ) -> RecordedSpan:
        if self._origin is None:
            raise ValueError("it does not say when it began")
        process = place[0]
        return RecordedSpan(
            name=str(event.get("name", "")),
            category=self._category,
            start=self._origin + float(event["ts"]) / MICROSECONDS,
            duration=max(length, 0) / MICROSECONDS,
            track=self._names.get(place) or self._names.get(process) or str(process),
            args=args,
        )


class GrowingTrace:
    """Reads spans from a Chrome trace file that another tool is still writing.

    The file is a JSON array. Its writer may be in the middle of an event, and overwrites the
    closing bracket with each new one.
    """

    def __init__(self, path: str, category: str) -> None:
        self.path = path
        self._category = category
        self._start_over(inode=0)

    def read(self) -> list[RecordedSpan] | None:
        """The spans in the next piece of the file, or None if it has no new event."""
        try:
            text = self._next_piece()
        except FileNotFoundError:
            return None
        events, end = _whole_events(text)
        if not end:
            return None
        self._offset += len(text[:end].encode(errors="surrogateescape"))
        return list(self._events.spans(events))

    def _start_over(self, inode: int) -> None:
        self._events = ChromeTraceParser(self._category)
        self._offset = 0
        self._inode = inode

    def _next_piece(self) -> str:
        with open(self.path, "rb") as file:
            found = os.fstat(file.fileno())
            if found.st_ino != self._inode or found.st_size < self._offset:
                self._start_over(found.st_ino)
            file.seek(self._offset)
            return file.read(PIECE_BYTES).decode(errors="surrogateescape")


def _whole_events(text: str) -> tuple[list[TraceEvent], int]:
    """The events at the start of the text, and where the last of them ends."""
    decoder = json.JSONDecoder(strict=False)
    events: list[TraceEvent] = []
    end = 0
    while True:
        gap = _BETWEEN_EVENTS.match(text, end)
        start = gap.end() if gap else end
        try:
            event, end = decoder.raw_decode(text, start)
        except ValueError:
            next_event = text.find("\n{", start)
            if next_event < 0:
                return events, end
            end = next_event  # it is whole but not JSON: Horovod doesn't escape tensors' names
            continue
        if isinstance(event, dict):
            events.append(event)
