"""Stops a rank when an alert stops the job: at the same step as its peers, and with status 86."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import fcntl
import os
import signal
import threading
import time
from pathlib import Path

from ...errors import STOPPED_STATUS, Error
from ...protocol.channel import ask
from ...protocol.link import Link, try_lock
from ...protocol.messages import AskStatus, StopAt

MAX_PROMISE_SECONDS = 10.0
"""How long a rank waits for the step to stop at. A bus that has died must not hang the job."""

LOCK_POLL_SECONDS, BUS_POLL_SECONDS = 0.05, 0.5

armed: StoppedExit | None = None
"""Set when this rank is stopped. Cleared if the script catches that, and trains for another run."""


class StepGate:
    """A rank's half of the agreement on one step, at whose end all ranks stop, or roll back.

    The bus asks every rank for the first step whose end it has not passed. A rank that has promised
    a step waits at its end until the bus names the latest of those steps. It needs no collective.

    | State | Event | Next state |
    |---|---|---|
    | free | `promise` | promised: the next `is_due` waits |
    | promised | `commit` with a step | committed: `is_due` is true from that step on |
    | promised | `commit` with none, or `max_seconds` pass | free |
    | any | `decide` | committed for good: the bus can't move that step, or call it off |
    """

    def __init__(self, max_seconds: float = MAX_PROMISE_SECONDS) -> None:
        self.reason = ""
        self.has_timed_out = False
        self._max_seconds = max_seconds
        self._changed = threading.Condition()
        self._next = 0
        """The first step whose end has not been passed."""
        self._promised = False
        self._agreed: int | None = None
        self._is_final = False

    def promise(self) -> int:
        with self._changed:
            self._promised = True
            return self._next

    def commit(self, step: int | None, reason: str = "") -> None:
        """Set the step that was agreed on. With None, the round is called off."""
        with self._changed:
            self._promised = False
            if not self._is_final:
                self._agreed, self.reason = step, reason
            self._changed.notify_all()

    def decide(self, step: int, reason: str) -> None:
        """Set a step that the rank has found by itself. Its peers may have left at it already."""
        with self._changed:
            self.commit(step, reason)
            self._is_final = True

    def is_due(self, step: int) -> bool:
        """Called on the training thread as `step` ends."""
        with self._changed:
            if self._promised:
                self._next = step
                self._changed.wait_for(lambda: not self._promised, self._max_seconds)
                self.has_timed_out, self._promised = self._promised, False
            self._next = step + 1
            return self._agreed is not None and step >= self._agreed


class StoppedExit:
    """Makes a stopped rank wait for its peers and exit with 86, if `run` isn't there to do that.

    A launcher kills the other ranks as soon as one exits with an error. So the rank first waits for
    them, after the script's own exit handlers. Each rank holds a shared file lock until it has come
    that far, which shows the peers on this host. The bus is asked about the others.

    It is made as the rank joins, before any rank can stop.
    """

    def __init__(self, link: Link) -> None:
        self.grace = StopAt(step=None, reason="").grace
        self.has_own_status = False
        """Whether the script ends with an error of its own, whose status is then kept."""
        self._link = link
        self._pid = os.getpid()
        self._deadline = 0.0
        self._lock = Path(link.spool).with_name("running.lock").open("a+b")
        try_lock(self._lock, fcntl.LOCK_SH)

    def arm(self) -> None:
        global armed
        if armed is not self:
            armed = self
            self._deadline = time.monotonic() + self.grace
            # `atexit` lets go of its handlers' arguments once it has run every handler.
            atexit.register(id, _FinishWhenFreed())

    def close(self) -> None:
        if armed is not self:
            self._lock.close()

    def wait_for_peers(self) -> None:
        with contextlib.suppress(OSError, Error), self._lock:
            fcntl.lockf(self._lock, fcntl.LOCK_UN)
            while not try_lock(self._lock) and time.monotonic() < self._deadline:
                time.sleep(LOCK_POLL_SECONDS)
            self._lock.close()
            while time.monotonic() < self._deadline and self._bus_has_ranks():
                time.sleep(BUS_POLL_SECONDS)

    def _bus_has_ranks(self) -> bool:
        status = ask(self._link, AskStatus())
        return bool(status and status.ranks)


def disarm_unless(training: StoppedExit | None) -> None:
    """Cancel the exit if the script caught the stop and trains for another run, as in a sweep."""
    global armed
    if armed and armed is not training:
        earlier, armed = armed, None
        earlier.close()


def finish() -> bool:
    """Wait for the other ranks, if this one was stopped. Returns whether to exit with 86."""
    global armed
    stopped, armed = armed, None
    if stopped is None or stopped._pid != os.getpid():
        return False
    stopped.wait_for_peers()
    return not stopped.has_own_status


class _FinishWhenFreed:
    """Runs `finish` after all other exit handlers, as `atexit` frees its handlers' arguments."""

    def __del__(self) -> None:
        if finish():
            signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a peer may be a moment ahead of us
            _exit_after_python(STOPPED_STATUS)


def _exit_after_python(status: int) -> None:
    """Have C's `exit` change the status. `os._exit` here would lose what open files hold."""
    libc = ctypes.CDLL(None)
    at_exit = libc["__cxa_atexit"]
    at_exit(libc._exit, ctypes.c_void_p(status), None)
    at_exit(libc.fflush, None, None)  # the last to be added runs first
