"""The state that the bus stores beside its records, so that it can recover from a crash.

These types are stored as JSON, in the log and in the state file. So their fields keep their stored
names, and a new field needs a default.
"""

from __future__ import annotations

from typing import Any

from msgspec import Struct, field


class CommitMetadata(Struct, frozen=True, kw_only=True):
    """The bus's state at the end of a commit. After a crash, the bus restarts from the last one."""

    merge: dict[str, Any] | None = None
    """The state of the merge: which processes have joined, and which of their frames are in."""
    incidents: dict[str, Any] | None = None
    """The state of the stage that groups findings into incidents."""
    cursors: dict[str, int] = {}
    """By rule worker: its results for all records before this position are in the stream."""
    origin: int = 0
    """The position at which the run was last resumed. Rules don't look further back."""
    ended_at: int | None = None
    """The position after the "end" event."""
    holder: str = ""
    """The id of the lease under which it was committed."""
    closed: bool = False
    """No record will follow."""


class MergeDelta(Struct, frozen=True, kw_only=True):
    """The changes to the merge's state since the last commit.

    With many ranks the whole state would be megabytes. It lists each process, or *member*, as its
    identity, its attempt, and its items of `through`, `beyond`, `ended` and `offered`.
    """

    attempts: list[Any]
    known: int
    """How many members there were at the last commit."""
    joined: list[list[Any]]
    """The identity and the attempt of each member that has joined since."""
    through: list[int]
    beyond: dict[int, list[int]]
    ended: dict[int, float]
    offered: list[int]

    def applied_to(self, state: dict[str, Any] | None) -> dict[str, Any]:
        members = (state or {}).get("members", [])
        if len(members) < self.known:  # the others joined in a log file that is lost
            return {"members": members, "attempts": self.attempts}
        everyone = zip(
            [*members[: self.known], *self.joined], self.through, self.offered, strict=True
        )
        beyond, ended = self.beyond.get, self.ended.get
        members = [
            (member[0], member[1], through, beyond(place, ()), ended(place), offered)
            for place, (member, through, offered) in enumerate(everyone)
        ]
        return {"members": members, "attempts": self.attempts}


class Piece(Struct, frozen=True):
    """Describes a log file that a shard wrote, which holds its ranks' part of some steps."""

    name: str
    shard: int
    size: int
    """In bytes, before compression."""
    min_step: int
    max_step: int
    least_world: int
    """The smallest world size among its steps."""


class CommitMarker(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The last entry of every log segment: the bus's state, and the shards' files that it commits.

    If `metadata` has no `merge`, the previous commit's holds, with `delta` applied to it.
    """

    metadata: CommitMetadata = field(name="ledger")
    delta: MergeDelta | None = field(default=None, name="news")
    pieces: list[Piece] = []


class Checkpoint(Struct, frozen=True, kw_only=True):
    """The state of one rule worker's rules, when they had seen all records before `position`."""

    rule_worker: str = field(name="lane")
    position: int
    state: str | None = None
    """As the runner saves it. None for rules that have seen nothing yet."""
    earlier: str | None = None
    """For such rules in a resumed run: the last state from before it was resumed."""
