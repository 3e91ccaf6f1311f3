"""Finds the file that a failed write was meant for, and the room that its file system has left.

Few such errors name their file: `write` and `torch.save` don't. So it is looked for among the local
variables of the traceback's frames, the innermost first.
"""

from __future__ import annotations

import contextlib
import io
import os
import re
import time
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any

from ...events.failure import DiskSpace, Failure, RaisedError
from ...masking import masked
from .chain import exceptions_of, frames_of

SHARED_MEMORY = "/dev/shm"
FULL_BYTES = 1 << 20
"""A file system with less room than this counts as full."""
JUST_WRITTEN_SECONDS = 60
MAX_PATH_LENGTH = 4096
MAX_CANDIDATES = 64

_NO_ROOM = ("ENOSPC", "EDQUOT", "EFBIG")
_FAILED_WRITE = re.compile(
    r"No space left on device|quota exceeded|File too large|disk is full"
    r"|unexpected pos \d+ vs|PytorchStreamWriter failed|iostream error"  # torch.save
    r"|\d+ requested and \d+ written|Not enough free space|problem writing element",  # NumPy
    re.I,
)
_OF_SHARED_MEMORY = re.compile(
    r"shared memory|\bshm\b|bus error|</torch_\w+>|DataLoader worker \(pid", re.I
)
_TENSORFLOWS_FILE = re.compile(r"(\S+); (?:No space left|Disk quota|File too large)")
_FILES = io.BufferedWriter, io.BufferedRandom, io.TextIOWrapper, io.FileIO
_DESTINATIONS = ("f", "file", "filename", "filepath", "fname", "path", "dst")
"""Variables that may name a file which does not exist, since its writer has removed it again."""


def concerns_room(errors: list[RaisedError]) -> bool:
    """Whether `room` could have anything to say. This touches no file system."""
    return any(_is_failed_write(each) or _OF_SHARED_MEMORY.search(each["text"]) for each in errors)


def room(error: BaseException, errors: list[RaisedError]) -> Failure:
    """The fields `shared_memory` or `disk`. A file server that is down can block this for good."""
    if any(_OF_SHARED_MEMORY.search(each["text"]) for each in errors):
        shared = Failure(shared_memory=space_at(SHARED_MEMORY))
        if not any(each.get("filename") for each in errors):
            return shared
    failed = list(filter(_is_failed_write, errors))
    named = [each["filename"] for each in failed if "filename" in each]
    named += [name for each in failed for name in _TENSORFLOWS_FILE.findall(each["text"])]
    spaces = list(_spaces_at(named + list(_files_in_frames(error))))
    full = filter(_is_full, [*spaces, *_spaces_at(_redirected_output())])
    found = next(full, spaces[0] if spaces else None)
    return Failure(disk=masked(found)) if found and failed else Failure()


def space_at(path: str) -> DiskSpace:
    """The room on the file system that holds this path, or that would hold it."""
    existing = os.path.abspath(path)
    while not os.path.exists(existing):
        existing = os.path.dirname(existing)
    system = os.statvfs(existing)
    space = DiskSpace(
        path=os.path.abspath(path),
        free=system.f_bavail * system.f_frsize,
        total=system.f_blocks * system.f_frsize,
    )
    if system.f_files:  # some file systems don't count them
        space["free_inodes"] = system.f_favail
    return space


def _is_failed_write(error: RaisedError) -> bool:
    return error.get("errno") in _NO_ROOM or bool(_FAILED_WRITE.search(error["text"]))


def _is_full(space: DiskSpace) -> bool:
    return space["free"] < FULL_BYTES or space.get("free_inodes") == 0


def _spaces_at(paths: list[str]) -> Iterator[DiskSpace]:
    for path in list(dict.fromkeys(paths))[:MAX_CANDIDATES]:
        if "://" not in path:
            with contextlib.suppress(OSError, ValueError):
                yield space_at(path)


def _redirected_output() -> list[str]:
    return list(filter(os.path.isfile, map(os.path.realpath, ("/dev/stdout", "/dev/stderr"))))


def _files_in_frames(error: BaseException) -> Iterator[str]:
    for link in reversed(exceptions_of(error)):
        for frame in reversed(frames_of(link)):
            variables = {name: each for name, each in frame.f_locals.items() if name[:2] != "__"}
            yield from filter(None, map(_file_opened_to_write, variables.values()))
            yield from (str(each) for name, each in variables.items() if _is_written(name, each))


def _file_opened_to_write(value: Any) -> str | None:
    if not issubclass(type(value), _FILES):  # `isinstance` would wake the script's lazy proxies
        return None
    name, mode = getattr(value, "name", None), getattr(value, "mode", "r")
    return name if isinstance(name, str) and mode not in ("r", "rb") and name[:1] != "<" else None


def _is_written(variable: str, value: Any) -> bool:
    """Whether a variable holds the path of a file that has just been written."""
    if not issubclass(type(value), str | PurePath) or len(path := str(value)) > MAX_PATH_LENGTH:
        return False
    if os.path.isfile(path):
        return time.time() - os.path.getmtime(path) < JUST_WRITTEN_SECONDS
    return variable in _DESTINATIONS and bool(re.search(r"[/.]\w", path))
