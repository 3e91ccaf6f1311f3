"""The interface to where a run is stored, and its implementation for a local folder.

A file appears whole or not at all. Failures are `OSError`, also on S3.
"""

from __future__ import annotations

import contextlib
import errno
import functools
import os
import shutil
import time
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, ParamSpec, Protocol, TypeVar

import pyarrow as pa

from ...protocol.link import canonical_location
from .. import PRIVATE
from .scratch import fresh_folder

LOG = f"{PRIVATE}/log"
SCRATCH_PREFIX = "sealing-"
STALE_PAUSES = (0.0, 0.05, 0.2, 0.5)
P = ParamSpec("P")
T = TypeVar("T")


class Storage(Protocol):
    """The file operations that a run needs. Names are relative to the run's location."""

    location: str
    commit_seconds: float
    """How often it is reasonable to write a segment of the log."""

    def put(self, name: str, data: bytes) -> None: ...

    def create(self, name: str, data: bytes) -> None:
        """Write a new file, or raise `FileExistsError`. A reader may see it half written."""

    def scratch(self, owner: str) -> Path:
        """Make a local folder for files that `move_in` will take. The owner's last is removed."""

    def move_in(self, path: Path, name: str) -> None: ...

    def get(self, name: str) -> bytes: ...

    def open(self, name: str) -> Any:
        """Open a file for Arrow, which may read only parts of it."""

    def names(self, folder: str = "") -> list[str]:
        """List the files and folders that are directly in a folder, sorted."""

    def versions(self, names: Collection[str]) -> dict[str, tuple[int, object]]:
        """For these files, and those in these folders: the size, and a mark of any change."""

    def delete(self, names: list[str]) -> None:
        """Delete files or scratch folders. One that is gone already is no error."""


def storage_at(location: str | os.PathLike[str]) -> Storage:
    where = canonical_location(location)
    if where.startswith("s3://"):
        from .s3 import S3Storage

        return S3Storage(where)
    return LocalStorage(where)


def _retrying_stale_handles(operation: Callable[P, T]) -> Callable[P, T]:
    """Retry on ESTALE, which NFS gives for a file that another host has just replaced."""

    @functools.wraps(operation)
    def retrying(*arguments: P.args, **options: P.kwargs) -> T:
        for pause in STALE_PAUSES:
            try:
                return operation(*arguments, **options)
            except OSError as error:
                if error.errno != errno.ESTALE:
                    raise
            time.sleep(pause)
        return operation(*arguments, **options)

    return retrying


class LocalStorage:
    """The `Storage` for a folder on a local or network file system."""

    commit_seconds = 1.0

    def __init__(self, location: str) -> None:
        self.location = location
        self._root = Path(location)
        self._since = time.time_ns()

    @_retrying_stale_handles
    def put(self, name: str, data: bytes) -> None:
        target = self._root / name
        target.parent.mkdir(parents=True, exist_ok=True)
        draft = target.with_name(f".{target.name}.{os.urandom(4).hex()}.draft")
        try:
            draft.write_bytes(data)
            self.move_in(draft, name)
        finally:
            draft.unlink(missing_ok=True)

    @_retrying_stale_handles
    def create(self, name: str, data: bytes) -> None:
        target = self._root / name
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
        except FileExistsError:
            raise NotADirectoryError(f"{target.parent} is not a folder") from None
        with target.open("xb") as file:
            file.write(data)

    def scratch(self, owner: str) -> Path:
        """Make the folder inside the run, so that a move from it is a rename."""
        parent = self._root / LOG
        parent.mkdir(parents=True, exist_ok=True)
        return fresh_folder(parent, f"{SCRATCH_PREFIX}{owner}-", self._since)

    def move_in(self, path: Path, name: str) -> None:
        target = self._root / name
        target.parent.mkdir(parents=True, exist_ok=True)
        _sync(path)
        path.replace(target)
        with contextlib.suppress(OSError):  # some network file systems can't sync a folder
            _sync(target.parent)

    @_retrying_stale_handles
    def get(self, name: str) -> bytes:
        return (self._root / name).read_bytes()

    @_retrying_stale_handles
    def open(self, name: str) -> Any:
        return pa.OSFile(os.fsencode(self._root / name))

    @_retrying_stale_handles
    def names(self, folder: str = "") -> list[str]:
        try:
            found = os.listdir(self._root / folder)
        except (FileNotFoundError, NotADirectoryError):
            return []
        return sorted(name for name in found if not name.startswith("."))  # drafts are hidden

    @_retrying_stale_handles
    def versions(self, names: Collection[str]) -> dict[str, tuple[int, object]]:
        found: dict[str, tuple[int, object]] = {}
        for name in names:
            is_folder = (self._root / name).is_dir()
            for file in [f"{name}/{each}" for each in self.names(name)] if is_folder else [name]:
                with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                    stat = os.stat(f"{self.location}/{file}")
                    mark = stat.st_ino, stat.st_mtime_ns, stat.st_ctime_ns
                    found[file] = stat.st_size, mark
        return found

    @_retrying_stale_handles
    def delete(self, names: list[str]) -> None:
        for name in names:
            remove = shutil.rmtree if name.startswith(f"{LOG}/{SCRATCH_PREFIX}") else os.unlink
            with contextlib.suppress(FileNotFoundError):
                remove(self._root / name)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
