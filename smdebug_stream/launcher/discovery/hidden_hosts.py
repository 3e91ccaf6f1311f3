"""Notices that a job has several hosts when only a script knows, as in `run -- bash train.sh`.

Such a `run` serves alone, on loopback, and looks at the processes that its job starts. If one of
them is a launcher for several hosts, the bus is opened to them, and any other host's `run` that
comes for the same --out is taken for one. That ends with the first rank, since ranks begin to train
only when all hosts have met. `Claim.unnamed_tasks` tells the others how things stand.
"""

from __future__ import annotations

import contextlib
import threading
import time
from collections import defaultdict
from collections.abc import Callable

import psutil

from ...errors import Error
from ...store.write.lease import Lease
from . import placement
from .placement import TaskPlacement

LOOK_SECONDS = 1.0
LONGEST_LOOK_SECONDS = 600.0
MAX_PROCESSES = 100


class HiddenHosts:
    def __init__(
        self,
        lease: Lease,
        has_ranks: Callable[[], bool],
        on_found: Callable[[TaskPlacement], None],
    ) -> None:
        self._lease = lease
        self._has_ranks = has_ranks
        self._on_found = on_found
        self._over = threading.Event()
        self._acting = threading.Lock()
        threading.Thread(target=self._look, name="hidden hosts", daemon=True).start()

    def stop(self) -> None:
        with self._acting:
            self._over.set()

    def _look(self) -> None:
        deadline = time.monotonic() + LONGEST_LOOK_SECONDS
        last: TaskPlacement | None = None
        is_open = False
        while not self._over.wait(LOOK_SECONDS) and not self._has_ranks():
            if is_open:
                continue
            if time.monotonic() > deadline:
                break
            found = _incomplete_launch()
            if found and found == last:  # a script may start all of a launch, one after another
                is_open = True
                self._open(found)
            last = found
        self._lease.announce(unnamed_tasks="none")

    def _open(self, found: TaskPlacement) -> None:
        with self._acting:
            if not self._over.is_set():
                self._lease.announce(unnamed_tasks="awaited")
                self._on_found(found)


def _incomplete_launch() -> TaskPlacement | None:
    """One of several hosts, of which the job's own processes are not all the tasks."""
    by_launch: dict[str, dict[int | None, TaskPlacement]] = defaultdict(dict)
    for process in psutil.Process().children(recursive=True)[:MAX_PROCESSES]:
        with contextlib.suppress(psutil.Error, Error):
            found = placement.find(process.cmdline(), process.environ())
            if found.several_hosts and not found.one_log:  # mpirun starts the others by itself
                by_launch[found.launch.id][found.launch.task] = found
    for tasks in by_launch.values():
        first = next(iter(tasks.values()))
        if len(tasks) < first.tasks:
            return first
    return None
