"""The stages of a run, and what the bus tracks in order to end it. A run only moves forward.

    OPEN       Ranks join, and their frames become records.
    DRAINING   The "end" event is in the stream. Frames are ignored, and the rules catch up.
    CLOSED     No record will follow. The writer is making the last files.
    FINISHED   The files are whole.

The commit metadata records every stage but FINISHED, which the writer reports to each new epoch.
"""

from __future__ import annotations

import enum
from dataclasses import dataclass

from ..protocol.messages import FollowerHeartbeat
from ..protocol.wire import WireError
from ..store.commit_metadata import CommitMetadata

ARRIVAL_TICKS = 6
"""A follower, which is `run` on another host, finds a new bus within this many seconds."""
SILENT_TICKS = 10
"""A follower that has been silent for this many seconds is no longer waited for."""
MIN_WRITE_RATE = 4 << 20
"""Bytes a second. A large commit counts as progress for as long as it would take at this rate."""


class Stage(enum.IntEnum):
    """How far a run is from its end, as the module's docstring describes."""

    OPEN = enum.auto()
    DRAINING = enum.auto()
    CLOSED = enum.auto()
    FINISHED = enum.auto()


class Lifecycle:
    """A run's current stage. It refuses a change that is out of order."""

    def __init__(self, metadata: CommitMetadata) -> None:
        self.origin = metadata.origin
        """The position at which the run was last resumed."""
        self.ended_at = metadata.ended_at
        """The position after the "end" event, once there is one."""
        if metadata.closed:
            self.stage = Stage.CLOSED
        elif metadata.ended_at is not None:
            self.stage = Stage.DRAINING
        else:
            self.stage = Stage.OPEN

    @property
    def open(self) -> bool:
        return self.stage is Stage.OPEN

    @property
    def closed(self) -> bool:
        return self.stage >= Stage.CLOSED

    @property
    def finished(self) -> bool:
        return self.stage is Stage.FINISHED

    def end(self, position: int) -> None:
        self._become(Stage.DRAINING)
        self.ended_at = position

    def close(self) -> None:
        self._become(Stage.CLOSED)

    def finish(self) -> None:
        if not self.finished:
            self._become(Stage.FINISHED)

    def _become(self, stage: Stage) -> None:
        if stage != self.stage + 1:
            raise RuntimeError(f"a run that is {self.stage.name} can't become {stage.name}")
        self.stage = stage


class Followers:
    """Tracks the job's other launcher tasks, so that the run doesn't end before they do."""

    def __init__(self, launch: str) -> None:
        self._launch = launch
        self._ticks = 0
        self._heard_at: dict[str, int] = {}
        self._left: set[str] = set()

    def tick(self) -> None:
        self._ticks += 1

    def hear(self, request: FollowerHeartbeat) -> None:
        """Note a follower's heartbeat. Refuse another job's, which may share our token and port."""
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
        """Whether a follower may still connect, or send more."""
        may_arrive = self.absent(expected) > 0 and self._ticks < ARRIVAL_TICKS
        return may_arrive or self.present() > 0


@dataclass
class BusProgress:
    """A counter that rises during the bus's long tasks, so that a host can tell slow from stuck."""

    writing_fails: bool = False
    busy_ticks: int = 0
    _ticks_for_the_commit: int = 0

    def writer_takes(self, size: int) -> None:
        self._ticks_for_the_commit = size // MIN_WRITE_RATE

    def tick(self, waiting_for_users_rules: bool) -> None:
        """Count slow work as progress, if that work has a time limit of its own."""
        writing = self._ticks_for_the_commit > 0 and not self.writing_fails
        self._ticks_for_the_commit -= 1
        if writing or waiting_for_users_rules:
            self.busy_ticks += 1
