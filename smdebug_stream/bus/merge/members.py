"""A run's processes: the attempt that each belongs to, and which of its frames are merged."""

from __future__ import annotations

import math
from collections.abc import Container

from msgspec import Struct

from ...protocol.messages import Identity

GroupKey = tuple[int, str]
"""An attempt and a role. Their ranks are a *group*, whose steps are merged."""


class JoinRefused(ValueError):
    """A process can't be a member, as when a live one has its rank."""


class Member(Struct, array_like=True):
    """One process of the run. The commit metadata stores its fields in this order."""

    identity: Identity
    attempt: int
    through: int = 0
    """Every frame up to this number has gone into the stream."""
    beyond: set[int] = set()
    """Later frames that have gone into the stream too."""
    ended: float | None = None
    offered: int = 0
    """The highest number seen."""

    @property
    def is_rank(self) -> bool:
        return self.identity.kind == "rank"

    @property
    def group(self) -> GroupKey:
        return self.attempt, self.identity.role

    @property
    def has_sent_all(self) -> bool:
        return self.ended is not None and self.has(self.offered)

    def has(self, seq: int) -> bool:
        return seq <= self.through or seq in self.beyond

    def take(self, seq: int) -> None:
        if seq == self.through + 1:
            self.through = seq
        elif seq > self.through:
            self.beyond.add(seq)
        while self.beyond and self.through + 1 in self.beyond:
            self.through += 1
            self.beyond.remove(self.through)


class Membership:
    """The ranks of one group."""

    def __init__(self, world: int) -> None:
        self.world = world
        self.members: dict[int, Member] = {}
        self._generations: dict[str, str] = {}
        """By host. Hosts count their launcher's restarts separately."""
        self._first_end = math.inf

    def add(self, member: Member) -> None:
        self.members[member.identity.rank] = member
        self._generations[member.identity.host] = member.identity.generation
        if member.ended is not None:
            self.note_end(member.ended)

    def note_end(self, time: float) -> None:
        self._first_end = min(self._first_end, time)

    def running(self) -> list[Member]:
        return [member for member in self.members.values() if member.ended is None]

    def has_ended_by(self, time: float) -> bool:
        ends = [member.ended for member in self.members.values()]
        return bool(ends) and all(end is not None and end < time for end in ends)

    def has_room_for(self, who: Identity, connected: Container[str]) -> bool:
        """Whether a new process belongs to this attempt, and not to a later one."""
        if holder := self.members.get(who.rank):
            _check_for_conflict(who, holder, connected)
            return False
        is_same_launch = self._generations.get(who.host, who.generation) == who.generation
        return self.world == who.world and is_same_launch and who.started <= self._first_end


def _check_for_conflict(who: Identity, holder: Member, connected: Container[str]) -> None:
    other = holder.identity
    same_launch = other.generation == who.generation and other.world == who.world
    is_live = holder.ended is None and other.incarnation in connected
    if same_launch and is_live and other.host != who.host:
        raise JoinRefused(
            f"two processes claim rank {who.rank}: pid {other.pid} on {other.host} and pid"
            f" {who.pid} on {who.host}. Only the first is recorded. Give each job a run of its own,"
            " and each group of ranks its own SMDEBUG_STREAM_ROLE"
        )
