"""A process's membership in a run, from before it joins until it sends its exit event.

A session starts out WAITING, since the launcher may not have said yet which rank this is. Events
are kept for later, and steps are not sent. `TRANSITIONS` has the rest.

Invariants:

- `who` and `sender` are set together by `join`, and unset together by `leave`.
- Of a host's processes, at most one is JOINED as any rank.
- A forked child never sends through its parent's sender, and never sends its parent's exit event.
"""

from __future__ import annotations

import contextlib
import enum
import os
import time
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from ...events.catalog import TensorInfo
from ...job_log import log
from ...masking import masked
from ...protocol.link import LINK, Link
from ...protocol.messages import EventHead, Heartbeat, Identity, Outgoing, RankCommand, Reply
from ..step.step_counter import StepCounter
from ..transport.sender import Sender, event
from .exit_handler import ExitHandler
from .identity import RankLock, is_importing_parents_script, is_loader_worker, who_am_i
from .stopping import StoppedExit

MAX_EARLY_EVENTS = 1000
EVENTS_WITH_FREE_TEXT = ("note", "fault", "origin", "profile")


class SessionState(enum.Enum):
    """Whether a process has yet to join the run, records for it, or is done."""

    WAITING = enum.auto()
    JOINED = enum.auto()
    SILENT = enum.auto()
    """Another process is the rank, and this one records nothing."""
    CLOSED = enum.auto()


TRANSITIONS = {
    (SessionState.WAITING, "took the rank"): SessionState.JOINED,
    (SessionState.WAITING, "found the rank taken"): SessionState.SILENT,
    (SessionState.WAITING, "is a loader's worker"): SessionState.SILENT,
    (SessionState.WAITING, "closed"): SessionState.CLOSED,
    (SessionState.JOINED, "is a forked child"): SessionState.SILENT,
    (SessionState.JOINED, "left its attempt"): SessionState.WAITING,
    (SessionState.JOINED, "closed"): SessionState.CLOSED,
    (SessionState.SILENT, "closed"): SessionState.CLOSED,
}
"""Anything else leaves the state as it is. A child that is forked while WAITING may yet join."""


class Session:
    """Joins the run as a rank, owns the sender meanwhile, and leaves with an exit event."""

    def __init__(
        self,
        link: Link,
        counter: StepCounter,
        close: Callable[[], None],
        close_at_once: Callable[[], None],
    ) -> None:
        """`close` closes the whole recorder at exit. `close_at_once` is for `os._exit`."""
        self.link = link
        self.capture = link.capture
        """What to record. The bus may replace it."""
        self.state = SessionState.WAITING
        self.active = True
        """Whether it is WAITING or JOINED. Every hook reads this first."""
        self.who: Identity | None = None
        self.sender: Sender | None = None
        self.exit_handler: ExitHandler | None = None
        self._counter = counter
        self._close = close
        self._close_at_once = close_at_once
        self._rank_lock = RankLock(link.spool)
        self._early_events: list[Outgoing] = []
        self._early_dropped = 0
        self._pid = os.getpid()
        self._has_left = False

    @property
    def is_inherited(self) -> bool:
        """Whether it belongs to the process that forked this one."""
        return self._pid != os.getpid()

    def emit(self, kind: str, data: dict[str, Any]) -> None:
        """Send an event, from any thread."""
        if kind in EVENTS_WITH_FREE_TEXT:
            data = masked(data)
        message = event(kind, data, self._counter.step)
        if sender := self.sender:
            sender.put(message)
        elif len(self._early_events) < MAX_EARLY_EVENTS:
            self._early_events.append(message)
        else:
            self._early_dropped += 1

    def may_join(self, has_trained: bool) -> bool:
        """Whether to join now. A helper process must not take the rank: see `identity.py`."""
        if self.state is SessionState.WAITING and is_loader_worker():
            self._transition("is a loader's worker")
        if self.state is not SessionState.WAITING or is_importing_parents_script():
            return False
        return has_trained or not self._rank_lock.may_be_helper()

    def join(
        self,
        catalog: list[TensorInfo],
        status: Callable[[], Heartbeat],
        on_command: Callable[[RankCommand], Reply | None],
    ) -> Identity:
        who = who_am_i()
        if self._has_left:
            who = replace(who, started=time.time(), age=0)  # after the last attempt's end
        self.close_at_exit()
        if self._rank_lock.take_rank(who.rank):
            self._transition("took the rank")
        else:
            self._transition("found the rank taken")
            self._report_conflict(who)
            who = replace(who, role="side")
        self.who = who
        self.sender = Sender(self.link, who, catalog, status, on_command)
        early, self._early_events = self._early_events, []
        self.sender.put(*early)
        self.sender.count_dropped(self._early_dropped)
        self._early_dropped = 0
        self._prepare_stopped_exit()
        return who

    def leave(self, phase: str) -> None:
        """Leave this attempt. The process lives on, and may join the next as any rank."""
        sender = self.sender
        if sender is None or self.state is not SessionState.JOINED:
            return
        self._transition("left its attempt")
        self._has_left = True
        self.who = self.sender = None
        sender.close(event("exit", {"how": "restarted", "phase": phase}, self._counter.step))
        self._rank_lock.release_rank()

    def close_at_exit(self) -> None:
        if self.exit_handler is None or self.is_inherited:
            self.exit_handler = ExitHandler(self._close, self._close_at_once)
            self._pid = os.getpid()

    def exit_event(self, phase: str) -> EventHead:
        """The "exit" event: why the process ends, and in which phase of its step."""
        assert self.exit_handler
        reason: dict[str, Any] = self.exit_handler.reason() | {"phase": phase}
        when = reason.pop("at", time.time())
        return EventHead(kind="exit", time=when, step=self._counter.step, data=reason)

    def close(self, phase: str) -> None:
        self._transition("closed")
        if self.sender:
            self.sender.close(Outgoing(self.exit_event(phase)))
        if self.exit_handler:
            self.exit_handler.cancel()
        self._rank_lock.release()

    def forget(self) -> None:
        """In a forked child, close the parent's descriptors."""
        self._transition("is a forked child")
        if self.sender:
            self.sender.forget()
        if self.state is not SessionState.CLOSED:
            self._rank_lock.forget()

    def _prepare_stopped_exit(self) -> None:
        exit_handler, is_under_run = self.exit_handler, LINK in os.environ
        if exit_handler and not exit_handler.stopped_exit and self.active and not is_under_run:
            with contextlib.suppress(OSError):  # the sender has told of a disk that can't be used
                exit_handler.stopped_exit = StoppedExit(self.link)

    def _transition(self, trigger: str) -> None:
        self.state = TRANSITIONS.get((self.state, trigger), self.state)
        self.active = self.state in (SessionState.WAITING, SessionState.JOINED)

    def _report_conflict(self, who: Identity) -> None:
        text = (
            f"two processes on {who.host} claim rank {who.rank}, so pid {who.pid} is not recorded."
            " Give each job a run of its own, or set RANK and WORLD_SIZE"
        )
        log.warning("smdebug_stream: %s", text)
        self.emit("fault", {"where": "joining", "error": text})
