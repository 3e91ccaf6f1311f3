"""Tracks the connected publishers: their heartbeats, acknowledgements, and how to reach each rank.

A *publisher* is any client that sends frames, such as a rank, or a host with a rank's spool.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from msgspec.structs import asdict

from ...events.digest import MAX_RANKS_IN_FULL
from ...events.records import Event, json_safe
from ...events.roles import main_role
from ...protocol.messages import FramesStored, Heartbeat, RankCommand
from ..merge.machine import Merge
from ..merge.members import GroupKey, Member
from .connection import Connection

IDLE_SECONDS = 2.0
"""A rank that makes progress says so with its steps. Only an idle rank's heartbeats are stored."""
HEARTBEAT_SPACING, MAX_SPACING = 0.1, 30.0
"""The next one is stored when the idle time has grown by this share, or by this many seconds."""
IDLE_SECONDS_OF_MANY, SPACING_OF_MANY = 10.0, 120.0
"""With thousands of ranks, heartbeats are stored later, and then only on a change or this often."""
BUSY_CORES = 0.3
SILENT_TICKS = 10
IDLE_TICKS = 120
"""A publisher that says nothing for this many seconds is disconnected. It may connect again."""
REMINDER_TICKS = 7
"""An acknowledgement is sent again this often, which shows the publisher that the bus is alive."""
STACK_LINES, STACK_LINE_LENGTH = 100, 500

Ack = tuple[int, bool]
"""The number up to which all of a process's frames are stored, and whether its exit is stored."""


@dataclass(eq=False)
class Peer:
    """One connected publisher, and what its latest heartbeat said."""

    connection: Connection
    member: Member
    ack: Ack
    idle: float = 0.0
    step: int = 0
    between_tasks: bool = False
    may_be_killed: bool = False
    ticks_unheard: int = 0
    ticks_since_ack: int = REMINDER_TICKS
    _stored: Heartbeat | None = None

    def acknowledge(self, ack: Ack) -> None:
        self.ack, self.ticks_since_ack = ack, 0
        through, ended = ack
        self.connection.send_unless_stalled(_ack_message(through, ended))

    def tick(self, is_reading: bool) -> None:
        """Called once a second. Its silence says nothing while the bus is not reading."""
        self.ticks_since_ack += 1
        if self.ticks_since_ack >= REMINDER_TICKS:
            self.acknowledge(self.ack)
        self.ticks_unheard += is_reading
        if self.ticks_unheard >= IDLE_TICKS:
            self.connection.close()

    def on_heartbeat(self, beat: Heartbeat, now: float) -> Event | None:
        """Take a heartbeat. Returns its event, if it is one to store."""
        if beat.idle is None or self.member.ended is not None:
            return None
        is_one_of_many = self.member.identity.world > MAX_RANKS_IN_FULL
        min_idle = IDLE_SECONDS_OF_MANY if is_one_of_many else IDLE_SECONDS
        self.idle = 0.0 if is_one_of_many and beat.idle < min_idle else beat.idle
        self.step, self.between_tasks = beat.step, beat.between_tasks

        last = self._stored
        if beat.idle < min_idle or (last and beat.idle < (last.idle or 0)):  # it has made progress
            last = self._stored = None
        if beat.idle < min_idle or (last and not _is_due(beat, last, is_one_of_many)):
            return None
        self._stored = beat
        return Event(
            kind="heartbeat",
            time=now,
            attempt=self.member.attempt,
            role=self.member.identity.role,
            rank=self.member.identity.rank,
            step=beat.step,
            data=_data_of(beat, last),
        )


@functools.lru_cache(maxsize=256)
def _ack_message(through: int, ended: bool) -> bytes:
    """Encode an acknowledgement. It is cached, since ranks that are in step get the same one."""
    return FramesStored(ended=ended).encode(seq=through)


def _is_due(beat: Heartbeat, last: Heartbeat, is_one_of_many: bool) -> bool:
    def essence(each: Heartbeat) -> object:
        return each.phase, each.stack, each.collective, each.error, each.cpu > BUSY_CORES

    earlier = last.idle or 0
    spacing = min(earlier * HEARTBEAT_SPACING, MAX_SPACING)
    if is_one_of_many and essence(beat) == essence(last):
        spacing = SPACING_OF_MANY
    return (beat.idle or 0) >= earlier + spacing


def _data_of(beat: Heartbeat, last: Heartbeat | None) -> Any:
    data: dict[str, Any] = {"phase": beat.phase, "mode": beat.mode}
    data |= {"idle": beat.idle, "cpu": beat.cpu}
    if beat.collective:
        data["collective"] = asdict(beat.collective)
    if beat.between_tasks:
        data["between_tasks"] = True
    if beat.error:
        data["error"] = beat.error[:STACK_LINE_LENGTH]
    if beat.stack != (last.stack if last else None):
        data["stack"] = [line[:STACK_LINE_LENGTH] for line in (beat.stack or [])[-STACK_LINES:]]
    return json_safe(data)


class RankLiveness(NamedTuple):
    """A summary of the heartbeats of one group's running ranks, as one shard has them."""

    idle: float | None
    """Seconds since any of them made progress."""
    furthest_step: int
    silent: list[int]
    between_tasks: bool = False
    """Whether all are Ray actors that have nothing to do."""


def liveness_of(peers: Iterable[Peer]) -> dict[GroupKey, RankLiveness]:
    """Summarize the heartbeats of the ranks among these publishers, by group."""
    ranks: dict[GroupKey, list[Peer]] = defaultdict(list)
    for peer in peers:
        if peer.member.is_rank and peer.member.ended is None:
            ranks[peer.member.group].append(peer)
    found = {}
    for group, own in ranks.items():
        idle = [peer.idle for peer in own if peer.ticks_unheard < SILENT_TICKS]
        silent = [peer.member.identity.rank for peer in own if peer.ticks_unheard >= SILENT_TICKS]
        furthest_step = max(peer.step for peer in own)
        between_tasks = all(peer.between_tasks for peer in own)
        found[group] = RankLiveness(min(idle, default=None), furthest_step, silent, between_tasks)
    return found


class ShardHandle(Protocol):
    """How the merge actor reaches one shard's publishers, in its own process or another."""

    def liveness(self) -> dict[GroupKey, RankLiveness]: ...

    def send_command(self, incarnation: str, message: bytes) -> None: ...

    def acknowledge(self, incarnation: str, ack: Ack) -> None: ...


class PeerRegistry:
    """The merge actor's view of all publishers, whichever shard they are connected to."""

    def __init__(self, merge: Merge) -> None:
        self.shards: list[ShardHandle] = []
        self.shard_of: dict[str, ShardHandle] = {}
        """By incarnation, for the publishers that are connected."""
        self.drained: set[str] = set()
        """Processes that have ended, and whose spools have been read in this epoch."""
        self._merge = merge
        self._moves = 0
        self._unreachable: tuple[object, dict[str, list[int]]] = None, {}

    def locate(self, incarnation: str, shard: ShardHandle | None) -> None:
        """Note which shard a process is connected to. None means that it has disconnected."""
        self._moves += 1
        if shard:
            self.shard_of[incarnation] = shard
        else:
            self.shard_of.pop(incarnation, None)

    def tell(self, rank: int, command: RankCommand, role: str = "") -> None:
        """Send a command to a rank of a role's latest attempt, if it is connected."""
        member = self._merge.ranks(role).get(rank)
        if member and (shard := self.shard_of.get(member.identity.incarnation)):
            shard.send_command(member.identity.incarnation, command.encode())

    def tell_all(self, command: RankCommand, role: str = "") -> None:
        """Send a command to all connected ranks of a role's latest attempt."""
        message = command.encode()
        for member in self._merge.ranks(role).values():
            if shard := self.shard_of.get(member.identity.incarnation):
                shard.send_command(member.identity.incarnation, message)

    def furthest_step(self, role: str = "") -> int:
        return max((each.furthest_step for each in self._liveness().get(role, ())), default=0)

    def tick_data(self) -> dict[str, dict[str, Any]]:
        """By role, a tick's data: the time since a rank made progress, and the ranks not heard.

        If no rank of any role has a task, the main role also gets for how long that has been so.
        """
        liveness, unreachable = self._liveness(), self._out_of_reach()
        by_role: dict[str, dict[str, Any]] = {}
        for role, own in liveness.items():
            data = by_role[role] = {}
            if idle := [each.idle for each in own if each.idle is not None]:
                data["idle"] = round(min(idle), 2)
            if silent := sorted(rank for each in own for rank in each.silent):
                data["silent"] = silent
            if unreachable.get(role):
                data["unreachable"] = unreachable[role]
        idle = [data["idle"] for data in by_role.values() if "idle" in data]
        if idle and all(each.between_tasks for own in liveness.values() for each in own):
            by_role[main_role(by_role)]["without_tasks"] = min(idle)
        return by_role

    def _liveness(self) -> dict[str, list[RankLiveness]]:
        of_all = [shard.liveness() for shard in self.shards]
        return {
            role: [own[attempt, role] for own in of_all if (attempt, role) in own]
            for role, attempt in self._merge.roles().items()
        }

    def _out_of_reach(self) -> dict[str, list[int]]:
        now = self._moves, self._merge.membership_changes
        if now != self._unreachable[0]:
            away = defaultdict(list)
            for member in self._merge.all_ranks():
                if member.ended is None and member.identity.incarnation not in self.shard_of:
                    away[member.identity.role].append(member.identity.rank)
            self._unreachable = now, {role: sorted(ranks) for role, ranks in away.items()}
        return self._unreachable[1]


class Acknowledgements:
    """Tells each publisher how far its frames are stored, so that it can free them.

    They are prepared when the writer takes a commit, and sent once it has stored that commit.
    """

    def __init__(self, merge: Merge, peers: PeerRegistry, position: int) -> None:
        self.frames_stored = 0
        self._merge = merge
        self._peers = peers
        self._prepared_at = -1
        self._prepared: dict[str, Ack] = {}
        self._stored = self._prepared
        self.writer_takes(position)
        self.writer_stored(position)

    def of(self, incarnation: str) -> Ack:
        return self._stored.get(incarnation, (0, False))

    def writer_takes(self, position: int) -> None:
        """Prepare the acknowledgements. A publisher that is not a rank has no exit to wait for."""
        if self._prepared_at == self._merge.changes:
            return
        self._prepared_at = self._merge.changes
        self._prepared_position = position
        self._prepared = {
            incarnation: (each.through, each.ended is not None or not each.is_rank)
            for incarnation, each in self._merge.members.items()
        }

    def writer_stored(self, position: int) -> None:
        if position < self._prepared_position or self._stored is self._prepared:
            return
        before, self._stored = self._stored, self._prepared
        self.frames_stored = sum(through for through, _ in self._stored.values())
        for incarnation, ack in self._stored.items():
            if before.get(incarnation) != ack and (shard := self._peers.shard_of.get(incarnation)):
                shard.acknowledge(incarnation, ack)
