"""Stores large checkpoints of rules in files of their own.

With thousands of ranks they are tens of megabytes. That is too much for the state file, which every
flush writes and every reader parses.
"""

from __future__ import annotations

import contextlib
import zlib
from collections.abc import Mapping
from typing import Any

from ...events.serialization import from_builtins, to_builtins
from ..commit_metadata import Checkpoint
from ..files import layout
from ..files.fencing import Token
from ..files.storage import Storage

MAX_INLINE_BYTES = 1 << 20


class CheckpointStore:
    """Converts checkpoints to and from their entries in the state file: inline, or a file name."""

    def __init__(self, storage: Storage, token: Token) -> None:
        self._storage = storage
        self._token = token
        self._files: dict[Checkpoint, str] = {}
        self._unused: list[str] = []

    def load(self, listed: Mapping[str, Any]) -> dict[str, Checkpoint]:
        """A rule worker whose file is lost gets no checkpoint, so it reads the run again."""
        found = {}
        for rule_worker, entry in listed.items():
            if "file" not in entry:
                found[rule_worker] = from_builtins(entry, Checkpoint)
                continue
            with contextlib.suppress(ValueError):
                found[rule_worker] = from_builtins(
                    layout.read_json(self._storage, entry["file"]), Checkpoint
                )
                self._files[found[rule_worker]] = entry["file"]
        return found

    def save(self, checkpoints: Mapping[str, Checkpoint]) -> dict[str, Any]:
        """Write the large ones that are new. Returns the entries for the state file."""
        listed: dict[str, Any] = {}
        for rule_worker, checkpoint in checkpoints.items():
            if len(checkpoint.state or checkpoint.earlier or "") <= MAX_INLINE_BYTES:
                listed[rule_worker] = checkpoint
                continue
            if checkpoint not in self._files:
                data = layout.encode_json(to_builtins(checkpoint))
                name = f"{layout.CHECKPOINTS}/{self._token}.{zlib.crc32(data):08x}.json"
                self._storage.put(name, data)
                self._files[checkpoint] = name
            listed[rule_worker] = {"file": self._files[checkpoint]}
        for old in self._files.keys() - set(checkpoints.values()):
            self._unused.append(self._files.pop(old))
        return listed

    def delete_unused(self) -> None:
        """Call it only once the stored state no longer names the old files."""
        if self._unused:
            with contextlib.suppress(OSError):
                self._storage.delete(self._unused)
            self._unused = []
