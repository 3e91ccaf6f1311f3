"""Waits for the bus at the end of a job: while it gets somewhere, and not for long otherwise."""

from __future__ import annotations

import time

from ..protocol.messages import Welcome

JOB_PATIENCE = 12.0
"""What the monitor's trouble may cost a job that has ended. Leaving takes a little more."""
SERVICE_PATIENCE = 90.0
"""Where no job waits, as under `serve`."""
ANSWER_SECONDS = 1.0
LINGER_SECONDS = 5.0
"""How long the ranks that outlive their job's command are still watched."""


class Stall:
    """Measures how long the bus has got nowhere."""

    def __init__(self) -> None:
        self._highest: dict[int, int] = {}
        """Of each of its counts. A bus that keeps restarting counts the same things again."""
        self._since = time.monotonic()

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._since

    def note(self, status: Welcome | None) -> None:
        for index, count in enumerate(status.progress if status else ()):
            if count > self._highest.get(index, 0):
                self._highest[index] = count
                self.excuse()

    def excuse(self) -> None:
        self._since = time.monotonic()
