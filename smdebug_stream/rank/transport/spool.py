"""The spool: a local file that keeps a process's frames while the bus can't take them.

A spool is a `SpoolHeader`, then messages as they go on the wire. Its process holds a POSIX lock on
it, which a forked child does not inherit, so a free lock means that the process is gone.
"""

from __future__ import annotations

import errno
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from ...protocol import disk, wire
from ...protocol.link import try_lock
from ...protocol.messages import Identity, SpoolHeader

SUFFIX = ".spool"
REFUSED_SUFFIX = ".refused"
"""A spool that the bus refused is kept, renamed to this suffix."""
_mine: set[Path] = set()
"""Our own spools. They are never probed: closing any descriptor of a file drops our lock on it."""


def abandoned(folder: Path) -> list[Path]:
    """The spools here whose processes have ended."""
    found = []
    for path in sorted(set(folder.glob(f"*{SUFFIX}")) - _mine):
        try:
            with path.open("rb") as file:
                if try_lock(file, fcntl.LOCK_SH):
                    found.append(path)
        except FileNotFoundError:
            continue
    return found


def read(file: BinaryIO) -> Iterator[bytes]:
    """The whole messages of a spool. A last one that was cut short is left out."""
    file.seek(0)
    splitter = wire.Splitter()
    while data := file.read(1 << 20):
        yield from splitter.feed(data)


def read_header(file: BinaryIO) -> SpoolHeader:
    """Read a spool's first message. Raises `WireError` if the file is not a spool."""
    first = next(read(file), None)
    if first is None:
        raise wire.WireError("it is empty")
    return wire.decode(first).read(SpoolHeader)


def any_left_in(folder: Path) -> bool:
    return any(path.suffix in (SUFFIX, REFUSED_SUFFIX) for path in folder.glob("*"))


def incarnation_of(path: Path) -> str:
    return path.stem.rpartition("-")[2]


def rank_of(path: Path) -> int:
    return int(path.stem.split("-")[1])


class Spool:
    """This process's own spool file, created and locked for appending."""

    def __init__(self, folder: Path, who: Identity) -> None:
        folder.parent.mkdir(mode=0o700, exist_ok=True)
        folder.mkdir(mode=0o700, exist_ok=True)
        self.path = folder / f"{who.kind}-{who.rank}-{who.incarnation}{SUFFIX}"
        self.after = abandoned(folder) if who.kind == "rank" else []
        """Spools of an earlier attempt. They must reach the bus first, to be numbered first."""
        header = SpoolHeader(identity=who, after=[path.name for path in self.after])
        draft = self.path.with_suffix(".draft")
        self._descriptor = os.open(draft, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        self.size = 0
        try:
            fcntl.lockf(self._descriptor, fcntl.LOCK_EX)
            self.append(header.encode())
        except OSError:
            self.close()
            raise
        self.start = self.size
        _mine.add(self.path)
        draft.rename(self.path)

    def append(self, data: bytes) -> None:
        """Write all of the data, or write none and raise `OSError`, as on a nearly full disk."""
        if self.size and not disk.may_grow(self.path.parent, self.size, len(data)):
            raise OSError(errno.ENOSPC, "the spool's disk is nearly full")
        try:
            written = 0
            while written < len(data):
                written += os.pwrite(self._descriptor, data[written:], self.size + written)
        except OSError:
            os.ftruncate(self._descriptor, self.size)
            raise
        self.size += written

    def read(self, offset: int) -> bytes:
        return os.pread(self._descriptor, min(1 << 20, self.size - offset), offset)

    def empty(self) -> None:
        os.ftruncate(self._descriptor, self.start)
        self.size = self.start

    def close(self) -> None:
        _mine.discard(self.path)
        os.close(self._descriptor)
