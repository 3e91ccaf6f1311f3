"""How long the training thread was ready to run and had no processor.

Linux counts this for each thread, as the second number in its `schedstat`. Time in which it sleeps
or waits for data doesn't count, and neither does time that a hypervisor takes.
"""

from __future__ import annotations

import contextlib
import os
import threading

SCHEDSTAT = "/proc/thread-self/schedstat"
MAX_BYTES = 128
NANOSECONDS = 1e9
MAX_THREADS = 8
"""TensorFlow ends its steps on any thread of a pool. Those that have ended one are added up."""


class _ThreadCounter:
    """Of the thread that makes it. Any thread may read it."""

    def __init__(self) -> None:
        self._file = open(SCHEDSTAT, "rb", buffering=0)
        self._last = self._read()

    def _read(self) -> int:
        return int(os.pread(self._file.fileno(), MAX_BYTES, 0).split()[1])

    def take(self) -> float:
        before = self._last
        self._last = self._read()
        return max(self._last - before, 0) / NANOSECONDS

    def __del__(self) -> None:
        with contextlib.suppress(AttributeError, OSError):
            self._file.close()


class Descheduling:
    def __init__(self) -> None:
        self._pid = os.getpid()
        self._threads: dict[int, _ThreadCounter] = {}
        self._available = os.path.exists(SCHEDSTAT)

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
        self._watch_this_thread()
        return sum(known) if known else None

    def _watch_this_thread(self) -> None:
        thread = threading.get_native_id()
        if not self._available or thread in self._threads or len(self._threads) >= MAX_THREADS:
            return
        try:
            self._threads[thread] = _ThreadCounter()
        except (OSError, ValueError, IndexError):
            self._available = False
