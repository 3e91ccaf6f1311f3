"""The job's other tasks, so that its run doesn't end before they do."""

from __future__ import annotations

from ...protocol.messages import Attend
from ...protocol.wire import WireError

ARRIVAL_TICKS = 3
"""A guest that is running finds a bus within this many seconds of its start."""
SILENT_TICKS = 10


class Followers:
    def __init__(self, launch: str) -> None:
        self._launch = launch
        self._ticks = 0
        self._heard_at: dict[str, int] = {}
        self._left: set[str] = set()

    def tick(self) -> None:
        self._ticks += 1

    def hear(self, request: Attend) -> None:
        """Two jobs may have one token, and by chance one port."""
        if request.launch and self._launch and request.launch != self._launch:
            raise WireError("it belongs to another job")
        self._heard_at[request.follower] = self._ticks
        if request.leaves:
            self._left.add(request.follower)

    def present(self) -> int:
        staying = (at for follower, at in self._heard_at.items() if follower not in self._left)
        return sum(self._ticks - at < SILENT_TICKS for at in staying)

    def absent(self, expected: int) -> int:
        return max(expected - len(self._heard_at), 0)

    def may_come(self, expected: int) -> bool:
        """Whether anything may yet come from a guest."""
        may_arrive = self.absent(expected) > 0 and self._ticks < ARRIVAL_TICKS
        return may_arrive or self.present() > 0
