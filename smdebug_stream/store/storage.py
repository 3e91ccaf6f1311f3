"""The few file operations that a run needs, and the ones for a local folder.

A file appears whole or not at all. Failures are `OSError`, also on S3.
"""

from __future__ import annotations

import contextlib
import os
import shutil
from pathlib import Path
from typing import Any, Protocol

import pyarrow as pa

from ..transport.link import canonical
from .scratch import fresh_folder

SCRATCH_PREFIX = ".sealing-"


class Storage(Protocol):
    location: str
    commit_seconds: float
    """How often it is reasonable to write a segment of the log."""

    def put(self, name: str, data: bytes) -> None: ...

    def create(self, name: str, data: bytes) -> None:
        """Raises `FileExistsError` for all writers but one. Readers may find it not yet whole."""

    def scratch(self, owner: str) -> Path:
        """A new local folder for files that `move_in` will take. The owner's last is removed."""

    def move_in(self, path: Path, name: str) -> None: ...

    def get(self, name: str) -> bytes: ...

    def open(self, name: str) -> Any:
        """A file that Arrow can read parts of."""

    def names(self, folder: str = "") -> list[str]:
        """What is directly in a folder, sorted."""

    def delete(self, names: list[str]) -> None: ...

    def delete_folder(self, folder: str) -> None: ...


def storage_at(location: str | os.PathLike[str]) -> Storage:
    where = canonical(location)
    if where.startswith("s3://"):
        from .s3 import S3Storage

        return S3Storage(where)
    return LocalStorage(where)


class LocalStorage:
    commit_seconds = 1.0

    def __init__(self, location: str) -> None:
        self.location = location
        self._root = Path(location)

    def put(self, name: str, data: bytes) -> None:
        target = self._root / name
        target.parent.mkdir(parents=True, exist_ok=True)
        draft = target.with_name(f".{target.name}.{os.getpid()}.draft")
        try:
            draft.write_bytes(data)
            self.move_in(draft, name)
        finally:
            draft.unlink(missing_ok=True)

    def create(self, name: str, data: bytes) -> None:
        target = self._root / name
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
        except FileExistsError:
            raise NotADirectoryError(f"{target.parent} is not a folder") from None
        with target.open("xb") as file:
            file.write(data)

    def scratch(self, owner: str) -> Path:
        """Inside the run, so that a move from it is a rename."""
        parent = self._root / "log"
        parent.mkdir(parents=True, exist_ok=True)
        return fresh_folder(parent, f"{SCRATCH_PREFIX}{owner}-")

    def move_in(self, path: Path, name: str) -> None:
        target = self._root / name
        target.parent.mkdir(parents=True, exist_ok=True)
        _sync(path)
        path.replace(target)
        with contextlib.suppress(OSError):  # some network file systems can't sync a folder
            _sync(target.parent)

    def get(self, name: str) -> bytes:
        return (self._root / name).read_bytes()

    def open(self, name: str) -> Any:
        return pa.OSFile(str(self._root / name))

    def names(self, folder: str = "") -> list[str]:
        try:
            found = os.listdir(self._root / folder)
        except FileNotFoundError:
            return []
        return sorted(name for name in found if not name.startswith("."))  # drafts are hidden

    def delete(self, names: list[str]) -> None:
        for name in names:
            (self._root / name).unlink(missing_ok=True)

    def delete_folder(self, folder: str) -> None:
        shutil.rmtree(self._root / folder, ignore_errors=True)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
