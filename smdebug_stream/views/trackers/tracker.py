"""What is sent to a tracker, and the interface of each tracker's module."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

from ...events.records import Alert

PREFIX = "smdebug"


class Point(NamedTuple):
    """The values of all series at one training step. All are finite."""

    step: int
    time: float
    values: Mapping[str, float]
    """By a name such as `loss/max`."""


class Notice(NamedTuple):
    """An incident that has begun, grown worse or ended."""

    alert: Alert
    title: str
    text: str
    fields: Mapping[str, str | int]
    """Its id, rule, state, severity and step, and its role, ranks and tensor if it has them."""


class Outcome(NamedTuple):
    """How the run has ended."""

    level: str
    """`critical`, `warning` or `fine`."""
    text: str
    fields: Mapping[str, str | int]
    """The verdict and its headline, how many incidents there were, and a failure's triage."""
    totals: Mapping[str, float]
    """Where the wall time went, by a name such as `total_seconds/training`."""


class Tracker(Protocol):
    """One run in a tracker. Any call may be slow or raise, and is then made again."""

    def link(self, scripts_run: Mapping[str, str]) -> None:
        """Refer to the script's own run in this tracker, as its `tracker` event gives it."""

    def log(self, points: Sequence[Point]) -> None: ...

    def notify(self, notice: Notice) -> None: ...

    def finish(self, outcome: Outcome) -> None: ...
