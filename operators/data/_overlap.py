"""Two ways in which the shards of data-parallel ranks show that they overlap within a pass."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from ._passes import Pass

MAX_STEPS, MAX_BATCHES, FEWEST_STEPS = 512, 32_768, 4
"""That are remembered."""
REPEATS_FOR_EACH_RANK = 10
"""Ranks that sample freely from a pool would by then have met a batch of their own again."""
LEAST_FRESH_SHARE = 0.25
"""In a second pass over the same batches, none is fresh."""


def unlike_setting(passes: Mapping[int, Pass]) -> str | None:
    """Of one group's DistributedSamplers, which cut one shuffled order into disjoint shards."""
    shuffled = [each for each in passes.values() if each["shuffles"] and each.get("shards", 1) > 1]
    for setting in ("seed", "epoch"):
        if len({each[setting] for each in shuffled}) > 1:
            return setting
    return None


@dataclass
class SeenBatches:
    """Counts the batches that another rank has had before, while new ones keep coming."""

    marks: np.ndarray = field(default_factory=lambda: np.zeros(0, np.uint64))
    """[step, rank], as a ring. 0 is none."""
    steps: int = 0
    second_hand: np.ndarray = field(default_factory=lambda: np.zeros(0))
    """By rank, the batches that it has shared."""
    repeats: int = 0
    fresh: int = 0
    """Since the first repeat."""

    def add(self, world: int, ranks: np.ndarray, marks: np.ndarray, group_of: np.ndarray) -> None:
        """`group_of` has a number for each rank of the world."""
        if self.marks.shape[1:] != (world,):
            length = int(np.clip(MAX_BATCHES // world, FEWEST_STEPS, MAX_STEPS))
            self.marks = np.zeros((length, world), np.uint64)
            self.second_hand = np.zeros(world, int)
        ordered = np.sort(marks)
        nearest = ordered.take(np.searchsorted(ordered, self.marks), mode="clip")
        known = (nearest == self.marks) & (self.marks != 0)
        earlier = list(zip(self.marks[known].tolist(), np.nonzero(known)[1].tolist(), strict=True))
        is_needed = bool(earlier or self.repeats)
        rank_of = dict(zip(marks.tolist(), ranks.tolist(), strict=True)) if is_needed else {}
        pairs = [(rank_of[mark], holder) for mark, holder in earlier]
        if any(rank == holder for rank, holder in pairs):  # a new pass, or a pool
            self.second_hand[:] = self.repeats = self.fresh = 0
        else:
            pairs = [pair for pair in pairs if group_of[pair[0]] == group_of[pair[1]]]
            takers = {rank for rank, _ in pairs}
            self.repeats += len(takers)
            self.second_hand[sorted({rank for pair in pairs for rank in pair})] += 1
            if self.repeats:
                self.fresh += len(rank_of.keys() - {0} - {mark for mark, _ in earlier})
        row = self.marks[self.steps % len(self.marks)]
        row[:] = 0
        row[ranks] = marks
        self.steps += 1

    def overlapping(self, group_size: int) -> list[int]:
        has_enough = self.repeats >= REPEATS_FOR_EACH_RANK * group_size
        if has_enough and self.fresh >= LEAST_FRESH_SHARE * (self.fresh + self.repeats):
            return np.flatnonzero(self.second_hand).tolist()
        return []
