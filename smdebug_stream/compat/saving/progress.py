"""Tracks the step counts and sent events of this process's savers, and outlives those savers.

A saver that continues an earlier one's run counts on from there. A trial in this process learns
here which run a hook's values go to, and how many events to wait for.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Container
from dataclasses import dataclass, field
from typing import Protocol

from ...protocol.channel import ask
from ...protocol.link import Link, canonical
from ...protocol.messages import AskStatus
from ..modes import ModeKeys


def no_steps() -> dict[ModeKeys, int]:
    return dict.fromkeys(ModeKeys, -1)


@dataclass(eq=False, kw_only=True)
class SaverProgress:
    """One saver's run, step counts and number of events sent. It holds no tensors."""

    link: Link
    location: str
    """The run's location. If another process started the bus, it is empty until that is asked."""
    folders: set[str] = field(default_factory=set)
    """Those that the script gave its hooks."""
    writer: str = field(default_factory=lambda: os.urandom(4).hex())
    """Marks the saver's events."""
    events_sent: int = 0
    is_overdue: bool = False
    """A trial has timed out waiting for the events. None waits again until they have come."""
    flush: Callable[[], None] | None = None
    """Sends a step that has ended, while the saver is open."""

    mode: ModeKeys = ModeKeys.GLOBAL
    mode_steps: dict[ModeKeys, int] = field(default_factory=no_steps)
    """The number of each mode's latest step."""
    steps_counted: int = 0
    """The training steps that earlier savers have put in `mode_steps`."""


class _SessionLike(Protocol):
    """The part of a recorder's session that is needed here."""

    link: Link


class _RecorderLike(Protocol):
    """What is needed of a recorder, which a process that only reads never imports."""

    location: str
    goes_on: bool

    @property
    def session(self) -> _SessionLike: ...


_all: list[SaverProgress] = []
_by_folder: dict[str, SaverProgress] = {}
os.register_at_fork(after_in_child=_all.clear)


def of(recorder: _RecorderLike) -> SaverProgress:
    """The progress for a new saver: that of the run's last one if the recorder continues it."""
    same_run = [each for each in _all if recorder.location and each.location == recorder.location]
    if recorder.goes_on and same_run:
        return same_run[-1]
    for each in same_run:
        _all.remove(each)
    _all.append(SaverProgress(link=recorder.session.link, location=recorder.location))
    return _all[-1]


def name(progress: SaverProgress, folder: str) -> None:
    """Note that a hook made for this folder saves through this saver."""
    progress.folders.add(folder)
    _by_folder[folder] = progress


def run_of(folder: str) -> str:
    """The run that a hook made for this folder records in, which is usually the folder itself."""
    found = _by_folder.get(canonical(folder))
    if found is None:
        return folder
    if not found.location:
        welcome = ask(found.link, AskStatus())
        found.location = welcome.out if welcome else ""
    return folder if found.location in ("", canonical(folder)) else found.location


def writing_to(location: str, writers: Container[str]) -> list[SaverProgress]:
    """The savers that send to this run, by its location or by the writer ids seen in it."""
    return [each for each in _all if each.location == location or each.writer in writers]
