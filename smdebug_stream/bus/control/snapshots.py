"""Decides when the ranks take a snapshot for `--roll-back`, and when it is known to be sound.

A rank holds two: the sound one, which is never overwritten, and a candidate. The candidate takes
the other's place once all ranks hold it, and the rules have seen `SOUND_STEPS` more steps with no
sign of harm. The first snapshot of a model counts as sound, since there is no earlier one.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from ...events.ranks import in_words
from ...protocol.messages import KeepSnapshot, RankCommand, TakeSnapshot
from ...protocol.roll_back import HarmReport, SnapshotStatus

SOUND_STEPS = 10
MIN_SPACING_STEPS = 20
"""From one snapshot, or from a return, until the next is asked for."""
SPACING_PER_COST = 150
"""So snapshots take under 1% of the job's time, even with the caches that they empty."""
MAX_EXTRA_STEPS = 1024


class RunningJob(NamedTuple):
    """How the parts of `--roll-back` reach the latest attempt's ranks, and the run's stream."""

    tell: Callable[[int, RankCommand], None]
    tell_all: Callable[[RankCommand], None]
    first_step_all_can_reach: Callable[[], int]
    is_ending: Callable[[], bool]
    """Whether it is being stopped, or a rank has ended."""
    publish_event: Callable[[str, Mapping[str, Any]], None]


def latest_sound(statuses: Collection[SnapshotStatus]) -> int | None:
    """A rank that has missed a `KeepSnapshot` still holds that snapshot, as its candidate."""
    return max((each.sound for each in statuses if each.sound is not None), default=None)


class SnapshotSchedule:
    """Has all ranks take a snapshot at one step, as often as its cost allows."""

    def __init__(self, job: RunningJob, attempt: int) -> None:
        self.last_doubt = -1
        """The latest step at which a rule saw harm, or a sign of it."""
        self._job = job
        self._attempt = attempt
        self._planned: int | None = None
        self._first_step = 0
        self._first_time = 0.0
        """The next snapshot is asked for when both have come."""
        self._extra_steps = 0
        """How much further ahead to plan, since ranks have got the command too late."""

    def restart_at(self, step: int) -> None:
        """After a return, take a snapshot soon, so that more harm doesn't undo these steps too."""
        self._planned = None
        self._first_step, self._first_time = step + MIN_SPACING_STEPS, 0.0

    def advance(self, step: int, statuses: Mapping[int, SnapshotStatus]) -> HarmReport | None:
        """The rules have seen this step. Returns the harm that a snapshot has shown, if any."""
        if self._planned is None:
            is_due = step >= self._first_step and time.monotonic() >= self._first_time
            if is_due and step > self.last_doubt:
                self._planned = self._job.first_step_all_can_reach() + self._extra_steps
                keep = latest_sound(statuses.values())
                self._job.tell_all(TakeSnapshot(step=self._planned, keep=keep))
        elif step >= self._planned + SOUND_STEPS:
            candidate, self._planned = self._planned, None
            return self._judge(candidate, step, statuses)
        return None

    def _judge(
        self, candidate: int, step: int, statuses: Mapping[int, SnapshotStatus]
    ) -> HarmReport | None:
        seconds = max(each.seconds for each in statuses.values())
        self._first_step = candidate + MIN_SPACING_STEPS
        self._first_time = time.monotonic() + SPACING_PER_COST * seconds
        if any(each.candidate != candidate for each in statuses.values()):
            self._extra_steps = min(2 * self._extra_steps + 1, MAX_EXTRA_STEPS)
        elif spoilt := [rank for rank, each in statuses.items() if each.non_finite]:
            name = statuses[min(spoilt)].non_finite
            return HarmReport(
                rule="roll_back",
                attempt=self._attempt,
                step=step,
                began=latest_sound(statuses.values()) or 0,
                finding=f"{name} was not finite on {in_words(spoilt)} at step {candidate}",
            )
        elif self.last_doubt < candidate:
            self._extra_steps //= 2
            self._job.tell_all(KeepSnapshot(step=candidate))
            size = max(each.size for each in statuses.values())
            data = {"snapshot": candidate, "seconds": seconds, "bytes": size}
            self._job.publish_event("snapshot", data)
        return None
