"""Buffers a shard's steps, from their arrival until they are written to the log."""

from __future__ import annotations

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from ...events import rows as R
from ...events.records import StepKey, StepRecord
from ...events.shard_steps import MAX_RANKS_IN_FULL, ShardStep, ShardSummary, Whole
from ...protocol.frames import StepFrame
from ...protocol.summarize import Summarizer
from ...store.pieces import PlacedStep
from ...store.write.file_writer import SLICE_BYTES
from ..merge.members import Member
from .deliveries import StepPlacement

BYTE_CAP = 256 << 20
"""Past this, ranks that are ahead of the oldest steps are not read, and so they spool."""
SPARED_STEPS = 2


class StepBuffer:
    """The step frames that a shard holds in memory, grouped by step."""

    def __init__(self, shard: int) -> None:
        self.summarizer = Summarizer()
        self.largest_group = 0
        """How many frames wait for a bundle, of the step that has the most."""
        self._shard = shard
        self._numbers = itertools.count()
        self._worlds: dict[int, int] = {}
        self._unbundled: dict[StepKey, list[StepFrame]] = defaultdict(list)
        self._bundled: dict[int, tuple[StepKey, list[StepFrame]]] = {}
        self._bytes = 0
        self._frames_of_step: Counter[tuple[int, int]] = Counter()
        """By attempt and step."""

    @property
    def is_full(self) -> bool:
        return self._bytes > BYTE_CAP

    def has_room_for(self, attempt: int, step: int) -> bool:
        if not self.is_full:
            return True
        oldest_attempt, oldest_step = min(self._frames_of_step)
        return (attempt, step) < (oldest_attempt, oldest_step + SPARED_STEPS)

    def add(self, member: Member, frame: StepFrame) -> None:
        self._worlds[member.attempt] = member.identity.world
        group = self._unbundled[StepKey(member.attempt, frame.mode, frame.step, frame.batch)]
        group.append(frame)
        self.largest_group = max(self.largest_group, len(group))
        self._bytes += frame.rows.nbytes
        self._frames_of_step[member.attempt, frame.step] += 1

    def bundle(self) -> list[ShardStep]:
        """Bundle all that has come since the last call, in the order that ranks send it."""
        groups, self._unbundled = self._unbundled, defaultdict(list)
        self.largest_group = 0
        return [self._bundle(key, groups[key]) for key in sorted(groups, key=lambda key: key.order)]

    def records(self, placements: Sequence[StepPlacement]) -> Iterator[PlacedStep]:
        """The records to write. They are made lazily, which may be on another thread."""
        steps = []
        for placement in placements:
            held = [self._bundled[number] for number in placement.bundles]
            key = held[0][0]
            frames = sorted((each for _, own in held for each in own), key=_rank_of)
            steps.append(_records_of(frames, placement, key, self._worlds[key.attempt]))
        return itertools.chain.from_iterable(steps)

    def release(self, placements: Sequence[StepPlacement]) -> None:
        for number in (number for placement in placements for number in placement.bundles):
            key, frames = self._bundled.pop(number)
            self._bytes -= sum(frame.rows.nbytes for frame in frames)
            self._frames_of_step[key.attempt, key.step] -= len(frames)
        self._frames_of_step = +self._frames_of_step  # without those that are down to zero

    def _bundle(self, key: StepKey, frames: list[StepFrame]) -> ShardStep:
        frames.sort(key=_rank_of)
        reports = [frame.report for frame in frames]
        blocks = [frame.rows for frame in frames]
        content: Whole | ShardSummary
        if self._worlds[key.attempt] > MAX_RANKS_IN_FULL:
            content = self.summarizer.summarize(reports, blocks)
        else:
            content = Whole(reports, np.array(list(map(len, blocks))), np.concatenate(blocks))
        number = next(self._numbers)
        self._bundled[number] = key, frames
        return ShardStep(
            shard=self._shard,
            number=number,
            key=key,
            ranks=[report.rank for report in reports],
            seqs=[frame.seq for frame in frames],
            time=max(report.start + report.duration for report in reports),
            content=content,
        )


def _records_of(
    frames: list[StepFrame], placement: StepPlacement, key: StepKey, world: int
) -> Iterator[PlacedStep]:
    """Split a step into records of about `SLICE_BYTES`, so that rows stay in the CPU's cache."""
    slices = sum(frame.rows.nbytes for frame in frames) // SLICE_BYTES
    ranks_each = math.ceil(len(frames) / max(slices, 1))
    for start in range(0, len(frames), ranks_each):
        some = frames[start : start + ranks_each]
        record = StepRecord(
            key=key,
            time=placement.time,
            world=world,
            part=placement.part,
            missing=placement.missing,
            reports=[frame.report for frame in some],
            counts=np.array([len(frame.rows) for frame in some]),
            rows=R.by_cell([frame.rows for frame in some]).T,
        )
        yield placement.position, record


def _rank_of(frame: StepFrame) -> int:
    return frame.report.rank
