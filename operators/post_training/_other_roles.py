"""Follows the copies of the model in processes of other roles, for `model_copy`.

Such a process sends `weights` events with the *marks* of some of its matrices, and the trainer's
rank 0 has the mark of one in each step. Where a mark is in both, the copy's age is known.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

REFRESHES = 6
"""So many, at even intervals, show that a copy is meant to be refreshed."""
MISSED_REFRESHES = 8
IN_A_ROW = 3
"""So many loads that find no name, or that bring unknown weights, are no accident."""
GENERATES = re.compile(r"generat|rollout|sampl|vllm|sglang|inference", re.I)
STAYS = re.compile(r"ref|teacher|reward|frozen|base|opponent", re.I)
CHECK_THE_UPDATE = "Check that its update still runs, and that load_state_dict finds its names."


class Fault(NamedTuple):
    """What is wrong with a copy, in the three lines of an alert."""

    verdict: str
    numbers: str
    advice: str
    began: int


def stopped_refreshing(moved_at: list[int], ran_at: int, num_steps: int) -> Fault | None:
    """The fault of a copy that changed at even intervals, and has long been used without."""
    if len(moved_at) < REFRESHES:
        return None
    last, gaps = moved_at[-1], np.diff(moved_at)
    patience = max(num_steps, MISSED_REFRESHES * gaps.max())
    if gaps.max() > 2 * max(gaps.min(), 1) or ran_at - last < patience:
        return None
    return Fault(
        f"has had no new weights since step {last}",
        f"until then it changed every {np.median(gaps):g} steps, and it is still in use",
        CHECK_THE_UPDATE,
        last + 1,
    )


@dataclass
class RemoteCopy:
    """The history of the model in one process that doesn't train. Steps are the trainer's."""

    role: str
    rank: int
    first_ran_at: int
    ran_at: int = 0
    moved_at: list[int] = field(default_factory=list)
    """The latest steps at which it changed."""
    marks: list[int] = field(default_factory=list)
    is_of_step: int | None = None
    """The last step that began with its weights, if one is known to have."""
    known_changes: int = 0
    """How many of its changes brought weights that the trainer had."""
    unknown_at: list[int] = field(default_factory=list)
    """The steps of the changes since the last of those."""
    lost_loads: int = 0
    stray_name: str = ""

    def add(self, step: int, data: Mapping[str, Any]) -> None:
        if data["changed"]:
            if self.moved_at and self.is_of_step is None:
                self.unknown_at = [*self.unknown_at, self.moved_at[-1]][:IN_A_ROW]
            self.is_of_step = None
            self.moved_at = [*(each for each in self.moved_at if each != step), step][-REFRESHES:]
        self.ran_at, self.marks = step, list(data["marks"])
        self.lost_loads, self.stray_name = data.get("lost_loads", 0), data.get("stray_name", "")

    def match(self, step_of_mark: Mapping[str, int]) -> None:
        steps = [step_of_mark[mark] for mark in map(str, self.marks) if mark in step_of_mark]
        if steps and self.is_of_step is None and self.moved_at:
            self.known_changes, self.unknown_at = self.known_changes + 1, []
        self.is_of_step = max(steps, default=self.is_of_step)

    def fault(self, trained_until: int, num_steps: int) -> Fault | None:
        """`trained_until` is the last step at which the trainer's own weights had changed."""
        last = self.moved_at[-1] if self.moved_at else self.first_ran_at
        if self.lost_loads >= IN_A_ROW:
            return Fault(
                f"has had no new weights since step {last}",
                f"load_state_dict has found none of its names {self.lost_loads} times in a row",
                f"It is given names such as {self.stray_name}. With strict=True, torch lists both."
                " Often they differ by a wrapper's prefix.",
                last + 1,
            )
        if self.known_changes >= IN_A_ROW and len(self.unknown_at) == IN_A_ROW:
            return Fault(
                f"has held weights that the trainer never had since step {self.unknown_at[0]}",
                f"its {self.known_changes} earlier updates brought the trainer's own",
                "Look for an update that is cut short, or is sent while the optimizer steps.",
                self.unknown_at[0],
            )
        used_until = min(self.ran_at, trained_until)
        if self.moved_at:
            return stopped_refreshing(self.moved_at, used_until, num_steps)
        is_a_generator = GENERATES.search(self.role) and not STAYS.search(self.role)
        if not is_a_generator or self.is_of_step is None:
            return None
        if used_until - max(self.is_of_step, self.first_ran_at) < 2 * num_steps:
            return None
        return Fault(
            "has never had new weights",
            f"it holds those of step {self.is_of_step}, and is still in use at step {self.ran_at}",
            CHECK_THE_UPDATE,
            self.is_of_step + 1,
        )
