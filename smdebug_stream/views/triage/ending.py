"""The answer of `triage`: the causes, the action for each, and the actions' exit statuses."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

STATUSES = {"none": 0, "fix": 1, "retry": 75, "exclude_host": 76}
ACTIONS = {
    "none": "none",
    **dict.fromkeys(
        ("gpu_memory", "host_memory", "disk_full", "launch", "script", "training", "unknown"), "fix"
    ),
    **dict.fromkeys(
        ("loader", "network", "storage", "native_crash", "preempted", "killed", "hang"), "retry"
    ),
    **dict.fromkeys(("gpu_fault", "corruption"), "exclude_host"),
}
"""Each cause's usual action."""


@dataclass(frozen=True, kw_only=True)
class Triage:
    """Why a job ended, and what its scheduler should do."""

    cause: str
    action: str
    finding: str
    """One line: what happened, where and when."""
    details: tuple[str, ...] = ()
    advice: str = ""
    ranks: tuple[int, ...] = ()
    """The ranks that failed first. Empty if none is to blame, or that can't be told."""
    role: str = ""
    """Whose ranks those are, or the role of the actor that failed."""
    hosts: tuple[str, ...] = ()
    step: int | None = None
    """None if the job ended well, or training had not begun."""
    error: str = ""
    """What tells this failure from another of its cause. It has no numbers, which may differ."""

    @property
    def status(self) -> int:
        return STATUSES[self.action]

    @property
    def message(self) -> str:
        return "\n".join(filter(None, [self.finding, *self.details, self.advice]))

    @property
    def label(self) -> str:
        return f"cause: {self.cause}; action: {self.action}"

    @property
    def lines(self) -> list[str]:
        """The label and the message, for a terminal."""
        return [self.label, *(f"  {line}" for line in self.message.split("\n"))]

    def to_dict(self) -> dict[str, Any]:
        return {
            "cause": self.cause,
            "action": self.action,
            "ranks": list(self.ranks),
            **({"role": self.role} if self.role else {}),
            "hosts": list(self.hosts),
            "step": self.step,
            "message": self.message,
        }
