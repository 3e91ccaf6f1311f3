"""What the bus stores beside its records, so that it can go on after a crash."""

from __future__ import annotations

from typing import Any

from msgspec import Struct, field

from .messages import Message
from .wire import Kind


class CommitMetadata(Struct, frozen=True, kw_only=True):
    """What has gone into the stream before some position. Every commit ends with one."""

    merge: dict[str, Any] | None = None
    """The merge's own state."""
    incidents: dict[str, Any] | None = None
    """The incident stage's own state."""
    cursors: dict[str, int] = {}
    """By lane: its results for all records before this position are in the stream."""
    origin: int = 0
    """Where the run was last resumed. Rules don't look further back."""
    ended_at: int | None = None
    """The position after the "end" event."""
    closed: bool = False
    """No record will follow."""


class MergeDelta(Struct, frozen=True, kw_only=True):
    """What has changed in the merge's state. With many ranks, all of it would be megabytes.

    That state's `members` are lists of an identity and an attempt, and then the last four below.
    """

    attempts: list[Any]
    known: int
    """How many members there were."""
    joined: list[list[Any]]
    """The identity and the attempt of each since."""
    through: list[int]
    beyond: dict[int, list[int]]
    ended: dict[int, float]
    offered: list[int]

    def applied_to(self, state: dict[str, Any] | None) -> dict[str, Any]:
        members = (state or {}).get("members", [])
        if len(members) < self.known:  # the news of the rest was in a file that is lost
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
    """A file of the log that a shard wrote, with its ranks' part of some steps."""

    name: str
    shard: int
    size: int
    """Before compression."""
    min_step: int
    max_step: int
    least_world: int


class CommitMarker(Message, frozen=True, kw_only=True, omit_defaults=True):
    """If the ledger has no `merge`, that is the last one's, with the `news`."""

    wire_kind = Kind.STATE

    metadata: CommitMetadata = field(name="ledger")
    news: MergeDelta | None = None
    pieces: list[Piece] = []
    """They count with this commit."""


class Checkpoint(Message, frozen=True, kw_only=True):
    """The state of one lane's rules, when they had seen all records before `position`."""

    wire_kind = Kind.STATE

    rule_worker: str = field(name="lane")
    position: int
    state: str | None = None
    """As the runner saves it. None is the state of new rules."""
    earlier: str | None = None
    """For new rules in a resumed run: the last state from before it was resumed."""
