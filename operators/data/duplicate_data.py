"""The `duplicate_data` rule: finds data-parallel ranks that train on the same samples."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from smdebug_stream import Alert, Event, Step

from .._built_in import BuiltIn
from .._steps import merged_view
from . import _passes

NO_BATCH = 0
MAX_GROUPS_LISTED = 20

MAX_STEPS, MAX_BATCHES, MIN_STEPS = 512, 32_768, 4
"""Bounds on the window of batch fingerprints that is remembered."""
REPEATS_FOR_EACH_RANK = 10
"""Repeats needed for an alert. Ranks that draw at random from one pool would by then have drawn a
batch of their own again, which resets the count.
"""
MIN_FRESH_SHARE = 0.25
"""The share of batches that must be new. In a second epoch over the same batches, none is."""


def _differing_setting(passes: Mapping[int, _passes.Pass]) -> str | None:
    """The setting, "seed" or "epoch", on which one group's DistributedSamplers disagree."""
    shuffled = [each for each in passes.values() if each["shuffles"] and each.get("shards", 1) > 1]
    for setting in ("seed", "epoch"):
        if len({each[setting] for each in shuffled}) > 1:
            return setting
    return None


@dataclass
class SeenBatches:
    """A window of recent batch fingerprints, to count batches that reappear on another rank."""

    marks: np.ndarray = field(default_factory=lambda: np.zeros(0, np.uint64))
    """A ring buffer of fingerprints, [step, rank]. 0 means no batch."""
    steps: int = 0
    second_hand: np.ndarray = field(default_factory=lambda: np.zeros(0))
    """By rank, how many of its batches were on another rank too."""
    repeats: int = 0
    fresh: int = 0
    """New batches since the first repeat."""

    def add(self, world: int, ranks: np.ndarray, marks: np.ndarray, group_of: np.ndarray) -> None:
        """Record one step's batches. `group_of` numbers each rank's data-parallel group."""
        if self.marks.shape[1:] != (world,):
            length = int(np.clip(MAX_BATCHES // world, MIN_STEPS, MAX_STEPS))
            self.marks = np.zeros((length, world), np.uint64)
            self.second_hand = np.zeros(world, int)
        ordered = np.sort(marks)
        nearest = ordered.take(np.searchsorted(ordered, self.marks), mode="clip")
        known = (nearest == self.marks) & (self.marks != 0)
        earlier = list(zip(self.marks[known].tolist(), np.nonzero(known)[1].tolist(), strict=True))
        is_needed = bool(earlier or self.repeats)
        rank_of = dict(zip(marks.tolist(), ranks.tolist(), strict=True)) if is_needed else {}
        pairs = [(rank_of[mark], holder) for mark, holder in earlier]
        if any(rank == holder for rank, holder in pairs):  # a new epoch, or random draws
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
        """The ranks whose shards overlap, once there is enough evidence."""
        has_enough = self.repeats >= REPEATS_FOR_EACH_RANK * group_size
        if has_enough and self.fresh >= MIN_FRESH_SHARE * (self.fresh + self.repeats):
            return np.flatnonzero(self.second_hand).tolist()
        return []


@dataclass(kw_only=True)
class DuplicateData(BuiltIn):
    """Finds data-parallel ranks that train on the same batches, or whose shards overlap.

    All of the batch must be equal, and it must change from step to step: a constant mask or a fixed
    synthetic batch is no evidence. Shards overlap if batches come back on other ranks while new
    ones still arrive, or if the ranks' DistributedSamplers shuffle with unlike seeds or epochs.

    Example:
        >>> from smdebug_stream.testing import make_step, run_rules
        >>> steps = [make_step(i, {"inputs/0": [i, i + 100, i]}) for i in range(5)]
        >>> [alert] = run_rules(DuplicateData(), steps)
        >>> alert.message.splitlines()[0]
        'ranks 0, 2 are training on the same batches, as of step 4'
    """

    on_by_default = True
    takes_digests = True
    explains = ("repeated_data",)
    fire_after: int = 5
    clear_after: int = 20

    last_batches: np.ndarray = field(default_factory=lambda: np.zeros(0, np.uint64), init=False)
    """The fingerprints of the last step's batches."""
    seen: SeenBatches = field(default_factory=SeenBatches, init=False)
    waiting: _passes.Waiting = field(default_factory=dict, init=False)
    unlike: dict[str, Any] = field(default_factory=dict, init=False)
    """While the ranks' samplers disagree: the `setting`, and its `values` by rank."""

    def on_event(self, event: Event) -> None:
        _passes.keep(self.waiting, event)
        if event.kind == "new_optimizer":
            self.seen = SeenBatches()

    def on_step(self, step: Step) -> Iterator[Alert]:
        inputs = step.select("inputs/*")
        if not step.data_groups:
            self.abstain("no known data-parallel group")
            return
        if step.mode == "train":
            self._compare_samplers(step)
        if step.mode != "train" or not inputs.fingerprint.any():
            if step.mode == "train" and self.unlike:
                yield self._report_samplers(step)
            self.abstain("no inputs seen")
            return
        # Where an input has no fingerprint, the bits of its norm stand in.
        norms = np.where(inputs.count > 0, inputs.l2, 0).view(np.uint64)
        marks = np.where(inputs.fingerprint != 0, inputs.fingerprint, norms)
        batches = (marks * np.arange(1, 2 * marks.shape[1], 2, dtype=np.uint64)).sum(axis=1)
        before, self.last_batches = self.last_batches, batches
        tensor = merged_view(step).select("inputs/*").names[0]
        groups = ((step.ranks[rows], batches[rows]) for rows in step.data_groups)
        if same_batch := [own for group in groups for own in _same_batch_ranks(*group, before)]:
            yield self._report(step, same_batch, tensor)
        elif self.unlike:
            yield self._report_samplers(step)
        elif ranks := self._overlapping(step, marks.sum(axis=1, dtype=np.uint64)):
            yield self._report_overlap(step, ranks, tensor)

    def _compare_samplers(self, step: Step) -> None:
        begun = _passes.take(self.waiting, step)
        if begun:
            self.seen = SeenBatches()
        for group in step.data_groups if begun else ():
            passes = {rank: begun[rank][-1] for rank in step.ranks[group].tolist() if rank in begun}
            if len(passes) < 2:
                continue
            self.unlike = {}
            if setting := _differing_setting(passes):
                values = {str(rank): each.get(setting) for rank, each in passes.items()}
                self.unlike = {"setting": setting, "values": values}
                return

    def _overlapping(self, step: Step, marks: np.ndarray) -> list[int]:
        group_of = -np.arange(1, step.world_size + 1)
        for number, group in enumerate(step.data_groups):
            group_of[step.ranks[group]] = number
        self.seen.add(step.world_size, step.ranks, marks, group_of)
        return self.seen.overlapping(max(map(len, step.data_groups)))

    def _report_samplers(self, step: Step) -> Alert:
        setting, values = self.unlike["setting"], self.unlike["values"]
        ranks = sorted(map(int, values))
        first = values[str(ranks[0])]
        other = next(rank for rank in ranks if values[str(rank)] != first)
        return self.alert(
            step,
            f"the shards of {self.name_ranks(ranks)} overlap, as of step {step.step}\n"
            f"the sampler's {setting} is {first} on rank {ranks[0]} and {values[str(other)]} on "
            f"rank {other}, so an epoch has some samples twice and others never\n"
            f"Give DistributedSampler the same {setting} on all ranks.",
            key="batches",
            ranks=ranks,
            phase="input",
            evidence={setting: dict(list(values.items())[:MAX_GROUPS_LISTED])},
        )

    def _report_overlap(self, step: Step, ranks: list[int], tensor: str) -> Alert:
        return self.alert(
            step,
            f"the shards of {self.name_ranks(ranks)} overlap, as of step {step.step}\n"
            f"{self.seen.repeats} batches had been on another rank before, "
            f"and {self.seen.fresh} were new\n"
            "Shuffle with the same seed on all ranks, and only then take each rank's share.",
            key="batches",
            ranks=ranks,
            tensor=tensor,
            phase="input",
            evidence={"repeated": self.seen.repeats, "new": self.seen.fresh},
        )

    def _report(self, step: Step, same_batch: list[list[int]], tensor: str) -> Alert:
        blamed = sorted(rank for ranks in same_batch for rank in ranks)
        distinct = len(step.ranks) - len(blamed) + len(same_batch)
        noun = "batch" if distinct == 1 else "batches"
        return self.alert(
            step,
            f"{self.name_ranks(blamed)} are training on the same batches, as of step {step.step}\n"
            f"{len(step.ranks)} ranks had {distinct} distinct {noun} among them\n"
            "Give the data loader a DistributedSampler, or shard the data or its seed by rank.",
            key="batches",
            ranks=blamed,
            tensor=tensor,
            phase="input",
            evidence={"sharing": same_batch[:MAX_GROUPS_LISTED]},
        )


def _same_batch_ranks(
    ranks: np.ndarray, batches: np.ndarray, before: np.ndarray
) -> list[list[int]]:
    """Each set of two or more ranks that have the same batch, unless it was there `before`."""
    if len(set(batches.tolist())) == len(batches):
        return []
    _, batch_of, holders = np.unique(batches, return_inverse=True, return_counts=True)
    sharing: dict[int, list[int]] = {}
    shared = np.flatnonzero((holders[batch_of] > 1) & (batches != NO_BATCH))
    for row in shared[~np.isin(batches[shared], before)]:
        sharing.setdefault(batch_of[row], []).append(int(ranks[row]))
    return list(sharing.values())
