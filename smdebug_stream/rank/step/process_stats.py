"""Process-level figures that go with each step: memory, and time without a CPU."""

from __future__ import annotations

import contextlib
import functools
import mmap
import os
import threading
from collections.abc import Iterator
from pathlib import Path

import psutil

STATM = "/proc/self/statm"
OWN_GROUP = Path("/proc/self/cgroup")
GROUPS = Path("/sys/fs/cgroup")
MEMORY_LEFT_INTERVAL = 25
"""Steps between readings of free memory, which take ten times as long as those of used memory."""

SCHEDSTAT = "/proc/thread-self/schedstat"
SCHEDSTAT_BYTES = 128
NANOSECONDS = 1e9
MAX_SCHEDSTAT_THREADS = 8
"""TensorFlow ends its steps on any thread of a pool. The threads that have ended one are summed."""


class Memory:
    """Reads how much of the host's memory this process holds, and how much more it can get."""

    def __init__(self) -> None:
        self._readings = 0
        self._left: int | None = None

    def read(self) -> dict[str, int | None]:
        """Return the used and the free bytes, as fields of `Signals`."""
        used = None
        try:
            used = _resident_bytes()
            if self._readings % MEMORY_LEFT_INTERVAL == 0:
                self._left = memory_left()
        except (OSError, ValueError):
            pass  # as in a sandbox with no /proc
        self._readings += 1
        return {"memory": used, "memory_left": self._left}


def memory_left() -> int:
    """The bytes that the host, and this process's control groups, can still give."""
    return int(max(min([psutil.virtual_memory().available, *_left_in_cgroups()]), 0))


def _resident_bytes() -> int:
    _, resident, of_files, *_ = os.pread(_statm_of(os.getpid()), 128, 0).split()
    return max(int(resident) - int(of_files), 0) * mmap.PAGESIZE


@functools.cache
def _statm_of(pid: int) -> int:
    """Open the file once for each process, since opening costs more than reading."""
    return os.open(STATM, os.O_RDONLY)


def _left_in_cgroups() -> Iterator[int]:
    """Yield the free bytes of each enclosing cgroup (v2) with a limit, as Slurm may set."""
    for line in OWN_GROUP.read_text().splitlines():
        if not line.startswith("0::/"):
            continue
        own = Path(line.removeprefix("0::/"))
        for group in (own, *own.parents):
            with contextlib.suppress(OSError, ValueError):  # with no limit, the file says "max"
                limit = int((GROUPS / group / "memory.max").read_text())
                lines = (GROUPS / group / "memory.stat").read_text().splitlines()
                usage = dict(each.split() for each in lines)
                yield limit - int(usage.get("anon", 0)) - int(usage.get("shmem", 0))


class _ThreadCounter:
    """The run-queue wait of the thread that makes this object. Any thread may read it."""

    def __init__(self) -> None:
        self._file = open(SCHEDSTAT, "rb", buffering=0)
        self._last = self._read()

    def _read(self) -> int:
        return int(os.pread(self._file.fileno(), SCHEDSTAT_BYTES, 0).split()[1])

    def take(self) -> float:
        before = self._last
        self._last = self._read()
        return max(self._last - before, 0) / NANOSECONDS

    def __del__(self) -> None:
        with contextlib.suppress(AttributeError, OSError):
            self._file.close()


class Descheduling:
    """Measures how long the training thread was ready to run, but had no processor.

    Linux counts this for each thread, as the second number in its `schedstat`. Time in which the
    thread sleeps or waits for data doesn't count, and neither does time that a hypervisor takes.
    """

    def __init__(self) -> None:
        self._pid = os.getpid()
        self._threads: dict[int, _ThreadCounter] = {}
        self._available = True

    def take(self) -> float | None:
        """Seconds since the last call, or None if they aren't known."""
        if self._pid != os.getpid():  # the files of a forked process describe its parent
            self._pid = os.getpid()
            self._threads = {}
        known = []
        for thread, counter in list(self._threads.items()):
            try:
                known.append(counter.take())
            except (OSError, ValueError, IndexError):  # the thread has ended
                del self._threads[thread]
        own = threading.get_native_id()
        has_room = self._available and len(self._threads) < MAX_SCHEDSTAT_THREADS
        if has_room and own not in self._threads:
            try:
                self._threads[own] = _ThreadCounter()
            except (OSError, ValueError, IndexError):
                self._available = False
        return sum(known) if known else None
