"""Turns a subscriber's records into the items that it asked for, each once."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass

from ..events.assembler import Assembler
from ..events.catalog import TensorInfo
from ..events.records import Alert, Event, Metric, Record
from ..events.step import Step, is_unfinished
from ..protocol.wire import Kind

REMEMBERED_ALERTS = 100_000


@dataclass(frozen=True)
class Gap:
    """Training steps that a subscriber was too slow for. They are in the stored run.

    Alerts are never skipped.
    """

    steps: range
    attempt: int = 0


Item = Step | Alert | Metric | Event | Gap

_KIND_OF = {Alert: Kind.ALERT, Metric: Kind.METRIC, Event: Kind.EVENT}


class Inbox:
    """After a bus restarts, records that were not yet stored come again."""

    def __init__(self, kinds: list[Kind], only: tuple[str, ...], first_step: int) -> None:
        self.ready: deque[Item] = deque()
        self._kinds = kinds
        self._only = only
        self._first_step = first_step
        self._assembler = Assembler(only=only)
        self._latest: dict[tuple[int, str], tuple[int, int]] = {}
        """By attempt and mode, the last step and batch that were given."""
        self._alert_ids: dict[str, None] = {}
        """A set that keeps its order."""
        self._after_gap = False

    def restart(self, catalog: Iterable[TensorInfo] = ()) -> None:
        """The next records come from another source, with a catalog of its own."""
        self._assembler = Assembler(catalog, self._only)

    def mark_gap(self) -> None:
        self._after_gap = True

    def put(self, record: Record) -> None:
        item = self._assembler.feed(record)
        if item is None:
            return
        if isinstance(item, Step) and (is_unfinished(item) or not self._note_step(item)):
            return
        if isinstance(item, Alert) and not self._note_alert(item):
            return
        in_range = item.step is None or item.step >= self._first_step
        if in_range and _KIND_OF.get(type(item), Kind.STEP) in self._kinds:
            self.ready.append(item)

    def _note_step(self, step: Step) -> bool:
        """Whether it is new."""
        latest = self._latest.get((step.attempt, step.mode))
        if latest is not None and (step.step, step.batch) <= latest:
            return False
        self._latest[step.attempt, step.mode] = step.step, step.batch
        if self._after_gap and step.mode == "train":
            self._after_gap = False
            first_missed = latest[0] + 1 if latest else 0
            self.ready.append(Gap(range(first_missed, step.step), step.attempt))
        return True

    def _note_alert(self, alert: Alert) -> bool:
        """Whether it is new."""
        if alert.id in self._alert_ids:
            return False
        self._alert_ids[alert.id] = None
        if len(self._alert_ids) > REMEMBERED_ALERTS:
            del self._alert_ids[next(iter(self._alert_ids))]
        return True
