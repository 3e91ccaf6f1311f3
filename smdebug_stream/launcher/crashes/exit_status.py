"""Asks Linux for the exit status of a process that is not our child.

Until its parent has reaped it, /proc has the status. Afterwards a pidfd has, since Linux 6.15. On
an older kernel the status is lost if the parent is quicker than we are, which a shell can be.
Launchers such as torchrun look only now and then.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import struct
from pathlib import Path

PIDFD_INFO = struct.Struct("Q52xi")
"""Of the kernel's `struct pidfd_info`, the mask and the exit code."""
PIDFD_GET_INFO = 0xC040FF0B
PIDFD_INFO_EXIT = 1 << 3
PF_EXITING = 4
FLAGS_FIELD, EXIT_CODE_FIELD = 6, 49
"""In /proc/PID/stat, counted from the field after the name."""


class ExitStatus:
    """A handle on a living process, which gives its status once it has begun to exit."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._pidfd: int | None = None
        with contextlib.suppress(OSError, AttributeError):
            self._pidfd = os.pidfd_open(pid)

    def read(self) -> int | None:
        """The status, which is negative for a signal. None if it is unknown, or not yet set."""
        code = self._before_reaping()
        if code is None:
            code = self._after_reaping()
        return None if code is None else os.waitstatus_to_exitcode(code)

    def close(self) -> None:
        if self._pidfd is not None:
            os.close(self._pidfd)

    def _before_reaping(self) -> int | None:
        with contextlib.suppress(OSError, IndexError):
            fields = Path(f"/proc/{self._pid}/stat").read_bytes().rpartition(b")")[2].split()
            if int(fields[FLAGS_FIELD]) & PF_EXITING:
                return int(fields[EXIT_CODE_FIELD])
        return None

    def _after_reaping(self) -> int | None:
        if self._pidfd is not None:
            with contextlib.suppress(OSError):
                request = PIDFD_INFO.pack(PIDFD_INFO_EXIT, 0)
                mask, code = PIDFD_INFO.unpack(fcntl.ioctl(self._pidfd, PIDFD_GET_INFO, request))
                if mask & PIDFD_INFO_EXIT:
                    return int(code)
        return None
