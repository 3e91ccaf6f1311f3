"""Lets a rank that is a Ray actor count as finished, though Ray kills it without exit handlers.

Ray kills an actor that is no longer needed. So whenever the task or the thread that trains has
ended, the rank writes its exit event to a file. If the process then dies, its host's agent sends
that file to the bus. An actor that dies while it trains has no such file, and counts as lost.
On a host with no agent, the rank tells the bus instead.
"""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Callable
from pathlib import Path

from ...protocol.messages import Identity, Reply
from .. import patching
from .session import Session, SessionState

_actors: set[RayActorExit] = set()


def exit_event_file(spools: str, who: Identity) -> Path:
    return Path(spools, f"{who.incarnation}.goodbye")


class RayActorExit:
    """Writes a recorder's exit event to disk as a Ray task ends, and removes it as work resumes."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._heartbeat = session.heartbeat
        self._file: Path | None = None
        _actors.add(self)
        _call_on("ray.task_start", RayActorExit.task_starts)
        _call_on("ray.task_end", RayActorExit.task_ends)
        _call_on("ray.task_error", RayActorExit.task_fails)

    def task_starts(self) -> None:
        if self._heartbeat.thread == threading.get_ident():
            if self._heartbeat.between_tasks:  # its wait for this task is no hang
                self._heartbeat.progress()
            self.remove_exit_event()

    def task_ends(self) -> None:
        """Write the event, unless another thread is training, as under Ray Train."""
        other_threads = sys._current_frames().keys() - {threading.get_ident()}
        if self._heartbeat.thread not in other_threads:
            self._write_exit_event()

    def task_fails(self) -> None:
        error, exit_handler = sys.exc_info()[1], self._session.exit_handler
        if error and exit_handler and self._heartbeat.thread == threading.get_ident():
            exit_handler.raised(error)
            self._write_exit_event()

    def remove_exit_event(self) -> None:
        if self._heartbeat.between_tasks:
            self._set_between_tasks(False)
        file, self._file = self._file, None
        if file:
            file.unlink(missing_ok=True)

    def close(self) -> None:
        _actors.discard(self)
        self.remove_exit_event()

    def _set_between_tasks(self, is_between: bool) -> None:
        session = self._session
        self._heartbeat.between_tasks = is_between
        if session.sender and session.exit_handler and not session.link.agent:
            has_finished = is_between and session.exit_handler.reason()["how"] == "finished"
            session.sender.reply(Reply(may_be_killed=has_finished))

    def _write_exit_event(self) -> None:
        session = self._session
        self._set_between_tasks(True)
        if session.who and session.state is SessionState.JOINED and session.link.agent:
            self._file = exit_event_file(session.link.spool, session.who)
            draft = self._file.with_suffix(".draft")
            draft.write_bytes(session.exit_event().encode())
            draft.replace(self._file)


def _call_on(row: str, handler: Callable[[RayActorExit], None]) -> None:
    def call_each(*_: object) -> None:
        for actor in list(_actors):
            with contextlib.suppress(Exception):
                handler(actor)

    patching.call_before(row, call_each)
