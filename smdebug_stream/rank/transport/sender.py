"""The background thread that sends a process's frames to the bus, so that no caller waits.

Frames go from a queue into the `Outbox`, which numbers and keeps them, and out by the `Uplink`.
A frame that doesn't get into the outbox is counted in a "dropped" event.
"""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

from ...events.catalog import TensorInfo
from ...job_log import log
from ...masking import masked
from ...protocol.channel import wait_for
from ...protocol.link import Link
from ...protocol.messages import EventHead, Heartbeat, Identity, Outgoing
from .outbox import Outbox
from .spool import Spool
from .uplink import RETRY_SECONDS, OnCommand, Uplink, UplinkState

MAX_QUEUED = 20_000
MIN_READY_PAUSE, MAX_READY_PAUSE = 0.01, 0.05
"""A job that waits for a device is asked again after as long as it has waited, within these limits.

Each wake-up takes the GIL from the training thread. Blocking on the device instead would stop the
heartbeats, just when a collective hangs.
"""
_JOIN_MARGIN = 2.0
_REPORT_SECONDS = 10.0
"""How often drops are reported while the outbox is full, in case the process is killed."""

# Why frames were dropped
_NO_ROOM = "the bus was away and the spool was full"
_TOO_MANY = "they came faster than they could be sent"
_FAILED = "they could not be encoded"
_NOT_READY = "their values had not left the device when the process ended"


def event(kind: str, data: dict[str, Any], step: int | None = None) -> Outgoing:
    """An event that happens now."""
    return Outgoing(EventHead(kind=kind, step=step, data=data))


class _QueuedFrames(NamedTuple):
    """A job in the sender's queue: a function that builds frames, and a test of when it can."""

    ready: Callable[[], bool] | None
    build: Callable[[], Iterable[Outgoing]]
    frames: int = 1
    """How many frames to count as dropped, if the job is dropped before it runs."""
    queued_at: float = 0.0


class Sender:
    """A bounded queue of frames, and the thread that delivers them to the bus.

    `status` (for heartbeats) and `on_command` are called on that thread.
    """

    def __init__(
        self,
        link: Link,
        who: Identity,
        catalog: list[TensorInfo] | None = None,
        status: Callable[[], Heartbeat] = Heartbeat,
        on_command: OnCommand = lambda command: None,
    ) -> None:
        self._link = link
        self._spool = _open_spool(link, who)
        self._outbox = Outbox(self._spool, [] if catalog is None else catalog)
        self._uplink = Uplink(link, who, self._outbox, status, on_command, self._wake)
        self.reply = self._uplink.reply
        self._jobs: deque[_QueuedFrames] = deque()
        self._flushes: list[threading.Event] = []
        """Those that wait for frames which are in the outbox by now."""
        self._close_by: float | None = None
        self._final_frames: list[Outgoing] = []
        self._dropped = dict.fromkeys((_NO_ROOM, _TOO_MANY, _FAILED, _NOT_READY), 0)
        self._dropped_reported = self._dropped.copy()
        self._reported_at = time.monotonic()
        self._has_failed = False
        self._wake_read, self._wake_write = os.pipe()
        os.set_blocking(self._wake_read, False)
        os.set_blocking(self._wake_write, False)
        self._thread = threading.Thread(target=self._run, name="smdebug-stream-sender", daemon=True)
        self._thread.start()

    def put(self, *frames: Outgoing) -> None:
        self._queue(_QueuedFrames(None, lambda: frames, len(frames)))

    def put_later(
        self, build: Callable[[], Iterable[Outgoing]], ready: Callable[[], bool] | None = None
    ) -> None:
        """Have the sender's thread call `build`, in its turn and once `ready()` is true."""
        self._queue(_QueuedFrames(ready, build, queued_at=time.monotonic()))

    def flush(self, timeout: float) -> None:
        """Wait, at most so long, until what is queued has gone to the socket or the spool."""
        done = threading.Event()

        def mark() -> list[Outgoing]:
            self._flushes.append(done)
            return []

        self._queue(_QueuedFrames(None, mark, frames=0))
        done.wait(timeout)

    def close(self, *final_frames: Outgoing, timeout: float = 5.0) -> None:
        """Hand what is left to this host's agent or, if there is none, wait a while for the bus."""
        if self._close_by is None:
            self._final_frames = list(final_frames)
            self._close_by = time.monotonic() + timeout
            self._wake()
            self._thread.join(timeout + _JOIN_MARGIN)

    def count_dropped(self, frames: int) -> None:
        """Report frames that found no room before there was a sender."""
        self._dropped[_TOO_MANY] += frames

    def after_fork(self) -> None:
        """In a forked child, close the parent's descriptors."""
        self._close_by = 0.0
        self._release()

    def _queue(self, job: _QueuedFrames) -> None:
        if len(self._jobs) >= MAX_QUEUED:
            self._dropped[_TOO_MANY] += job.frames
        elif self._close_by is None:
            self._jobs.append(job)
            self._wake()

    def _wake(self) -> None:
        try:
            os.write(self._wake_write, b".")
        except OSError:  # the pipe is full, so the thread will wake anyway, or it has closed
            pass

    def _run(self) -> None:
        done = False
        while not done:
            try:
                done = self._poll(time.monotonic())
            except Exception as error:
                self._report_failure(error)
                self._uplink.disconnect()
                done = self._close_by is not None
                time.sleep(0.05)
        self._spool_unsent()
        self._release()

    def _poll(self, now: float) -> bool:
        """Do all that can be done now, and wait for more. Returns whether the thread may end."""
        with contextlib.suppress(BlockingIOError):
            os.read(self._wake_read, 65536)
        close_by = self._close_by  # read once, or the final frames could be skipped
        self._take_jobs(now)
        if close_by is not None and (not self._jobs or now > close_by):
            while self._jobs:
                self._dropped[_NOT_READY] += self._jobs.popleft().frames
            self._report_dropped(now)
            while self._final_frames:
                self._add(self._final_frames.pop(0), now)
        if not self._outbox.full or now > self._reported_at + _REPORT_SECONDS:
            self._report_dropped(now)

        if self._uplink.state is UplinkState.DOWN and not self._waits_for_an_earlier_attempt():
            self._uplink.start_connecting(now)
        self._uplink.serve(now)
        if self._uplink.state is not UplinkState.UP or self._outbox.overdue(now):
            self._outbox.spill()
        while self._flushes:
            self._flushes.pop().set()

        if close_by is not None and (now > close_by or self._may_exit()):
            return True
        readable, writable = self._uplink.descriptors()
        wait_for([self._wake_read, *readable], writable, self._pause(now))
        return False

    def _pause(self, now: float) -> float:
        """How long to sleep, unless a new job or the socket wakes the thread."""
        if not self._jobs:
            return RETRY_SECONDS
        return min(max(now - self._jobs[0].queued_at, MIN_READY_PAUSE), MAX_READY_PAUSE)

    def _waits_for_an_earlier_attempt(self) -> bool:
        """Whether the host's agent has yet to send an earlier attempt's spools.

        They must go first, since the bus numbers attempts in the order in which they reach it.
        """
        if not self._link.agent or self._spool is None:
            return False
        return any(path.exists() for path in self._spool.after)

    def _may_exit(self) -> bool:
        """Whether waiting longer would deliver nothing that would otherwise be lost."""
        if self._jobs:
            return False
        agent_will_send = self._link.agent and self._spool is not None
        return (
            agent_will_send or self._outbox.delivered or self._uplink.state is UplinkState.REFUSED
        )

    def _take_jobs(self, now: float) -> None:
        for _ in range(len(self._jobs)):
            job = self._jobs.popleft()
            try:
                if job.ready and not job.ready():
                    self._jobs.appendleft(job)
                    return
                is_full = self._outbox.full  # asked once, so that no tensor is sent in part
                for frame in job.build():
                    if is_full:
                        self._drop_as_full()
                    else:
                        self._add(frame, now)
            except Exception as error:
                self._dropped[_FAILED] += job.frames
                self._report_failure(error)

    def _add(self, frame: Outgoing, now: float) -> None:
        try:
            self._outbox.add(frame, now)
        except Exception as error:
            self._dropped[_FAILED] += 1
            self._report_failure(error)

    def _drop_as_full(self) -> None:
        if not self._dropped[_NO_ROOM]:
            log.warning(
                "smdebug_stream: the bus is away and the spool is full, so frames are being dropped"
            )
        self._dropped[_NO_ROOM] += 1

    def _report_dropped(self, now: float) -> None:
        if self._dropped == self._dropped_reported:
            return
        self._reported_at = now
        for why, count in self._dropped.items():
            if unreported := count - self._dropped_reported[why]:
                self._dropped_reported[why] = count
                self._outbox.add(event("dropped", {"frames": unreported, "why": why}), now)

    def _report_failure(self, error: Exception) -> None:
        if not self._has_failed:
            self._has_failed = True
            log.warning("smdebug_stream: an error while sending; training goes on", exc_info=error)
            fault = event("fault", {"where": "sending", "error": masked(repr(error))})
            self._outbox.add(fault, time.monotonic())

    def _spool_unsent(self) -> None:
        """Spool what the bus lacks. With no agent to send it on, tell the user where it is."""
        if not self._outbox.spill():
            log.warning("smdebug_stream: the last frames reached neither the bus nor the disk")
        elif self._spool is None or self._link.agent:
            return
        elif self._outbox.delivered:
            self._spool.path.unlink(missing_ok=True)
        else:
            log.warning(
                "smdebug_stream: unsent frames remain: smdebug-stream import %s --out RUN",
                self._link.spool,
            )

    def _release(self) -> None:
        pipe = self._wake_read, self._wake_write
        self._wake_read = self._wake_write = -1
        if pipe[0] < 0:
            return
        self._uplink.release()
        for descriptor in pipe:
            os.close(descriptor)
        if self._spool:
            self._spool.close()


def _open_spool(link: Link, who: Identity) -> Spool | None:
    try:
        return Spool(Path(link.spool), who)
    except OSError as error:
        message = "smdebug_stream: can't spool to %s (%s), so frames wait in memory only"
        log.warning(message, link.spool, error)
        return None
