"""The fields of a process file. They are apart from it, so that no process builds them at start."""

from __future__ import annotations

from typing import TypedDict

from ...events.failure import Failure


class ProcessState(TypedDict, total=False):
    """What a process file says."""

    pid: int
    parent: int
    host: str
    descriptor: int
    started: float
    is_worker: bool
    """Whether it was forked, or `multiprocessing` spawned it."""
    place: dict[str, str]
    """The variables by which a launcher tells its processes apart."""
    cuda: dict[str, str]
    """The variables that decide which GPUs it sees."""
    rank: int | None
    actor: str
    """Its role, if it is a Ray actor."""
    thread: int
    """The id of the thread that trains, or else of the main thread."""
    incarnation: str | None
    """Set while the process is a rank that has yet to make its exit event."""
    has_reported: bool
    """Whether it was a rank, and its exit event says that it did not finish."""
    failure: Failure | None
    """The exception, or the call of `sys.exit`, that is ending it."""
    failed_at: float
    exits_with: int | None
    """The status that it gave to `sys.exit`. A script may catch that, and go on."""

    # The agent adds these.
    ended: float
    status: int | None
    """Negative for a signal."""
    host_errors: Failure
