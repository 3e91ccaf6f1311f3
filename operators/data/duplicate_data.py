from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from smdebug_stream import Alert, Event, Step

from .._built_in import BuiltIn
from .._digests import by_tensor
from . import _passes
from ._overlap import SeenBatches, unlike_setting

NO_BATCH = 0
MAX_GROUPS_LISTED = 20


@dataclass(kw_only=True)
class DuplicateData(BuiltIn):
    """Data-parallel ranks that train on the same batches, or whose shards overlap.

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
    """While samplers differ: the `setting`, and its `values` by rank."""

    def save_state(self) -> Mapping[str, Any]:
        return {**super().save_state(), "seen": vars(self.seen)}

    def load_state(self, state: Mapping[str, Any]) -> None:
        super().load_state({**state, "seen": SeenBatches(**state.get("seen", {}))})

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
        tensor = by_tensor(step).select("inputs/*").names[0]
        groups = ((step.ranks[rows], batches[rows]) for rows in step.data_groups)
        if twins := [own for group in groups for own in _twins(*group, before)]:
            yield self._report(step, twins, tensor)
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
            if setting := unlike_setting(passes):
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

    def _report(self, step: Step, twins: list[list[int]], tensor: str) -> Alert:
        blamed = sorted(rank for ranks in twins for rank in ranks)
        distinct = len(step.ranks) - len(blamed) + len(twins)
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
            evidence={"sharing": twins[:MAX_GROUPS_LISTED]},
        )


def _twins(ranks: np.ndarray, batches: np.ndarray, before: np.ndarray) -> list[list[int]]:
    """Each set of two or more ranks that have the same batch, unless it was there `before`."""
    _, batch_of, holders = np.unique(batches, return_inverse=True, return_counts=True)
    sharing: dict[int, list[int]] = {}
    shared = np.flatnonzero((holders[batch_of] > 1) & (batches != NO_BATCH))
    for row in shared[~np.isin(batches[shared], before)]:
        sharing.setdefault(batch_of[row], []).append(int(ranks[row]))
    return list(sharing.values())
