"""How much of the host's memory this process holds, and how much more it can get."""

from __future__ import annotations

import contextlib
import functools
import mmap
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

STATM = "/proc/self/statm"
OWN_GROUP = Path("/proc/self/cgroup")
GROUPS = Path("/sys/fs/cgroup")
STEPS_BETWEEN_LOOKS = 25
"""At what is left, which takes ten times as long to learn as what is held."""


class Memory:
    def __init__(self) -> None:
        self._readings = 0
        self._left: int | None = None

    def read(self) -> dict[str, int | None]:
        """Its fields of `Signals`."""
        held = None
        try:
            held = _held()
            if self._readings % STEPS_BETWEEN_LOOKS == 0:
                self._left = max(min([psutil.virtual_memory().available, *_left_in_groups()]), 0)
        except (OSError, ValueError):
            pass  # as in a sandbox with no /proc
        self._readings += 1
        return {"memory": held, "memory_left": self._left}


def _held() -> int:
    _, resident, of_files, *_ = os.pread(_statm_of(os.getpid()), 128, 0).split()
    return max(int(resident) - int(of_files), 0) * mmap.PAGESIZE


@functools.cache
def _statm_of(pid: int) -> int:
    """A descriptor, since opening costs more than reading. A forked child needs its own."""
    return os.open(STATM, os.O_RDONLY)


def _left_in_groups() -> Iterator[int]:
    """For each control group above us that has a limit, as Slurm and Kubernetes set. Version 2."""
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
