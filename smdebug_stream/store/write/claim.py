"""Claim files, which say which host writes a run.

A host that begins or continues a run creates the next numbered file in `claims/`. It is created
exclusively, so of all the hosts that want a number, one gets it. Only that host writes it
afterwards. None is ever deleted, so a number is never given twice.
"""

from __future__ import annotations

import re
from typing import Literal

from msgspec import Struct

from ..files import layout
from ..files.storage import Storage
from ..log_format import from_builtins, to_builtins

_NAME = re.compile(r"(\d{6,})\.json")


class Launch(Struct, frozen=True, kw_only=True):
    """One start of a job, as one of its *tasks* knows it. A task is one copy of `run`."""

    id: str = ""
    """The same for all its tasks. Empty if there is only one."""
    is_unique: bool = False
    """Whether no other launch, before or after, has this id."""
    task: int | None = None
    """This task's number, if the tasks have any."""
    job: str = ""
    """The scheduler's name for the job, which it keeps when it is started again."""
    restarts: int = 0
    """How often the job has been restarted, where the scheduler counts that."""
    is_retried: bool = False
    """Whether it may be started again, uncounted, after a launch that did not succeed."""


class Claim(Struct, frozen=True, kw_only=True):
    """A claim file: who holds the run's lease, and how the job's other tasks reach its bus."""

    number: int
    holder: str = ""
    """The lease's random id. Empty if the file is just being made, or is damaged."""
    host: str = ""
    pid: int = 0
    launch: Launch = Launch()
    state: Literal["held", "left", "succeeded"] = "held"
    renewals: int = 0

    addresses: tuple[str, ...] = ()
    """Where other hosts may reach the bus."""
    has_token_file: bool = False
    unnamed_tasks: Literal["none", "maybe", "awaited"] = "none"
    """Whether the job has tasks that no launch id tells apart. `launcher.discovery` sets it."""

    @property
    def name(self) -> str:
        return f"{layout.CLAIMS}/{self.number:06}.json"

    def encode(self) -> bytes:
        return layout.encode_json(to_builtins(self))

    def is_by_another_task_of(self, launch: Launch) -> bool:
        is_this_task = launch.task is not None and launch.task == self.launch.task
        return bool(launch.id) and launch.id == self.launch.id and not is_this_task

    def is_of_an_earlier_start_of(self, launch: Launch) -> bool:
        if not launch.job or launch.job != self.launch.job:
            return False
        if launch.restarts != self.launch.restarts:
            return launch.restarts > self.launch.restarts
        return launch.is_retried and self.state != "succeeded"


def latest(storage: Storage) -> Claim | None:
    matches = filter(None, map(_NAME.fullmatch, storage.names(layout.CLAIMS)))
    number = max((int(match[1]) for match in matches), default=None)
    return None if number is None else read(storage, number)


def read(storage: Storage, number: int) -> Claim:
    unreadable = Claim(number=number)
    try:
        content = layout.read_json(storage, unreadable.name) or {}
        claim: Claim = from_builtins(content | {"number": number}, Claim)
    except ValueError:
        return unreadable
    return claim
