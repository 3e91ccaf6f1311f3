"""Keeps large checkpoints of rules out of the state, which every seal writes and every reader
parses. With thousands of ranks they are tens of megabytes."""

from __future__ import annotations

import contextlib
import zlib
from collections.abc import Mapping
from typing import Any

from .commit_metadata import Checkpoint
from .files import layout
from .files.fencing import Token
from .files.storage import Storage
from .log_format import from_builtins, to_builtins

LARGEST_IN_STATE = 1 << 20


class CheckpointStore:
    def __init__(self, storage: Storage, token: Token) -> None:
        self._storage = storage
        self._token = token
        self._files: dict[Checkpoint, str] = {}
        self._unused: list[str] = []

    def take(self, listed: Mapping[str, Any]) -> dict[str, Checkpoint]:
        """A lane whose file is lost has none, and so is fed the run again."""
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

    def put(self, checkpoints: Mapping[str, Checkpoint]) -> dict[str, Any]:
        """Returns what the state is to hold."""
        listed: dict[str, Any] = {}
        for rule_worker, checkpoint in checkpoints.items():
            if len(checkpoint.state or checkpoint.earlier or "") <= LARGEST_IN_STATE:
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

    def tidy(self) -> None:
        """Once the state no longer names the old files."""
        if self._unused:
            with contextlib.suppress(OSError):
                self._storage.delete(self._unused)
            self._unused = []
