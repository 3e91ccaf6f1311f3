"""Decides which process of a host is the rank, by files in the host's spool folder.

Helpers (a data loader's workers, a pool, a script that evaluates checkpoints) inherit the rank's
variables, often run the top of its script again, and may call a model before the rank itself does.
So they look just like the rank, but for this: they descend from another process that records, and
they end no training step.
"""

from __future__ import annotations

import contextlib
import functools
import multiprocessing
import os
import sys
from pathlib import Path

import psutil

from ...protocol.link import try_lock
from . import identity


def is_loader_worker() -> bool:
    data = sys.modules.get("torch.utils.data")
    return data is not None and data.get_worker_info() is not None


def is_importing_parents_script() -> bool:
    """A spawned process does that first, before it knows what it is for."""
    return getattr(multiprocessing.current_process(), "_inheriting", False)


class RankLock:
    def __init__(self, spool: str) -> None:
        self._folder = Path(spool)
        self._rank_lock: int | None = None
        self._library_is_inherited = False
        with contextlib.suppress(OSError):
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._mark_of(os.getpid()).touch(mode=0o600)

    def may_be_helper(self) -> bool:
        """Whether only a training step can show that this process is a rank."""
        has_joined_a_group = identity.from_libraries() is not None
        if has_joined_a_group and not self._library_is_inherited:
            return False
        return any(os.path.exists(self._mark_of(pid)) for pid in _ancestors(os.getpid()))

    def take_rank(self, rank: int) -> bool:
        """False if another process of this host has it."""
        try:
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            path = self._folder / f"claim-{rank}"
            self._rank_lock = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
            return try_lock(self._rank_lock)
        except OSError:
            return True

    def release(self) -> None:
        self.release_rank()
        with contextlib.suppress(OSError):
            self._mark_of(os.getpid()).unlink()

    def forget(self) -> None:
        """In a forked child."""
        if self._rank_lock is None:
            self._library_is_inherited = identity.from_libraries() is not None
        self.release_rank()

    def release_rank(self) -> None:
        lock, self._rank_lock = self._rank_lock, None
        if lock is not None:
            os.close(lock)

    def _mark_of(self, pid: int) -> Path:
        """The file that says that this process has a recorder."""
        return self._folder / f"recorder-{pid}"


@functools.cache
def _ancestors(pid: int) -> list[int]:
    try:
        return [parent.pid for parent in psutil.Process(pid).parents()]
    except psutil.Error:
        return [os.getppid()]
