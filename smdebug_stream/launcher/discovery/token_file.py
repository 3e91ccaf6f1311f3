"""Passes the bus's secret token to a job's other hosts, in a file that only this user can read."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

_OTHERS_MAY_USE = 0o077


def beside(out: str) -> Path | None:
    """The file's path next to a run. None for S3, where the run's readers could read it too."""
    if out.startswith("s3://"):
        return None
    run = Path(out)
    return run.parent / f".{run.name}.smdebug-stream.token"


def in_the_working_folder() -> Path:
    """A path for horovodrun's remote ranks, which it starts in the same working folder."""
    return Path.cwd() / f".smdebug-stream-{os.urandom(4).hex()}.token"


def write(path: Path, token: str) -> bool:
    """Return False if the file can't be written, or other users would be able to read it."""
    try:
        path.unlink(missing_ok=True)  # a host that was lost leaves its own behind
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
            if not os.fstat(file.fileno()).st_mode & _OTHERS_MAY_USE:
                file.write(token)
                return True
    except OSError:
        pass
    with contextlib.suppress(OSError):
        path.unlink()
    return False


def read(path: Path | None) -> str:
    """The token, or an empty string if this host can't read the file."""
    if path:
        with contextlib.suppress(OSError):
            os.listdir(path.parent)  # makes an NFS client forget that there was no such file
        with contextlib.suppress(OSError):
            return path.read_text()
    return ""


def remove(path: Path, token: str) -> None:
    """Delete the file, unless a later start of the job has put its own token there."""
    if read(path) == token:
        path.unlink(missing_ok=True)
