"""A rank's part in stopping all ranks at one step, without a collective.

The bus asks every rank for the first step whose end it has not passed. A rank that has promised
one waits there until the bus names the latest of those steps, and all ranks stop at that one.

| State | Event | Next state |
|---|---|---|
| free | `promise` | promised: the next `must_stop` waits |
| promised | `commit` with a step | committed: `must_stop` is true from that step on |
| promised | `commit` with none, or `LONGEST_WAIT` passes | free |
"""

from __future__ import annotations

import threading

LONGEST_WAIT = 10.0
"""Seconds. A bus that has gone must not hang the job."""


class StopGate:
    def __init__(self) -> None:
        self.reason = ""
        self._changed = threading.Condition()
        self._next = 0
        """The first step whose end has not been passed."""
        self._promised = False
        self._stop_at: int | None = None

    def promise(self) -> int:
        with self._changed:
            self._promised = True
            return self._next

    def commit(self, step: int | None, reason: str = "") -> None:
        """With no step, the stop is called off."""
        with self._changed:
            self._promised = False
            self._stop_at = step
            self.reason = reason
            self._changed.notify_all()

    def must_stop(self, step: int) -> bool:
        """Called on the training thread as `step` ends."""
        with self._changed:
            if self._promised:
                self._next = step
                self._changed.wait_for(lambda: not self._promised, LONGEST_WAIT)
                self._promised = False
            self._next = step + 1
            return self._stop_at is not None and step >= self._stop_at
