"""Keeps a run within its disk limits, by choosing which public files to thin, and how far.

A file is thinned in three writes, and a crash may come between any two:

1. The state names the stretch as thinned. So it may overstate what is gone, but never understates.
2. The smaller file's checksums are added (see inventory.py). None is ever deleted.
3. The smaller file takes the place of the larger, under the same name.

So no reader sees a row twice, and every version of a file is valid, whoever writes it and however
late. The log is never thinned. A file waits for the rules to read it, while there is time and room.
"""

from __future__ import annotations

import math
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from itertools import accumulate, groupby
from typing import Any

import pyarrow as pa

from ...protocol.disk import BUFFER_SHARE, DiskLimits, in_units, space_at
from .. import attempts, thinned
from ..files import inventory
from ..files.layout import Part
from ..files.storage import Storage
from ..run import scan
from ..snapshot import Snapshot
from ..thinned import NO_DETAIL, Thinned
from . import thinning
from .thinning import DETAIL_TABLES, AttemptSteps, Kept

AROUND = 32
"""The steps that stay whole on each side of an alert, and at the end of an attempt. The two sides
span the longest time that a tensor waits for its turn to be read."""
LOG_SHARE = 1 / 8
LIVE_SHARE = 0.7
"""Of `keep_size`: the log is flushed at the first, and a live run is thinned to the second. The
rest is room for the log and for the files that it becomes."""
RECENT_SHARE = 0.2
"""The newest detail, up to this share of `keep_size`, is thinned last."""
MIN_LOG_BYTES = 256 << 10
SLACK_BYTES = 2048
"""Left free in a finished run, for the last writes of its manifest and its lease."""
RESUME_FACTOR = 1.25
"""Detail is stored again once the free space is this many times the floor."""
MAX_RULE_LAG_SECONDS = 600.0
"""How long a file waits for a rule that is slow, or has died."""

SHORT_OF_SPACE = "saving disk space"
OVER_SIZE = "keeping the run's size"
UNREAD = "thinning steps that a rule had not read"
"""The keys of `Retention.problems`, and the `where` of their "fault" events."""

_File = tuple[Part, str]
"""A public file's part and table. They sort oldest first."""


@dataclass
class _Survey:
    """A run's files as one round of thinning has found them, and as it changes them."""

    snapshot: Snapshot
    stretches: list[Thinned]
    sizes: dict[str, int]
    total: int
    steps_of_flush: dict[int, list[AttemptSteps]]
    """By the flush's first position."""

    def size(self, file: _File) -> int:
        part, table = file
        return self.sizes.get(part.name(table), 0)

    def ends(self) -> list[AttemptSteps]:
        """The last steps of each attempt, in order."""
        ranges = (each for own in self.steps_of_flush.values() for each in own)
        last_steps = dict(sorted((attempt, last) for attempt, _, last in ranges))
        return [AttemptSteps(at, last - AROUND + 1, last) for at, last in last_steps.items()]

    def start_of(self, end: AttemptSteps) -> int:
        """The position of the first flush that holds some of an attempt's last steps."""
        return min(
            first
            for first, ranges in self.steps_of_flush.items()
            if any(each.attempt == end.attempt and each.last >= end.first for each in ranges)
        )


class Retention:
    """Thins a run's files for its writer: old ones over `keep_size`, new ones on a full disk."""

    def __init__(
        self, storage: Storage, limits: DiskLimits, announce: Callable[[list[Thinned]], None]
    ) -> None:
        """`announce` stores all thinned stretches. It must raise if the writer is fenced."""
        self._storage = storage
        self._limits = limits
        self._announce = announce
        self.problems: dict[str, str] = {}
        """What the user must be told, for as long as it lasts."""
        self.max_log_bytes = math.inf
        self._short_from: int | None = None
        """The position from which the disk has been short of space."""
        self._is_nearly_out = False
        self._work: Iterator[None] = iter(())
        self._flushed = 0
        """How far the public files reached when the latest round of work began."""
        self._flushes: deque[tuple[float, int]] = deque()
        """The time and the end of each flush that may still wait for the rules."""
        self._judged = math.inf
        """The position before which all rules have read the stream."""
        self._overdue = 0
        """The position before which no rule is waited for."""
        self._steps: dict[Part, list[AttemptSteps]] = {}
        self._done: dict[tuple[str, int], float] = {}
        """By a file's name and size, the largest `every` that it has been thinned by."""
        self._firsts: dict[tuple[str, int], tuple[int, pa.Table | None]] = {}
        """By table and share, the `every` and the `firsts` of the file that was thinned last."""

    def watch_disk(self, position: int) -> None:
        """Look at the free space, before the records from `position` on are written."""
        keep_size, keep_free = self._limits
        space = space_at(self._storage.location, keep_free)
        room = min(
            keep_size * LOG_SHARE if keep_size else math.inf,
            space.free * BUFFER_SHARE if space else math.inf,
        )
        self.max_log_bytes = max(room, MIN_LOG_BYTES)
        self._is_nearly_out = bool(space and space.free < space.floor / 2)
        if space is None or space.free >= space.floor * RESUME_FACTOR:
            self._short_from = None
            self.problems.pop(SHORT_OF_SPACE, None)
        elif space.free < space.floor and self._short_from is None:
            self._short_from = position
            self.problems[SHORT_OF_SPACE] = (
                f"the run's disk has {in_units(space.free)} free, under the floor of"
                f" {in_units(space.floor)}, so layers' statistics are not kept until there is room."
                " The rules still see all, and losses, scalars and alerts are stored"
            )

    def work(self, flushed: int, judged: int, seconds: float) -> bool:
        """Thin a live run for about `seconds`, and return whether more is to be done.

        The rules have read all before `judged`. Each flush begins a new round, so that its files,
        which free the most, don't wait for a long pass over the old ones.
        """
        self._judged, now = judged, time.monotonic()
        if flushed > self._flushed:
            self._flushed = flushed
            self._flushes.append((now, flushed))
            while self._flushes and now - self._flushes[0][0] >= MAX_RULE_LAG_SECONDS:
                _, self._overdue = self._flushes.popleft()
            ready = flushed if self._is_nearly_out else max(judged, self._overdue)
            self._work = self._round(ready, is_live=True)
        return any(time.monotonic() > now + seconds for _ in self._work)

    def finish(self) -> None:
        """Do all the thinning that a run needs once nothing more is added to it."""
        self._work, self._judged = iter(()), math.inf
        for _ in self._round(math.inf, is_live=False):
            pass

    def _round(self, ready: float, is_live: bool) -> Iterator[None]:
        """Thin what is due, and pause after each file. After an error the next round goes on.

        Only files before the position `ready` may be thinned.
        """
        if self._limits.keep_size is None and self._short_from is None:
            return
        try:
            yield from self._thin_run(ready, is_live)
        except OSError as error:
            if self._limits.keep_size:
                self.problems[OVER_SIZE] = f"the run's files can't be thinned: {error}"

    def _survey(self) -> Generator[None, None, _Survey]:
        snapshot = Snapshot(self._storage)
        sizes = inventory.own_files(self._storage)
        for each in inventory.thinned_versions(self._storage):
            self._mark_done(each.file, each.size, each.every)
        start = 0 if self._limits.keep_size else self._short_from or 0
        steps_of_flush: dict[int, list[AttemptSteps]] = {}
        for part in (part for part in snapshot.parts("steps") if part.first >= start):
            if part not in self._steps:
                rows = snapshot.read("steps", part, ["attempt", "step"])
                self._steps[part] = thinning.step_ranges(rows)
                yield
            steps_of_flush.setdefault(part.first, []).extend(self._steps[part])
        stretches = thinned.in_state(snapshot.state)
        return _Survey(snapshot, stretches, sizes, sum(sizes.values()), steps_of_flush)

    def _thin_run(self, ready: float, is_live: bool) -> Iterator[None]:
        run = yield from self._survey()
        snapshot, ends = run.snapshot, run.ends()
        catalog = snapshot.catalog
        markers = [attempts.marker_weight(map(vars, catalog.of_role(r))) for r in catalog.roles()]
        kept = Kept([*ends, *_around_alerts(snapshot)], list(filter(None, markers)))

        files = sorted((part, table) for table in DETAIL_TABLES for part in snapshot.parts(table))
        waiting = sum(run.size(file) for file in files if file[0].last > ready)
        if is_live:  # an alert may yet come about the latest steps
            ready = min(ready, run.start_of(ends[-1]) if ends else 0)
        files = [file for file in files if file[0].last <= ready]
        for file in files:
            if self._short_from is not None and file[0].first >= self._short_from:
                least = Kept(ends, kept.weights, evidence=False)
                self._thin(run, file, NO_DETAIL, least if self._is_nearly_out else kept)
                yield
        if size := self._limits.keep_size:
            # Rules that lag for a while are no reason to thin the past for good.
            excused = max(waiting - size * LOG_SHARE, 0)
            target = size * LIVE_SHARE + excused if is_live else size - SLACK_BYTES
            yield from self._shrink(run, files, kept, target, size * RECENT_SHARE)
            self.problems.pop(OVER_SIZE, None)
            if run.total - waiting > size:
                self.problems[OVER_SIZE] = (
                    f"the run can't be kept under {in_units(size)}: its losses, scalars, timings"
                    " and alerts, its last steps and those around incidents take more, and are kept"
                )

    def _shrink(
        self, run: _Survey, files: list[_File], kept: Kept, target: float, recent: float
    ) -> Iterator[None]:
        """Thin files by a doubling `every`, the fullest and oldest first, down to `target`."""
        from_the_end = zip(files[::-1], accumulate(map(run.size, files[::-1])), strict=True)
        last_old = next((part.first for (part, _), size in from_the_end if size > recent), -1)
        old = [file for file in files if file[0].first <= last_old]
        every = max([2, *(each.every for each in run.stretches)])
        last_step = max((part.max_step for part, _ in files), default=0)
        passes = [(old, every)]
        while every <= last_step:
            every *= 2
            passes.append((old, every))
        for some, every in [*passes, (files, passes[-1][1])]:
            # All files of a flush are thinned alike, so that all ranks keep the same steps.
            flushes = [list(own) for _, own in groupby(some, key=lambda file: file[0].first)]
            flushes.sort(key=lambda own: min(self._every_of(run, file) for file in own))
            for of_one_flush in flushes:
                if run.total <= target:
                    return
                for file in of_one_flush:
                    if self._thin(run, file, every, kept):
                        yield

    def _thin(self, run: _Survey, file: _File, every: int, kept: Kept) -> bool:
        """Thin one file, unless it is thin enough already. Returns whether it had to be read."""
        part, table = file
        name, size = part.name(table), run.size(file)
        if self._every_of(run, file) >= (every or math.inf):
            return False
        before, firsts = self._firsts.get((table, part.share), (every, None))

        def thin(opened: Any) -> thinning.ThinnedFile:
            return thinning.thin(opened, every, kept, firsts if before == every else None)

        result = run.snapshot.files.use(table, part, thin)
        if result is not None:  # a damaged file is left as it is
            self._firsts[table, part.share] = every, result.firsts
            if result.data is not None and len(result.data) < size:
                steps = [*result.steps, *run.steps_of_flush.get(part.first, ())]
                stretches = thinned.combine([*run.stretches, *kept.outside(steps, every)])
                self._announce(stretches)
                run.stretches = stretches
                added = inventory.replace(self._storage, name, every, result.data)
                run.total += added - size
                if part.last > self._judged:
                    self.problems[UNREAD] = (
                        "a rule is far behind, so it will see only part of some old steps"
                    )
                size = run.sizes[name] = len(result.data)
        self._mark_done(name, size, every)
        return True

    def _every_of(self, run: _Survey, file: _File) -> float:
        part, table = file
        return self._done.get((part.name(table), run.size(file)), 1)

    def _mark_done(self, name: str, size: int, every: int) -> None:
        self._done[name, size] = max(self._done.get((name, size), 1), every or math.inf)


def _around_alerts(snapshot: Snapshot) -> set[AttemptSteps]:
    """The steps around each alert of an incident. The monitor's own alerts are not of the job."""
    alerts = scan(snapshot, "alerts", ["rule", "severity", "attempt", "step"], {}).to_pylist()
    return {
        AttemptSteps(alert["attempt"], alert["step"] - AROUND, alert["step"] + AROUND)
        for alert in alerts
        if alert["severity"] != "info" and alert["rule"] != "monitor"
    }
