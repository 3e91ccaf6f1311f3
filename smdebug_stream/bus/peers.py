"""The publishers that are connected: what their heartbeats say, and how to reach each rank."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from msgspec.structs import asdict

from ..events.messages import Heartbeat, RankCommand
from ..events.records import Event, plain
from ..merge.machine import Merge
from ..merge.members import Member

IDLE_SECONDS = 2.0
"""A rank that makes progress says so with its steps. Only an idle rank's heartbeats are stored."""
HEARTBEAT_SPACING, LONGEST_SPACING = 0.1, 30.0
"""The next one is stored when the idle time has grown by this share, or by this many seconds."""
SILENT_TICKS = 10
STACK_LINES, STACK_LINE_LENGTH = 100, 500


@dataclass
class Peer:
    send: Callable[[bytes], None]
    idle: float = 0.0
    step: int = 0
    ticks_unheard: int = 0
    _stored_idle: float = 0.0
    _stored_stack: list[str] | None = None

    def hear(self, member: Member, beat: Heartbeat, now: float) -> Event | None:
        """Take a heartbeat. Returns its event, if it is one to store."""
        if beat.idle is None or member.ended is not None:
            return None
        self.idle = beat.idle
        self.step = beat.step

        made_progress = beat.idle < max(self._stored_idle, IDLE_SECONDS)
        if made_progress:
            self._stored_idle, self._stored_stack = 0.0, None
        spacing = min(self._stored_idle * HEARTBEAT_SPACING, LONGEST_SPACING)
        if beat.idle < max(IDLE_SECONDS, self._stored_idle + spacing):
            return None

        data: dict[str, Any] = {"phase": beat.phase, "mode": beat.mode}
        data |= {"idle": beat.idle, "cpu": beat.cpu}
        if beat.collective:
            data["collective"] = asdict(beat.collective)
        if beat.error:
            data["error"] = beat.error[:STACK_LINE_LENGTH]
        if beat.stack != self._stored_stack:
            lines = (beat.stack or [])[-STACK_LINES:]
            data["stack"] = [line[:STACK_LINE_LENGTH] for line in lines]
        self._stored_idle, self._stored_stack = beat.idle, beat.stack
        return Event(
            kind="heartbeat",
            time=now,
            attempt=member.attempt,
            rank=member.identity.rank,
            step=beat.step,
            data=plain(data),
        )


class Peers:
    def __init__(self, merge: Merge) -> None:
        self.connected: dict[str, Peer] = {}
        """By incarnation."""
        self.drained: set[str] = set()
        """Processes that have ended, and whose spools have been read in this epoch."""
        self._merge = merge

    def tell(self, rank: int, command: RankCommand) -> None:
        """Send a command to a rank of the latest attempt, if it is connected."""
        member = self._merge.ranks().get(rank)
        peer = self.connected.get(member.identity.incarnation) if member else None
        if peer:
            peer.send(command.encode())

    def count_silence(self) -> None:
        """Once a second, while the bus is reading."""
        for peer in self.connected.values():
            peer.ticks_unheard += 1

    def furthest_step(self) -> int:
        return max((peer.step for peer in self.connected.values()), default=0)

    def survey(self) -> dict[str, Any]:
        """A tick's data: the time since any rank made progress, and the ranks not being heard."""
        idle, silent, unreachable = [], [], []
        for rank, member in sorted(self._merge.ranks().items()):
            if member.ended is not None:
                continue
            peer = self.connected.get(member.identity.incarnation)
            if peer is None:
                unreachable.append(rank)
            elif peer.ticks_unheard >= SILENT_TICKS:
                silent.append(rank)
            else:
                idle.append(peer.idle)
        data: dict[str, Any] = {}
        if idle:
            data["idle"] = round(min(idle), 2)
        if silent:
            data["silent"] = silent
        if unreachable:
            data["unreachable"] = unreachable
        return data
