"""Hands the token to the job's other hosts, in a file beside the run that only this user reads."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

_OTHERS_MAY_USE = 0o077


def beside(out: str) -> Path | None:
    """None for a run in S3, where whoever may read the run could read the file."""
    if out.startswith("s3://"):
        return None
    run = Path(out)
    return run.parent / f".{run.name}.smdebug-stream.token"


def in_the_working_folder() -> Path:
    """For the ranks that `horovodrun` starts elsewhere, which it takes to the same folder."""
    return Path.cwd() / f".smdebug-stream-{os.urandom(4).hex()}.token"


def write(path: Path, token: str) -> bool:
    """False if it can't be written, or its file system would let other users read it."""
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
    """Empty if this host can't."""
    if path:
        with contextlib.suppress(OSError):
            os.listdir(path.parent)  # makes an NFS client forget that there was no such file
        with contextlib.suppress(OSError):
            return path.read_text()
    return ""


def remove(path: Path, token: str) -> None:
    """Unless a later start of the job has put its own there."""
    if read(path) == token:
        path.unlink(missing_ok=True)
