"""Finds the hosts that have died or been cut off, for the `host` event.

A host is *silent* if its agent (its `run` process) and all of its ranks have stopped sending. While
one of them is heard, only a process is frozen or dead. A host without an agent needs two ranks to
tell the difference.
"""

from __future__ import annotations

import socket
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from .merge.members import Member

SILENT_TICKS = 6
"""An agent sends a heartbeat every 2 s. A failed job's run waits 10 s for the other hosts."""


class SilentHosts:
    """Tracks when each host's agent was last heard, and which hosts are silent."""

    def __init__(self) -> None:
        self._unheard: dict[str, int] = {}
        """By host, the ticks since its agent's last heartbeat."""
        self._silent: set[str] = set()
        self._own = socket.gethostname()

    def hear(self, host: str, leaves: bool) -> None:
        if leaves:
            self._unheard.pop(host, None)
        elif host:
            self._unheard[host] = 0

    def tick(self, ranks: Mapping[int, Member], quiet: Collection[int]) -> Iterator[dict[str, Any]]:
        """Yield the data of an event for each change. `quiet` are the ranks that aren't heard."""
        self._unheard = {host: ticks + 1 for host, ticks in self._unheard.items()}
        silent = self._find(ranks, set(quiet))
        for host in sorted(silent.keys() - self._silent):
            yield {"host": host, "silent": True, "ranks": silent[host]}
        for host in sorted(self._silent - silent.keys()):
            yield {"host": host, "silent": False, "ranks": []}
        self._silent = set(silent)

    def _find(self, ranks: Mapping[int, Member], quiet: set[int]) -> dict[str, list[int]]:
        """The silent hosts, each with its ranks that had joined and not ended."""
        suspects = {host for host, ticks in self._unheard.items() if ticks >= SILENT_TICKS}
        suspects |= {ranks[rank].identity.host for rank in quiet} - self._unheard.keys()
        suspects.discard(self._own)
        running: dict[str, list[int]] = defaultdict(list)
        for rank, member in ranks.items() if suspects else ():
            if member.ended is None:
                running[member.identity.host].append(rank)
        return {
            host: sorted(running[host])
            for host in suspects
            if quiet.issuperset(running[host]) and (host in self._unheard or len(running[host]) > 1)
        }
