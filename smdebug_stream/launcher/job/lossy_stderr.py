"""A replacement for `sys.stderr` in `run` that may drop text, but never fails or blocks.

With Python's own, a full disk or a closed terminal turns the exit status into 120, a pipe that
nobody reads blocks for good, and a background write can get the job's whole group stopped.
"""

from __future__ import annotations

import atexit
import contextlib
import io
import os
import queue
import signal
import sys
import threading
from typing import Any

MAX_WAITING = 10_000
FLUSH_SECONDS = 2.0


class _LossyWriter(io.RawIOBase):
    """Queues writes for a background thread, and drops them when the queue is full."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._waiting: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._write_all, name="stderr", daemon=True)
        self._thread.start()

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._descriptor

    def isatty(self) -> bool:
        return os.isatty(self._descriptor)

    def write(self, data: bytes) -> int:  # type: ignore[override]
        if self._waiting.qsize() < MAX_WAITING:
            self._waiting.put(bytes(data))
        return len(data)

    def finish(self) -> None:
        self._waiting.put(None)
        self._thread.join(FLUSH_SECONDS)

    def _write_all(self) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTTOU])
        while (data := self._waiting.get()) is not None:
            with contextlib.suppress(OSError):
                while data:
                    data = data[os.write(self._descriptor, data) :]


def install() -> None:
    if sys.stderr is None:  # it was closed before we started
        descriptor, encoding = os.open(os.devnull, os.O_WRONLY), "utf-8"
    else:
        descriptor, encoding = sys.stderr.fileno(), sys.stderr.encoding
    raw: Any = _LossyWriter(descriptor)
    sys.stderr = io.TextIOWrapper(raw, encoding, "backslashreplace", write_through=True)
    atexit.register(flush)


def flush() -> None:
    """Give what is waiting a moment to be written. Nothing is written afterwards."""
    if isinstance(raw := sys.stderr.buffer, _LossyWriter):
        raw.finish()
