"""The private folder of a run's driver processes, which holds their logs and all of Ray's files.

Ray opens its own folders to every user, so they lie inside this one, which only we can enter. It is
locked for as long as `run` or a driver lives. One that a SIGKILL has left is removed by the next.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import shutil
import tempfile
from pathlib import Path

PARENT = Path("/tmp")
"""Not TMPDIR: Ray's sockets lie 70 characters deeper, and their paths may have only 107."""
PREFIX = "ss-ray-"
MARKER = "smdebug-stream"
"""The file that shows a folder to be ours. It is made once the folder is locked."""
LOGGED_BY_US = b"smdebug_stream: "
"""How each of the actors' warnings and errors begins."""


class DriverFolder:
    def __init__(self) -> None:
        for other in PARENT.glob(f"{PREFIX}*"):
            with contextlib.suppress(OSError):  # it is in use, or another user's
                _remove_if_abandoned(other)
        self.path = Path(tempfile.mkdtemp(prefix=PREFIX, dir=PARENT))
        self.for_ray = self.path / "ray"
        self.lock = os.open(self.path, os.O_RDONLY)
        """A descriptor, which each driver inherits."""
        fcntl.flock(self.lock, fcntl.LOCK_EX)
        (self.path / MARKER).touch()
        self._logs = self.path / "logs"
        self._logs.mkdir()
        self._drivers = 0

    def next_log(self) -> Path:
        self._drivers += 1
        return self._logs / f"driver-{self._drivers}.log"

    def has_logged_an_error(self) -> bool:
        for path in [*self._logs.iterdir(), *self.for_ray.glob("session_2*/logs/worker-*.err")]:
            with contextlib.suppress(OSError), path.open("rb") as lines:
                if any(line.startswith(LOGGED_BY_US) for line in lines):
                    return True
        return False

    def keep_logs(self, parent: Path) -> Path:
        """Move the drivers' and Ray's logs into a new folder of `parent`, and return that."""
        for logs in list(self.for_ray.glob("session_2*/logs")):
            logs.rename(self._logs / logs.parent.name)
        parent.mkdir(mode=0o700, exist_ok=True)
        kept = Path(tempfile.mkdtemp(prefix="logs-", dir=parent))
        for path in list(self._logs.iterdir()):
            shutil.move(path, kept)
        return kept

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
        os.close(self.lock)


def _remove_if_abandoned(folder: Path) -> None:
    lock = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        if os.fstat(lock).st_uid == os.getuid() and MARKER in os.listdir(lock):
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(folder)
    finally:
        os.close(lock)
