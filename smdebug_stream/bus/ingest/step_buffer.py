"""Buffers a shard's steps, from their arrival until they are in the stream or in the log."""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable

from ...events.digest import MAX_RANKS_IN_FULL
from ...events.records import StepKey
from ...protocol.frames import StepFrame
from ..merge.bundles import BY_RANK, Bundle
from ..merge.machine import SPARED_STEPS
from ..merge.members import GroupKey, Member
from ..merge.summarize import ShardSummary, Summarizer

BYTE_CAP = 256 << 20
"""Past this, ranks that are ahead of the oldest steps are not read, and so they spool."""


class StepBuffer:
    """The step frames that a shard has in memory, grouped by step."""

    def __init__(self, shard: int, summarizer: Summarizer | None) -> None:
        """Without a `summarizer`, even a large job's bundles have all rows."""
        self.summarizer = summarizer
        self.largest_group = 0
        """How many frames wait for a bundle, of the step that has the most."""
        self._shard = shard
        self._numbers = itertools.count()
        self._worlds: dict[GroupKey, int] = {}
        self._unbundled: dict[StepKey, list[StepFrame]] = defaultdict(list)
        self._bundled: dict[int, tuple[StepKey, list[StepFrame]]] = {}
        self._bytes = 0
        self._frames_of_step: Counter[tuple[str, int, int]] = Counter()
        """By role, attempt and step."""

    @property
    def is_full(self) -> bool:
        return self._bytes > BYTE_CAP

    def has_room_for(self, attempt: int, step: int, role: str = "") -> bool:
        if not self.is_full:
            return True
        own = (each[1:] for each in self._frames_of_step if each[0] == role)
        oldest_attempt, oldest_step = min(own, default=(attempt, step))
        return (attempt, step) < (oldest_attempt, oldest_step + SPARED_STEPS)

    def add(self, member: Member, frame: StepFrame) -> None:
        attempt, role = member.group
        self._worlds[attempt, role] = member.identity.world
        group = self._unbundled[StepKey(attempt, frame.mode, frame.step, frame.batch, role)]
        group.append(frame)
        self.largest_group = max(self.largest_group, len(group))
        self._bytes += frame.rows.nbytes
        self._frames_of_step[role, attempt, frame.step] += 1

    def bundle(self) -> list[Bundle]:
        """Bundle all that has come since the last call, in the order that ranks send it."""
        groups, self._unbundled = self._unbundled, defaultdict(list)
        self.largest_group = 0
        return [self._bundle(key, groups[key]) for key in sorted(groups, key=lambda key: key.order)]

    def frames(self, bundles: Iterable[int]) -> list[StepFrame]:
        """The frames of the bundles with these numbers, in the order of the ranks."""
        return sorted((each for at in bundles for each in self._bundled[at][1]), key=BY_RANK)

    def release(self, bundles: Iterable[int]) -> None:
        for key, frames in map(self._bundled.pop, bundles):
            self._bytes -= sum(frame.rows.nbytes for frame in frames)
            step = key.role, key.attempt, key.step
            self._frames_of_step[step] -= len(frames)
            if not self._frames_of_step[step]:
                del self._frames_of_step[step]

    def _bundle(self, key: StepKey, frames: list[StepFrame]) -> Bundle:
        frames.sort(key=BY_RANK)
        reports = [frame.report for frame in frames]
        content: list[StepFrame] | ShardSummary = frames
        if self.summarizer and self._worlds[key.attempt, key.role] > MAX_RANKS_IN_FULL:
            content = self.summarizer.summarize(reports, [frame.rows for frame in frames])
        number = next(self._numbers)
        self._bundled[number] = key, frames
        return Bundle(
            shard=self._shard,
            number=number,
            key=key,
            ranks=[report.rank for report in reports],
            seqs=[frame.seq for frame in frames],
            time=max(report.start + report.duration for report in reports),
            content=content,
        )
