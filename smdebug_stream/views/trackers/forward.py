"""The process that sends one run to one tracker. `processes.py` starts it.

One thread reads the run, and never waits for the tracker. The other sends, and tries again until
the run has ended. The process prints each new problem as a line, and leaves when its input closes.
"""

from __future__ import annotations

import os
import pkgutil
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from typing import TextIO, TypeVar

from ...client.subscription import subscribe
from ...events.records import Event
from ...masking import masked
from ..analysis.live import TENSORS
from ..console import printable
from .processes import TRACKERS
from .summary import Summarizer
from .tracker import Notice, Outcome, Point, Tracker

POLL_SECONDS = 0.25
RETRY_SECONDS = 10.0
LINK_SECONDS = 30.0
"""How long the first steps wait for the script's own run, whose project ours is to share."""
MAX_HELD_POINTS = 100_000
"""While a tracker is down, older points are dropped. Notices never are."""
POINTS_AT_ONCE = 40
MAX_PROBLEM = 400
NICENESS = 10
T = TypeVar("T")


class Forwarder:
    """Queues what `read` finds in the run, and gives it to the tracker in `send`."""

    def __init__(self, name: str, run: str, say: Callable[[str], None]) -> None:
        self._name = name
        self._run = run
        self._say = say
        self._points: deque[Point] = deque(maxlen=MAX_HELD_POINTS)
        self._notices: deque[Notice] = deque()
        self._outcome: Outcome | None = None
        self._scripts_run: Mapping[str, str] = {}
        self._has_ended = threading.Event()
        self._has_complained = False

    def read(self, timeout: float, role: str | None) -> None:
        try:
            with subscribe(
                self._run, tensors=TENSORS, start=0, events=True, timeout=timeout, digests=True
            ) as items:
                summarizer = Summarizer(self._run, role)
                for item in items:
                    if isinstance(item, Event) and item.kind == "tracker":
                        if item.data.get("tracker") == self._name:
                            self._scripts_run = self._scripts_run or item.data
                    for each in summarizer.take(item):
                        self._queue(each)
            for last in summarizer.end():
                self._queue(last)
        except Exception as error:
            self._say(_in_words(error))
        finally:
            self._has_ended.set()

    def send(self) -> bool:
        """Return whether the tracker has got all of the run."""
        try:
            make = pkgutil.resolve_name(f"{__package__}.{TRACKERS[self._name].implementation}")
            self._wait_for_the_scripts_run()
            if self._has_ended.is_set() and not (self._points or self._outcome):
                return False
            linked = self._scripts_run
            tracker: Tracker = self._persist(make, printable(masked(self._run)), linked)
            while True:
                is_last_round = self._has_ended.is_set()
                if linked is not self._scripts_run:
                    self._persist(tracker.link, linked := self._scripts_run)
                self._drain(tracker)
                if is_last_round:
                    break
                self._has_ended.wait(1)
            if self._outcome:
                self._persist(tracker.finish, self._outcome)
        except Exception as error:
            self._complain(error)
            return False
        return self._outcome is not None

    def _queue(self, item: Point | Notice | Outcome) -> None:
        if isinstance(item, Point):
            self._points.append(item)
        elif isinstance(item, Notice):
            self._notices.append(item)
        else:
            self._outcome = item

    def _wait_for_the_scripts_run(self) -> None:
        while not (self._points or self._notices or self._has_ended.wait(POLL_SECONDS)):
            pass
        deadline = time.monotonic() + LINK_SECONDS * TRACKERS[self._name].has_runs
        while time.monotonic() < deadline and not (self._scripts_run or self._notices):
            if self._has_ended.wait(POLL_SECONDS):
                return

    def _drain(self, tracker: Tracker) -> None:
        while self._notices or self._points:
            if self._notices:
                self._persist(tracker.notify, self._notices.popleft())
            else:
                count = min(len(self._points), POINTS_AT_ONCE)
                self._persist(tracker.log, [self._points.popleft() for _ in range(count)])

    def _persist(self, call: Callable[..., T], *arguments: object) -> T:
        """Call until it succeeds. Once the run has ended, one more failure is final."""
        while True:
            is_final = self._has_ended.is_set()
            try:
                return call(*arguments)
            except Exception as error:
                if is_final:
                    raise
                self._complain(error)
            self._has_ended.wait(RETRY_SECONDS)

    def _complain(self, error: Exception) -> None:
        if not self._has_complained:
            self._has_complained = True
            self._say(_in_words(error))


def _in_words(error: Exception) -> str:
    return " ".join(masked(str(error) or repr(error)).split())[:MAX_PROBLEM]


def _own_output() -> TextIO:
    """Standard output, which a tracker's client can't write to any more: it may print a token."""
    own = open(os.dup(1), "w", encoding="utf-8", errors="backslashreplace", buffering=1)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    return own


def _leave_with_the_parent(pipe: int) -> None:
    os.read(pipe, 1)
    os._exit(1)


def main(name: str, run: str, timeout: str, role: str | None = None) -> None:
    os.nice(NICENESS)
    output = _own_output()
    threading.Thread(target=_leave_with_the_parent, args=(os.dup(0),), daemon=True).start()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    forwarder = Forwarder(name, run, lambda text: print(text, file=output))
    threading.Thread(target=forwarder.read, args=(float(timeout), role), daemon=True).start()
    os._exit(0 if forwarder.send() else 1)  # a client's exit handlers would wait for its server
