"""The web server's cache of one run: a snapshot of its files, plus newer data from the bus.

All open pages share it, and so share one subscription. The files are read again every few seconds.
Steps and alerts from the bus are kept beside the snapshot until the store has them too.

It is valid while the run only grows. After any other change to the files it is outdated for good,
and the server opens the run again. So no cached answer outlives the files that it came from.
"""

from __future__ import annotations

import copy
import itertools
import threading
import time
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from ...client.subscription import link_to, subscribe
from ...errors import Error
from ...events.records import Alert
from ...events.step import Step
from ...store.inspection import Inspection, fingerprint
from ..analysis.facts import Facts
from ..analysis.live import TENSORS
from ..analysis.verdict import CHECKING_SECONDS, Verdict, judge
from ..charts import figures, series
from ..charts.grids import GridReader, StepRange
from ..charts.run_charts import ResultCache, RunCharts, blamed_ranks
from ..charts.series import SeriesValues, StepSeries

REREAD_SECONDS = 2.0
IDLE_FACTOR = 10
"""A slow read is repeated only after this many times its duration, to leave the job its CPU."""
FAST_LISTING_SECONDS = 0.2
"""If a finished run's files can be listed within this time, each request lists them again."""
FIRST_CHECK_SECONDS, FULL_CHECK_SECONDS = 0.1, 60.0
"""Time limits for verifying checksums. The verdict is shown first, and amended if any fails."""
FULL_CHECK_AFTER_SECONDS = 5.0
UNWATCHED_SECONDS = 30.0
MAX_LIVE_STEPS = 50_000
MAX_CACHED_SERIES = 32
_VERSIONS = itertools.count(time.time_ns() // 1000)
"""Version numbers. None is used twice, by another run or by a server that is started again."""


class RunSnapshot:
    """A run's stored data as it was at one time."""

    def __init__(self, location: str, role: str, checking_seconds: float) -> None:
        self.fingerprint = fingerprint(location)
        """A hash of the files' versions, taken first so that no later change is missed."""
        self.run = Inspection(location).of_role(role or None)
        self.roles = self.run.roles()
        self.facts = Facts.of(self.run, checking_seconds)
        """What is known of the run. Unlike `stored_facts`, it gets live steps and alerts too."""
        self.stored_facts = self.facts if self.facts.finished else copy.deepcopy(self.facts)
        self.stored_facts.damaged = self.facts.damaged  # any later reading may add to it
        attempts = self.facts.attempts
        self.stored = {number: each.latest for number, each in attempts.items() if each.steps}
        """The last stored step of each attempt."""
        self.reader = GridReader(
            self.run, max((each.world for each in attempts.values()), default=1)
        )
        self.last_heard = self.run.manifest.get("started", 0.0)
        if not self.facts.finished:
            times = self.run.table("events", ["time"])["time"].to_numpy()
            self.last_heard = times.max(initial=self.last_heard)
        self.cache = ResultCache()
        """Results that were worked out from this snapshot."""

    def continues(self, earlier: RunSnapshot) -> bool:
        """Whether the run has only grown, and was not replaced, resumed or repaired."""
        now, before = self.run, earlier.run
        return (
            all(now.manifest.get(key) == before.manifest.get(key) for key in ("id", "started"))
            and now.role == before.role
            and now.snapshot.end >= before.snapshot.end
            and now.damage.files.keys() >= before.damage.files.keys()
        )

    def check(self, seconds: float) -> None:
        """Verify more files' checksums, for up to `seconds`."""
        self.facts.unchecked_files = self.run.check(seconds)


class _StoredSeries:
    """One series of one attempt, cached as far as it has been read from the store."""

    def __init__(self, source: StepSeries, attempt: int) -> None:
        self._source = source
        self._attempt = attempt
        self._lock = threading.Lock()
        self._read = series.concatenate([]), -1

    def up_to(self, snapshot: RunSnapshot) -> tuple[SeriesValues, int]:
        """Its values and their last step, which may be beyond this snapshot's."""
        last = snapshot.stored.get(self._attempt, -1)
        if last > self._read[1]:
            with self._lock:
                rows, through = self._read
                if last > through:
                    first = max(through + 1, snapshot.facts.attempts[self._attempt].first)
                    more = self._source.read(snapshot.reader, StepRange(first, last, self._attempt))
                    self._read = series.concatenate([rows, *more]), last
        return self._read


class WatchedRun:
    """One run that the server keeps up to date while pages ask about it.

    Its steps are those of `role`, by default the main one. Without `follow`, it reads the run once
    and starts no thread.
    """

    def __init__(self, location: str, role: str = "", follow: bool = True) -> None:
        self.location = location
        self._role = role
        self.id = self.version = self._stored_version = next(_VERSIONS)
        """`version` rises whenever there is something new to show."""
        checking_seconds = FIRST_CHECK_SECONDS if follow else CHECKING_SECONDS
        self._snapshot = RunSnapshot(location, role, checking_seconds)
        self._lock = threading.RLock()
        self._asked_at = time.monotonic()
        self._is_refreshing = not follow
        self._is_outdated = False
        self._fresh_until = 0.0
        self.has_bus = False
        self._stored_series: dict[Hashable, _StoredSeries] = {}
        self._live: dict[tuple[int, int], dict[Hashable, Any]] = {}
        """By attempt and step, the values of each series that came from the bus."""
        self._live_alerts: list[Alert] = []

    @property
    def stored_version(self) -> tuple[int, int]:
        """A version that changes when the files are read again, or more damage is found."""
        return self._stored_version, len(self._snapshot.facts.damaged)

    def is_outdated(self, asked_at: float) -> bool:
        """Check the files for changes, unless the refresh thread does that for a growing run."""
        if self._snapshot.facts.finished or not self._is_refreshing:
            self._reread(asked_at)
        return self._is_outdated

    def now(self) -> RunSnapshot:
        """The latest snapshot. A call keeps the refresh thread running for a while."""
        with self._lock:
            self._asked_at = time.monotonic()
            if not self._is_refreshing:
                self._is_refreshing = True
                threading.Thread(target=self._refresh_loop, daemon=True).start()
            return self._snapshot

    @property
    def role(self) -> str:
        return self._snapshot.run.role or ""

    def role_with_steps(self, role: str) -> str:
        """The role under whose steps an alert about `role` is shown. Some roles take no steps."""
        roles = self._snapshot.roles
        return role if role in roles or not roles else roles[0]

    def verdict(self) -> Verdict:
        with self._lock:
            return judge(self._snapshot.facts)

    def alerts(self) -> list[Alert]:
        with self._lock:
            return list(self._snapshot.facts.alerts.values())

    def last_steps(self) -> dict[int, int]:
        """The latest step of each attempt."""
        with self._lock:
            attempts = self._snapshot.facts.attempts
            return {number: each.latest for number, each in sorted(attempts.items()) if each.steps}

    def charts(self, span: StepRange, picked: Sequence[int] = ()) -> RunCharts:
        assert span.attempt is not None
        snapshot = self.now()
        world = snapshot.facts.attempts[span.attempt].world
        leads = self._leads(span.attempt)
        return RunCharts(snapshot.reader, span, world, leads, snapshot.cache, self.alerts(), picked)

    def series_values(self, chart: str, attempt: int, line_ranks: list[int]) -> SeriesValues:
        """The values for one of the overview's charts: the stored steps, then the live ones."""
        source = series.by_chart(line_ranks)[chart]
        key = source.key
        snapshot = self.now()
        with self._lock:
            cached = self._stored_series.pop((key, attempt), None) or _StoredSeries(source, attempt)
            self._stored_series[key, attempt] = cached
            if len(self._stored_series) > MAX_CACHED_SERIES:
                del self._stored_series[next(iter(self._stored_series))]
        stored, through = cached.up_to(snapshot)
        with self._lock:
            live = {
                step: values[key]
                for (own, step), values in self._live.items()
                if own == attempt and step > through and values.get(key) is not None
            }
        return series.concatenate([stored, (np.array(list(live)), np.array(list(live.values())))])

    def _leads(self, attempt: int) -> list[Alert]:
        leads = [each.lead for each in self.verdict().incidents if each.lead.attempt == attempt]
        return [lead for lead in leads if self.role_with_steps(lead.role) == self.role]

    def _refresh_loop(self) -> None:
        is_checked = False
        try:
            while time.monotonic() - self._asked_at < UNWATCHED_SECONDS and not self._is_outdated:
                facts = self._snapshot.facts
                if not facts.finished:
                    if not self.has_bus and link_to(self.location):
                        self.has_bus = True
                        threading.Thread(target=self._follow, daemon=True).start()
                    self._reread(time.monotonic())
                elif facts.unchecked_files and not is_checked:
                    is_checked = True
                    self._check_all_files()
                time.sleep(REREAD_SECONDS)
        finally:
            self._snapshot.cache.clear()
            self._is_refreshing = False

    def _check_all_files(self) -> None:
        time.sleep(FULL_CHECK_AFTER_SECONDS)
        try:
            self._snapshot.check(FULL_CHECK_SECONDS)
        except OSError:
            self._is_outdated = True
        self.version = self._stored_version = next(_VERSIONS)

    def _reread(self, asked_at: float) -> None:
        if asked_at < self._fresh_until or self._is_outdated:
            return
        began = time.monotonic()
        try:
            if fingerprint(self.location) != self._snapshot.fingerprint:
                self._is_outdated |= self._snapshot.facts.finished or not self._advance()
        except (Error, OSError):
            self._is_outdated |= not self.has_bus  # live data still shows the job's state
        took = time.monotonic() - began
        self._fresh_until = began + (IDLE_FACTOR * took if took > FAST_LISTING_SECONDS else 0)

    def _advance(self) -> bool:
        """Switch to a new snapshot. Returns False if the run has changed other than by growing."""
        snapshot = RunSnapshot(self.location, self._role, FIRST_CHECK_SECONDS)
        if not snapshot.continues(self._snapshot):
            return False
        for cached in list(self._stored_series.values()):  # here, so that no page waits for it
            cached.up_to(snapshot)
        with self._lock:
            self._carry_over(self._snapshot, snapshot)
            self._snapshot = snapshot
            self.version = self._stored_version = next(_VERSIONS)
        return True

    def _carry_over(self, earlier: RunSnapshot, later: RunSnapshot) -> None:
        """Add the live alerts and steps that are not stored yet to the later snapshot."""
        self._live_alerts = [
            each for each in self._live_alerts if each.id not in later.facts.alerts
        ]
        for alert in self._live_alerts:
            later.facts.take(alert)
        for number, step in self._live:
            attempt = later.facts.attempts.get(number)
            if attempt and attempt.steps and step > attempt.latest:
                attempt.latest, attempt.steps = step, attempt.steps + 1
        # A request that is still using the earlier snapshot needs the live steps after it.
        live = self._live.items()
        self._live = {at: own for at, own in live if at[1] > earlier.stored.get(at[0], -1)}

    def _follow(self) -> None:
        try:
            with subscribe(self.location, tensors=TENSORS, digests=True) as feed:
                while self._is_refreshing and not feed.done:
                    self._take(feed.poll(1.0))
        except (Error, OSError):
            pass  # the store is still read
        finally:
            self.has_bus = False

    def _take(self, item: object) -> None:
        if isinstance(item, Alert):
            with self._lock:
                self._live_alerts.append(item)
                self._snapshot.facts.take(item)
        elif isinstance(item, Step) and item.mode == "train" and item.role == self.role:
            sources = set(series.by_chart(self._line_ranks(item)).values())
            values = {source.key: source.of_step(item) for source in sources}
            with self._lock:
                self._snapshot.facts.take(item)
                if len(self._live) < MAX_LIVE_STEPS:
                    self._live[item.attempt, item.step] = values
        else:
            return
        self.version = next(_VERSIONS)

    def _line_ranks(self, step: Step) -> list[int]:
        if step.world_size <= figures.MAX_LINES:
            return list(range(step.world_size))
        world = self._snapshot.facts.attempts[step.attempt].world
        leads = [lead for lead in self._leads(step.attempt) if lead.role == self.role]
        return figures.ranks_with_lines(world, blamed_ranks(leads))
