"""Finds the hosts that have died or been cut off, for the `host` event.

A host is *silent* if its agent (its `run` process) and all of its ranks have stopped sending. While
one of them is heard, only a process is frozen or dead. A host without an agent needs two ranks to
tell the difference.
"""

from __future__ import annotations

import socket
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from ..protocol.messages import Identity
from .merge.members import Member

SILENT_TICKS = 6
"""An agent sends a heartbeat every 2 s. A failed job's run waits 10 s for the other hosts."""


class SilentHosts:
    """Tracks when each host's agent was last heard, and which hosts are silent."""

    def __init__(self) -> None:
        self._unheard: dict[str, int] = {}
        """By host, the ticks since its agent's last heartbeat."""
        self._silent: set[tuple[str, str]] = set()
        """Hosts, each with a role of its ranks."""
        self._own = socket.gethostname()

    def hear(self, host: str, leaves: bool) -> None:
        if leaves:
            self._unheard.pop(host, None)
        elif host:
            self._unheard[host] = 0

    def tick(
        self, ranks: Sequence[Member], quiet: Sequence[Member]
    ) -> Iterator[tuple[str, dict[str, Any]]]:
        """Yield the role and the data of an event for each change. `quiet` ranks aren't heard."""
        self._unheard = {host: ticks + 1 for host, ticks in self._unheard.items()}
        silent = self._find(ranks, quiet)
        for host, role in sorted(silent.keys() - self._silent):
            yield role, {"host": host, "silent": True, "ranks": silent[host, role]}
        for host, role in sorted(self._silent - silent.keys()):
            yield role, {"host": host, "silent": False, "ranks": []}
        self._silent = set(silent)

    def _find(
        self, ranks: Sequence[Member], quiet: Sequence[Member]
    ) -> dict[tuple[str, str], list[int]]:
        """By silent host and role, the ranks that had joined and not ended."""
        suspects = {host for host, ticks in self._unheard.items() if ticks >= SILENT_TICKS}
        suspects |= {member.identity.host for member in quiet} - self._unheard.keys()
        suspects.discard(self._own)
        running: dict[str, list[Identity]] = defaultdict(list)
        for member in ranks if suspects else ():
            if member.ended is None:
                running[member.identity.host].append(member.identity)
        unheard = {member.identity for member in quiet}
        return {
            (host, role): sorted(who.rank for who in running[host] if who.role == role)
            for host in suspects
            if unheard.issuperset(running[host])
            if host in self._unheard or len(running[host]) > 1
            for role in {who.role for who in running[host]} or {""}
        }
