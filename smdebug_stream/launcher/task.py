"""One copy of `run`: it serves the job's bus, or is a *guest* of the task that does."""

from __future__ import annotations

import os
import re
import time

from ..errors import Error
from ..protocol.link import TOKEN
from ..rules.config import Config
from ..store.write.lease import Lease
from ..views import console
from . import follower, serving
from .discovery import placement
from .discovery.placement import TaskPlacement
from .host import lease_for
from .job import lossy_stderr

HEAD_START_SECONDS = 3.0
"""Task 0 serves unless it is this late. Its log is the one that people read, and it ends last."""
MAX_DEFAULT_FOLDERS = 10_000


def run(
    command: list[str],
    out: str | None,
    config: Config,
    *,
    resume: bool,
    ray_address: str | None,
    verbose: bool,
) -> int:
    lossy_stderr.install()
    place = placement.find(command, os.environ)
    if out or place.tasks == 1:
        lease = lease_for(out or default_out())
        serves = _take(lease, place, resume)
    else:
        lease, serves = _take_a_default_folder(place)
    if serves:
        return serving.run(command, config, lease, place, ray_address, verbose)
    return follower.of_another_task(command, config.capture, lease, place)


def default_out() -> str:
    stem = time.strftime("runs/%Y%m%d-%H%M%S")
    return stem if not os.path.exists(stem) else f"{stem}-{os.getpid()}"


def _take(lease: Lease, place: TaskPlacement, resume: bool) -> bool:
    lease.may_have_unnamed_tasks = place.is_alone
    wait: float | None = HEAD_START_SECONDS
    if place.launch.task in (0, None):
        wait = 0.0
    elif place.first_host and os.environ.get(TOKEN):
        wait = None  # task 0 can be reached even if --out is not shared
    return lease.take(resume, place.launch, wait=wait, say=console.say)


def _take_a_default_folder(place: TaskPlacement) -> tuple[Lease, bool]:
    """Hosts' clocks differ, so it has the job's name, and the first number that it may have."""
    name = re.sub(r"[^A-Za-z0-9]+", "-", place.launch.job or "job")
    for number in range(1, MAX_DEFAULT_FOLDERS):
        lease = lease_for(f"runs/{name}-{number}")
        try:
            return lease, _take(lease, place, resume=False)
        except Error:
            if not os.path.isdir(lease.storage.location):
                raise
    raise Error(f"runs/ holds too many runs of {name}; give --out")
