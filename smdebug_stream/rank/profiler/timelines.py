"""Reads other tools' trace files as spans: torch's, and Horovod's and SMDDP's while they grow."""

from __future__ import annotations

import json
import os
import re
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from typing import Any

from .spans import RecordedSpan

PIECE_BYTES = 1 << 20
MAX_NESTED = 65
MICROSECONDS = 1e6
_BETWEEN_EVENTS = re.compile(r"[\s\[\],]*")
Event = dict[str, Any]
Place = tuple[Any, Any]
"""A process and a thread."""


class TraceEvents:
    """Turns events of Chrome's trace format into spans. Their times count from `origin`.

    An event's "ph" says what it is: "B" begins a span, "E" ends one, "X" is a whole one, and "M"
    says something about the file.
    """

    def __init__(self, category: str, origin: float | None = None) -> None:
        self._category = category
        self._origin = origin
        self._names: dict[Any, str] = {}
        """Of places, and of whole processes."""
        self._open: dict[Place, deque[Event]] = defaultdict(lambda: deque(maxlen=MAX_NESTED))

    def spans(self, events: Iterable[Event]) -> Iterator[RecordedSpan]:
        for event in events:
            kind = event.get("ph")
            args = event.get("args") or {}
            place = event.get("pid"), event.get("tid")
            if kind == "M":
                self._learn(event.get("name"), args, place)
            elif kind == "B":
                self._open[place].append(event)
            elif kind == "E" and self._open[place]:
                begin = self._open[place].pop()
                length = float(event["ts"]) - float(begin["ts"])
                yield self._span(begin, length, place, begin.get("args") or args)
            elif kind == "X":
                yield self._span(event, float(event.get("dur", 0)), place, args)

    def _learn(self, about: str | None, args: dict[str, Any], place: Place) -> None:
        if "start_time_since_epoch_in_micros" in args:
            self._origin = args["start_time_since_epoch_in_micros"] / MICROSECONDS
        elif about == "thread_name" and "name" in args:
            self._names[place] = str(args["name"]).strip()
        elif about == "process_name" and "name" in args:
            self._names[place[0]] = str(args["name"]).strip()

    def _span(
        self, event: Event, length: float, place: Place, args: dict[str, Any]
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
    """A JSON array that is being written.

    Its writer may be in mid-event, and overwrites the closing bracket with each new one.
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
        self._events = TraceEvents(self._category)
        self._offset = 0
        self._inode = inode

    def _next_piece(self) -> str:
        with open(self.path, "rb") as file:
            found = os.fstat(file.fileno())
            if found.st_ino != self._inode or found.st_size < self._offset:
                self._start_over(found.st_ino)
            file.seek(self._offset)
            return file.read(PIECE_BYTES).decode(errors="surrogateescape")


def _whole_events(text: str) -> tuple[list[Event], int]:
    """The events at the start of the text, and where the last of them ends."""
    decoder = json.JSONDecoder(strict=False)
    events: list[Event] = []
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
