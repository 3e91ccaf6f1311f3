"""The data of a `checkpoint` event, in which a rank reports what it has saved."""

from __future__ import annotations

import os
import stat
from typing import Literal

from msgspec import Struct

from ..events.field_types import Count


class Save(Struct, kw_only=True, omit_defaults=True):
    """One rank's save to one path."""

    number: Count
    """Counts the rank's saves."""
    path: str
    steps: Count
    """How many training steps had begun, and so may have changed what is saved."""
    state: Literal["began", "ended", "failed"]
    contents: Literal["weights", "optimizer"] = "weights"
    is_local: bool = False
    """Whether `path` is that of a file or folder on the rank's host, letter for letter."""
    stamp: tuple[int, int] | None = None
    """The size and modification time, in nanoseconds, of a file that was closed as it ended."""
    renamed: tuple[str, str] | None = None
    """What was last renamed to what: the file, or a folder that may hold other ranks' files too."""


class CheckpointData(Struct, frozen=True, kw_only=True):
    """The `data` of a "checkpoint" event."""

    saves: list[Save]


def is_within(path: str, folder: str) -> bool:
    """Whether a path is this one, or lies under it."""
    return path == folder or path.startswith(f"{folder}/")


def stamp_of(path: str) -> tuple[int, int] | None:
    """A file's size and modification time, or None if there is no such file."""
    try:
        found = os.stat(path)
    except (OSError, ValueError):
        return None
    return (found.st_size, found.st_mtime_ns) if stat.S_ISREG(found.st_mode) else None
