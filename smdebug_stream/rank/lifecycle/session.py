"""A process's membership in a run: joining it, sending it events, and leaving with an exit event.

A session starts out WAITING, since the launcher may not have said yet which rank this is. Until it
joins, events are kept for later, and steps are not sent. `TRANSITIONS` lists the other states.

Invariants:

- `who` and `sender` are set together by `_join`, and unset together by `_leave`.
- Of a host's processes, at most one is JOINED as any rank of a role.
- A forked child never sends through its parent's sender, and never sends its parent's exit event.
"""

from __future__ import annotations

import contextlib
import enum
import functools
import os
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from ...events.catalog import TensorInfo
from ...events.failure import Failure
from ...job_log import log
from ...masking import masked
from ...protocol.link import LINK, Link
from ...protocol.messages import EventHead, Heartbeat, Identity, Outgoing
from ..crash import host_errors, process_file
from ..crash.exceptions import MAX_ERROR_LENGTH, describe
from ..step.block import NotRecordable
from ..step.step_counter import StepCounter
from ..transport.sender import Sender, event
from ..transport.uplink import OnCommand
from . import roles, startup
from .exit_handler import ExitHandler
from .heartbeat import HeartbeatSource
from .identity import RankLock, is_importing_parents_script, is_loader_worker, who_am_i
from .stopping import StoppedExit

MAX_EARLY_EVENTS = 1000
EVENTS_WITH_FREE_TEXT = ("note", "fault", "origin", "profile", "roll_back")
MAX_NOTES = 100
PERSISTENT_FAULTS = 200
"""After this many errors in one place, the summary says that values are missing throughout."""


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


class ErrorGuard:
    """A context manager that reports an error of ours, and keeps it from the script."""

    def __init__(self, session: Session, where: str) -> None:
        self._session = session
        self._where = where

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> bool:
        if not isinstance(error, Exception):
            return False
        self._session.fault(self._where, error)
        return True


class Session:
    """Joins the run as a rank, and sends events and heartbeats. `Recorder` adds the steps."""

    def __init__(self, link: Link) -> None:
        self.link = link
        self.capture = link.capture
        """What to record. The bus may replace it."""
        self.state = SessionState.WAITING
        self.active = True
        """Whether it is WAITING or JOINED. Every hook reads this first."""
        self.who: Identity | None = None
        """None until the process has joined the run."""
        self.may_have_copies = False
        """Whether another role may hold its model, and this rank is the one to compare with."""
        self.sender: Sender | None = None
        self.exit_handler: ExitHandler | None = None
        self.counter = StepCounter(on_new_optimizer=lambda: self.emit("new_optimizer", {}))
        self.heartbeat = HeartbeatSource()
        self.error_guard: Callable[[str], contextlib.AbstractContextManager[None]]
        self.error_guard = functools.cache(functools.partial(ErrorGuard, self))
        """Gives the `ErrorGuard` for a place, whose name completes "an error while ..."."""
        self.on_exception: list[Callable[[BaseException], Failure]] = []
        """Each adds what an adapter knows to an exception's evidence."""
        self._rank_lock = RankLock(link.spool)
        self._early_events: list[Outgoing] = []
        self._early_dropped = 0
        self._pid = os.getpid()
        self._has_left = False
        self._is_closing = False
        self._notes: set[str] = set()
        self._faults = Counter[str]()

    @property
    def step(self) -> int:
        """The training step that is under way, or comes next."""
        return self.counter.step

    @property
    def world(self) -> int:
        return (self.who or who_am_i()).world

    @property
    def is_inherited(self) -> bool:
        """Whether this session belongs to the process that forked this one."""
        return self._pid != os.getpid()

    # Events

    def emit(self, kind: str, data: dict[str, Any]) -> None:
        """Send an event, from any thread."""
        if kind in EVENTS_WITH_FREE_TEXT:
            data = masked(data)
        message = event(kind, data, self.counter.step)
        if sender := self.sender:
            sender.put(message)
        elif len(self._early_events) < MAX_EARLY_EVENTS:
            self._early_events.append(message)
        else:
            self._early_dropped += 1

    def note(self, text: str, kind: str = "unseen") -> None:
        """Add a sentence to the run's summary, once. By default it goes under "not seen"."""
        if text not in self._notes and len(self._notes) < MAX_NOTES:
            self._notes.add(text)
            self.emit("note", {"text": text, "about": kind})

    def fault(self, where: str, error: Exception) -> None:
        """Report an error of ours, once for each place. `where` completes "an error while ..."."""
        if isinstance(error, NotRecordable):
            self.note(str(error))
            return
        self._faults[where] += 1
        if self._faults[where] == 1:
            log.warning(
                "smdebug_stream: an error while %s; training goes on", where, exc_info=error
            )
            self.emit("fault", {"where": where, "error": masked(repr(error))[:MAX_ERROR_LENGTH]})
        if self._faults[where] == PERSISTENT_FAULTS:
            self.note(
                f"Errors while {where} went on and on, so some values are missing throughout."
            )

    # Joining and leaving

    def _may_join(self, has_trained: bool) -> bool:
        """Whether to join now. A helper process must not take the rank: see `identity.py`."""
        if self.state is SessionState.WAITING and is_loader_worker():
            self._transition("is a loader's worker")
        if self.state is not SessionState.WAITING or is_importing_parents_script():
            return False
        return has_trained or not self._rank_lock.may_be_helper()

    def _join(
        self, catalog: list[TensorInfo], status: Callable[[], Heartbeat], on_command: OnCommand
    ) -> Identity:
        role, actor = roles.role_and_class()
        who = replace(who_am_i(), role=role, actor=actor)
        self.may_have_copies = who.rank == 0 and roles.may_have_roles()
        if self._has_left:
            who = replace(who, started=time.time(), age=0)  # after the last attempt's end
        self.close_at_exit()
        if self._rank_lock.take_rank(who.rank, actor or role):
            self._transition("took the rank")
            if self.link.agent:
                thread = self.heartbeat.thread
                process_file.joined(self.link.spool, who.rank, who.incarnation, thread)
        else:
            self._transition("found the rank taken")
            self._report_conflict(who)
            who = replace(who, kind="side")
        self.who = who
        startup.stop()
        self.sender = Sender(self.link, who, catalog, status, on_command)
        early, self._early_events = self._early_events, []
        self.sender.put(*early)
        self.sender.count_dropped(self._early_dropped)
        self._early_dropped = 0
        self._prepare_stopped_exit()
        return who

    def _leave(self) -> None:
        """Leave this attempt. The process lives on, and may join the next as any rank."""
        who, sender = self.who, self.sender
        if who is None or sender is None or self.state is not SessionState.JOINED:
            return
        self._transition("left its attempt")
        self._has_left = True
        self.who = self.sender = None
        sender.close(event("exit", {"how": "restarted", "phase": self.heartbeat.phase}, self.step))
        process_file.left(who.incarnation, has_finished=True)
        self._rank_lock.release_rank()

    def close_at_exit(self) -> None:
        if self.exit_handler is None or self.is_inherited:
            self.exit_handler = ExitHandler(self, self._close_at_once)
            self._pid = os.getpid()

    def explain(self, error: BaseException) -> Failure:
        """Gather an exception's evidence, which refers to none of the script's objects."""
        failure = describe(error)
        for explain in self.on_exception:
            with self.error_guard("explaining an exception"):
                failure.update(explain(error))
        return failure

    def exit_event(self) -> EventHead:
        """The "exit" event: why the process ends, and in which phase of its step."""
        assert self.exit_handler
        reason: dict[str, Any] = {"phase": self.heartbeat.phase} | self.exit_handler.reason()
        if reason["how"] == "exception":
            with self.error_guard("explaining an exception"):
                reason |= host_errors.of_this_process(self.link.spool)
        when = reason.pop("at", time.time())
        return EventHead(kind="exit", time=when, step=self.counter.step, data=reason)

    def close(self) -> None:
        """End this process's part in the run. A subclass first sends what it still holds."""
        self._close_at_once()

    def _close_at_once(self) -> None:
        """Close, sending only what is queued: the script may be exiting from a stuck framework."""
        if self._begin_closing():
            self._disconnect()

    def _begin_closing(self) -> bool:
        """Returns False if another call has begun it, or it is the parent process's to close."""
        if self._is_closing or self.is_inherited:
            return False
        self._is_closing = True
        return True

    def _disconnect(self) -> None:
        self._transition("closed")
        if self.who and self.sender:
            last = self.exit_event()
            self.sender.close(Outgoing(last))
            process_file.left(self.who.incarnation, has_finished=last.data["how"] == "finished")
        if self.exit_handler:
            self.exit_handler.cancel()
        self._rank_lock.release()

    def after_fork(self) -> None:
        """In a forked child, close the parent's descriptors."""
        self._transition("is a forked child")
        if self.sender:
            self.sender.after_fork()
        if self.state is not SessionState.CLOSED:
            self._rank_lock.after_fork()

    def _prepare_stopped_exit(self) -> None:
        exit_handler, is_under_run = self.exit_handler, LINK in os.environ
        if exit_handler and not exit_handler.stopped_exit and self.active and not is_under_run:
            with contextlib.suppress(OSError):  # the sender has already warned about this disk
                exit_handler.stopped_exit = StoppedExit(self.link)

    def _transition(self, trigger: str) -> None:
        self.state = TRANSITIONS.get((self.state, trigger), self.state)
        self.active = self.state in (SessionState.WAITING, SessionState.JOINED)

    def _report_conflict(self, who: Identity) -> None:
        text = (
            f"two processes on {who.host} claim rank {who.rank}, so pid {who.pid} is not recorded."
            f" Give each job a run of its own, or set RANK and WORLD_SIZE, or {roles.ROLE}"
        )
        log.warning("smdebug_stream: %s", text)
        self.emit("fault", {"where": "joining", "error": text})
