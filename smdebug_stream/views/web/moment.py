"""A run as it was stored at one time, and the answers that have been worked out from that."""

from __future__ import annotations

import copy
import threading
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from ...store.inspection import Inspection, fingerprint
from ..analysis.facts import Facts
from ..charts.grids import Readings

T = TypeVar("T")

MAX_ANSWERS = 12


class RunSnapshot:
    def __init__(self, location: str, checking_seconds: float) -> None:
        self.fingerprint = fingerprint(location)
        """Of its files. It is taken first, so that a change during the reading is not missed."""
        self.run = Inspection(location)
        self.facts = Facts.of(self.run, checking_seconds)
        """A live run's items are added to these."""
        self.stored_facts = self.facts if self.facts.finished else copy.deepcopy(self.facts)
        self.stored_facts.damaged = self.facts.damaged  # any later reading may add to it
        attempts = self.facts.attempts
        self.stored = {number: each.latest for number, each in attempts.items() if each.steps}
        """Each attempt's last step."""
        self.readings = Readings(
            self.run, max((each.world for each in attempts.values()), default=1)
        )
        self.last_heard = self.run.manifest.get("started", 0.0)
        if not self.facts.finished:
            times = self.run.table("events", ["time"])["time"].to_numpy()
            self.last_heard = times.max(initial=self.last_heard)
        self._answers: dict[Hashable, tuple[threading.Lock, list[Any]]] = {}
        self._lock = threading.Lock()

    def continues(self, earlier: RunSnapshot) -> bool:
        """Whether the run has only grown, and was not replaced, resumed or repaired."""
        mine, theirs = self.run, earlier.run
        return (
            all(mine.manifest.get(key) == theirs.manifest.get(key) for key in ("id", "started"))
            and mine.snapshot.end >= theirs.snapshot.end
            and mine.damage.files.keys() >= theirs.damage.files.keys()
        )

    def once(self, key: Hashable, work: Callable[[], T]) -> T:
        """Pages that ask the same thing wait for one answer."""
        with self._lock:
            lock, answer = self._answers.pop(key, (threading.Lock(), []))
            self._answers[key] = lock, answer
            if len(self._answers) > MAX_ANSWERS:
                del self._answers[next(iter(self._answers))]
        with lock:
            if not answer:
                answer.append(work())
        return answer[0]

    def check(self, seconds: float) -> None:
        """Look further for damage."""
        self.facts.unchecked_files = self.run.check(seconds)

    def forget(self) -> None:
        with self._lock:
            self._answers.clear()
