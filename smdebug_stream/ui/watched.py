"""One run as the server knows it. All open pages share this, and so one subscription to its bus.

What is stored is read now and then, as one `Moment`. Steps and alerts that have come from the bus
since then are kept beside it, until the store has them too.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Hashable
from typing import Any

import numpy as np

from ..errors import Error
from ..events.records import Alert
from ..events.step import Step
from ..follow.subscription import link_to, subscribe
from ..views import figures, tracks
from ..views.binning import Span
from ..views.live import TENSORS
from ..views.tracks import Rows, Track
from ..views.verdict import CHECKING_SECONDS, Verdict, judge
from .moment import Moment

REREAD_SECONDS = 2.0
REREAD_FINISHED_SECONDS = 5.0
"""A finished run is only looked at, to see whether it has been resumed."""
IDLE_FACTOR = 10
"""A run that is slow to read is read that many times less often than it takes."""
FIRST_CHECK_SECONDS, FULL_CHECK_SECONDS = 0.1, 60.0
"""For the checksums of its files. The verdict comes first, and is amended if they fail."""
UNWATCHED_SECONDS = 30.0
MOST_LIVE_STEPS = 50_000


class _Kept:
    """One track of one attempt, as far as it has been read from the store."""

    def __init__(self, track: Track, attempt: int) -> None:
        self._track = track
        self._attempt = attempt
        self._lock = threading.Lock()
        self._read = tracks.joined([]), -1

    def up_to(self, moment: Moment) -> tuple[Rows, int]:
        """Its rows, and the step that they reach. That may be a later moment's."""
        last = moment.stored.get(self._attempt, -1)
        if last > self._read[1]:
            with self._lock:
                rows, through = self._read
                if last > through:
                    first = max(through + 1, moment.facts.attempts[self._attempt].first)
                    more = self._track.read(moment.readings, Span(first, last, self._attempt))
                    self._read = tracks.joined([rows, *more]), last
        return self._read


class Watched:
    def __init__(self, location: str, keeps_up: bool = True) -> None:
        self.location = location
        self.version = 0
        """It rises whenever there is more to show."""
        self.moments = 0
        self._moment = Moment(location, FIRST_CHECK_SECONDS if keeps_up else CHECKING_SECONDS)
        self._lock = threading.RLock()
        self._asked_at = time.monotonic()
        self._is_tended = not keeps_up
        self.has_bus = False
        self._kept: dict[Hashable, _Kept] = {}
        self._live: dict[tuple[int, int], dict[Hashable, Any]] = {}
        """By attempt and step, each track's values."""
        self._live_alerts: list[Alert] = []

    def now(self) -> Moment:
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
        try:
            self._check_the_rest()
            while time.monotonic() - self._asked_at < UNWATCHED_SECONDS:
                if not self.has_bus and not self._moment.facts.finished and link_to(self.location):
                    self.has_bus = True
                    threading.Thread(target=self._follow, daemon=True).start()
                began = time.monotonic()
                self._reread()
                least = REREAD_FINISHED_SECONDS if self._moment.facts.finished else REREAD_SECONDS
                time.sleep(max(least, IDLE_FACTOR * (time.monotonic() - began)))
        finally:
            self._moment.forget()
            self._is_tended = False

    def _check_the_rest(self) -> None:
        def check(moment: Moment) -> None:
            time.sleep(REREAD_FINISHED_SECONDS)
            moment.check(FULL_CHECK_SECONDS)
            self.moments += 1
            self.version += 1

        if self._moment.facts.finished and self._moment.facts.unchecked_files:
            threading.Thread(target=check, args=(self._moment,), daemon=True).start()

    def _reread(self) -> None:
        try:
            if not self._moment.run.has_changed():
                return
            moment = Moment(self.location, FIRST_CHECK_SECONDS)
            if moment.is_of_same_run(self._moment):
                for kept in list(self._kept.values()):  # here, so that no page waits for it
                    kept.up_to(moment)
        except (Error, OSError) as error:
            self._moment.facts.damaged["run.json"] = f"it can no longer be read: {error}"
            self.version += 1
            return
        with self._lock:
            self._carry_over(self._moment, moment)
            self._moment = moment
            self.moments += 1
            self.version += 1
        self._check_the_rest()

    def _carry_over(self, earlier: Moment, later: Moment) -> None:
        """What has come from the bus, and is not stored yet."""
        if not later.is_of_same_run(earlier):
            self._kept.clear()
            self._live, self._live_alerts = {}, []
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
            is_few = item.world_size <= figures.MOST_LINES
            lined = list(range(item.world_size)) if is_few else self.lined(item.attempt)
            values = {key: track.of_step(item) for key, track in _tracks(lined).values()}
            with self._lock:
                self._moment.facts.take(item)
                if len(self._live) < MOST_LIVE_STEPS:
                    self._live[item.attempt, item.step] = values
        else:
            return
        self.version += 1


def _tracks(lined: list[int]) -> dict[str, tuple[Hashable, Track]]:
    """By name, each with the key under which it is kept."""
    return {
        "loss": (("loss", *lined), tracks.loss(lined)),
        "norm": ("norm", tracks.NORM),
        "rate": ("rate", tracks.RATE),
        "pace": ("pace", tracks.PACE),
    }
