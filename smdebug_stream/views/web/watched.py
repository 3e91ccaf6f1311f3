"""One run as the server knows it. All open pages share this, and so one subscription to its bus.

Stored data is read now and then, as a `RunSnapshot`. Steps and alerts that have come from the bus
since then are kept beside it, until the store has them too.

It stands for one launch of one run, as that grows. Once the files have changed in any other way it
is outdated for good, and the server opens the run anew. So none of its answers outlives its files.
"""

from __future__ import annotations

import itertools
import threading
import time
from collections.abc import Hashable
from typing import Any

import numpy as np

from ...client.subscription import link_to, subscribe
from ...errors import Error
from ...events.records import Alert
from ...events.step import Step
from ...store.inspection import fingerprint
from ..analysis.live import TENSORS
from ..analysis.verdict import CHECKING_SECONDS, Verdict, judge
from ..charts import figures, tracks
from ..charts.binning import StepRange
from ..charts.tracks import Rows, Track
from .moment import RunSnapshot

REREAD_SECONDS = 2.0
IDLE_FACTOR = 10
"""A run that is slow to read is read that many times less often than it takes."""
QUICK_LOOK_SECONDS = 0.2
"""A finished run whose files are listed within this time is looked at for each request."""
FIRST_CHECK_SECONDS, FULL_CHECK_SECONDS = 0.1, 60.0
"""For the checksums of its files. The verdict comes first, and is amended if they fail."""
FULL_CHECK_AFTER_SECONDS = 5.0
UNWATCHED_SECONDS = 30.0
MAX_LIVE_STEPS = 50_000
_VERSIONS = itertools.count()
"""One count for all runs, so that no page or cache takes a new run for the one before it."""


class _Kept:
    """One track of one attempt, as far as it has been read from the store."""

    def __init__(self, track: Track, attempt: int) -> None:
        self._track = track
        self._attempt = attempt
        self._lock = threading.Lock()
        self._read = tracks.joined([]), -1

    def up_to(self, moment: RunSnapshot) -> tuple[Rows, int]:
        """Its rows, and the step that they reach. That may be a later moment's."""
        last = moment.stored.get(self._attempt, -1)
        if last > self._read[1]:
            with self._lock:
                rows, through = self._read
                if last > through:
                    first = max(through + 1, moment.facts.attempts[self._attempt].first)
                    more = self._track.read(moment.readings, StepRange(first, last, self._attempt))
                    self._read = tracks.joined([rows, *more]), last
        return self._read


class Watched:
    def __init__(self, location: str, keeps_up: bool = True) -> None:
        self.location = location
        self.id = self.version = self._stored_version = next(_VERSIONS)
        """The version rises whenever there is more to show."""
        self._moment = RunSnapshot(location, FIRST_CHECK_SECONDS if keeps_up else CHECKING_SECONDS)
        self._lock = threading.RLock()
        self._asked_at = time.monotonic()
        self._is_tended = not keeps_up
        self._is_outdated = False
        self._fresh_until = 0.0
        self.has_bus = False
        self._kept: dict[Hashable, _Kept] = {}
        self._live: dict[tuple[int, int], dict[Hashable, Any]] = {}
        """By attempt and step, each track's values."""
        self._live_alerts: list[Alert] = []

    @property
    def stored_version(self) -> tuple[int, int]:
        """It changes whenever the files have been read again, or more damage has been found."""
        return self._stored_version, len(self._moment.facts.damaged)

    def is_outdated(self, asked_at: float) -> bool:
        """Look at the files, unless a thread is doing that for a run that grows."""
        if self._moment.facts.finished or not self._is_tended:
            self._reread(asked_at)
        return self._is_outdated

    def now(self) -> RunSnapshot:
        """Asking keeps it up to date for a while."""
        with self._lock:
            self._asked_at = time.monotonic()
            if not self._is_tended:
                self._is_tended = True
                threading.Thread(target=self._tend, daemon=True).start()
            return self._moment

    def verdict(self) -> Verdict:
        with self._lock:
            return judge(self._moment.facts)

    def alerts(self) -> list[Alert]:
        with self._lock:
            return list(self._moment.facts.alerts.values())

    def last_steps(self) -> dict[int, int]:
        """By attempt."""
        with self._lock:
            attempts = self._moment.facts.attempts
            return {number: each.latest for number, each in sorted(attempts.items()) if each.steps}

    def blamed(self, attempt: int) -> list[int]:
        leads = [each.lead for each in self.verdict().incidents if each.lead.attempt == attempt]
        return list(dict.fromkeys(rank for lead in leads for rank in lead.ranks))

    def lined(self, attempt: int) -> list[int]:
        return figures.lined_ranks(self._moment.facts.attempts[attempt].world, self.blamed(attempt))

    def track(self, name: str, attempt: int, lined: list[int]) -> Rows:
        key, track = _tracks(lined)[name]
        moment = self.now()
        with self._lock:
            kept = self._kept.setdefault((key, attempt), _Kept(track, attempt))
        stored, through = kept.up_to(moment)
        with self._lock:
            live = {
                step: values[key]
                for (own, step), values in self._live.items()
                if own == attempt and step > through and values.get(key) is not None
            }
        return tracks.joined([stored, (np.array(list(live)), np.array(list(live.values())))])

    def _tend(self) -> None:
        is_checked = False
        try:
            while time.monotonic() - self._asked_at < UNWATCHED_SECONDS and not self._is_outdated:
                facts = self._moment.facts
                if not facts.finished:
                    if not self.has_bus and link_to(self.location):
                        self.has_bus = True
                        threading.Thread(target=self._follow, daemon=True).start()
                    self._reread(time.monotonic())
                elif facts.unchecked_files and not is_checked:
                    is_checked = True
                    self._check_the_rest()
                time.sleep(REREAD_SECONDS)
        finally:
            self._moment.forget()
            self._is_tended = False

    def _check_the_rest(self) -> None:
        time.sleep(FULL_CHECK_AFTER_SECONDS)
        try:
            self._moment.check(FULL_CHECK_SECONDS)
        except OSError:
            self._is_outdated = True
        self.version = self._stored_version = next(_VERSIONS)

    def _reread(self, asked_at: float) -> None:
        if asked_at < self._fresh_until or self._is_outdated:
            return
        began = time.monotonic()
        try:
            if fingerprint(self.location) != self._moment.fingerprint:
                self._is_outdated |= self._moment.facts.finished or not self._move_on()
        except (Error, OSError):
            self._is_outdated |= not self.has_bus  # the bus still tells how the job is
        took = time.monotonic() - began
        self._fresh_until = began + (IDLE_FACTOR * took if took > QUICK_LOOK_SECONDS else 0)

    def _move_on(self) -> bool:
        """Take what has been stored since. Returns False if the run has done more than grow."""
        moment = RunSnapshot(self.location, FIRST_CHECK_SECONDS)
        if not moment.continues(self._moment):
            return False
        for kept in list(self._kept.values()):  # here, so that no page waits for it
            kept.up_to(moment)
        with self._lock:
            self._carry_over(self._moment, moment)
            self._moment = moment
            self.version = self._stored_version = next(_VERSIONS)
        return True

    def _carry_over(self, earlier: RunSnapshot, later: RunSnapshot) -> None:
        """What has come from the bus, and is not stored yet."""
        self._live_alerts = [
            each for each in self._live_alerts if each.id not in later.facts.alerts
        ]
        for alert in self._live_alerts:
            later.facts.take(alert)
        for number, step in self._live:
            attempt = later.facts.attempts.get(number)
            if attempt and attempt.steps and step > attempt.latest:
                attempt.latest, attempt.steps = step, attempt.steps + 1
        # A request that is still using the earlier moment needs those after that one's.
        live = self._live.items()
        self._live = {at: own for at, own in live if at[1] > earlier.stored.get(at[0], -1)}

    def _follow(self) -> None:
        try:
            with subscribe(self.location, tensors=TENSORS, digests=True) as feed:
                while self._is_tended and not feed.done:
                    self._take(feed.poll(1.0))
        except (Error, OSError):
            pass  # the store is still read
        finally:
            self.has_bus = False

    def _take(self, item: object) -> None:
        if isinstance(item, Alert):
            with self._lock:
                self._live_alerts.append(item)
                self._moment.facts.take(item)
        elif isinstance(item, Step) and item.mode == "train":
            is_few = item.world_size <= figures.MAX_LINES
            lined = list(range(item.world_size)) if is_few else self.lined(item.attempt)
            values = {key: track.of_step(item) for key, track in _tracks(lined).values()}
            with self._lock:
                self._moment.facts.take(item)
                if len(self._live) < MAX_LIVE_STEPS:
                    self._live[item.attempt, item.step] = values
        else:
            return
        self.version = next(_VERSIONS)


def _tracks(lined: list[int]) -> dict[str, tuple[Hashable, Track]]:
    """By name, each with the key under which it is kept."""
    return {
        "loss": (("loss", *lined), tracks.loss(lined)),
        "norm": ("norm", tracks.NORM),
        "rate": ("rate", tracks.RATE),
        "pace": ("pace", tracks.PACE),
    }
