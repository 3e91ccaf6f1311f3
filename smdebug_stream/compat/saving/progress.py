"""Tracks the step counts and sent events of this process's savers, and outlives those savers.

A saver that continues an earlier one's run counts on from there. A trial in this process learns
here which run a hook's values go to, and how many events to wait for.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Container
from dataclasses import dataclass, field

from ...protocol.channel import ask
from ...protocol.link import Link, canonical_location
from ...protocol.messages import AskStatus
from ..modes import ModeKeys

NO_STEPS = dict.fromkeys(ModeKeys, -1)


@dataclass(eq=False, kw_only=True)
class SaverProgress:
    """One saver's run, step counts and number of events sent. It holds no tensors."""

    link: Link
    location: str
    """The run's location. If another process started the bus, it is empty until that is asked."""
    folders: set[str] = field(default_factory=set)
    """The `out_dir`s that the script gave the saver's hooks."""
    writer: str = field(default_factory=lambda: os.urandom(4).hex())
    """An id that marks the saver's events."""
    events_sent: int = 0
    is_overdue: bool = False
    """A trial has timed out waiting for the events. None waits again until they have come."""
    flush: Callable[[], None] | None = None
    """Sends a step that has ended, while the saver is open."""

    mode: ModeKeys = ModeKeys.GLOBAL
    mode_steps: dict[ModeKeys, int] = field(default_factory=NO_STEPS.copy)
    """The number of each mode's latest step."""
    steps_counted: int = 0
    """The training steps that earlier savers have put in `mode_steps`."""

    def add_folder(self, folder: str) -> None:
        """Note that a hook made for this folder saves through this saver."""
        self.folders.add(folder)
        _by_folder[folder] = self


_all: list[SaverProgress] = []
_by_folder: dict[str, SaverProgress] = {}
os.register_at_fork(after_in_child=_all.clear)


def for_saver(link: Link, location: str, resumes: bool) -> SaverProgress:
    """The progress for a new saver. If it resumes a run, that is the run's last saver's."""
    same_run = [each for each in _all if location and each.location == location]
    if resumes and same_run:
        return same_run[-1]
    for each in same_run:
        _all.remove(each)
    _all.append(SaverProgress(link=link, location=location))
    return _all[-1]


def run_of(folder: str) -> str:
    """The run that a hook made for this folder records in, which is usually the folder itself."""
    found = _by_folder.get(canonical_location(folder))
    if found is None:
        return folder
    if not found.location:
        welcome = ask(found.link, AskStatus())
        found.location = welcome.out if welcome else ""
    return folder if found.location in ("", canonical_location(folder)) else found.location


def writing_to(location: str, writers: Container[str]) -> list[SaverProgress]:
    """The savers that send to this run, by its location or by the writer ids seen in it."""
    return [each for each in _all if each.location == location or each.writer in writers]
