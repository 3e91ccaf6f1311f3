"""Finds, reads and writes the files that a run is recovered from: its state file and its log.

The log has two kinds of file, in one format. A *segment* is one commit of the writer. A *piece* is
one shard's part of some steps, and counts once a segment names it.

Files that earlier releases wrote are handed to `old_formats`, so callers need not tell them apart.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from . import log_format, old_formats
from .files import fencing, layout
from .files.damage import Damage
from .files.storage import LOG, Storage
from .log_format import LogEntry
from .manifest import find_manifest

PREFIXES = (fencing.STATES, LOG, old_formats.STATE, f"{old_formats.LOG}/")
"""The name of each state file and log file begins with one of these."""


class StateFile(NamedTuple):
    """A run's current state file. `data` is None if the file is missing."""

    name: str
    writer: str
    """The fencing token of its writer."""
    data: bytes | None


def locate_state(storage: Storage, damage: Damage) -> StateFile:
    if found := fencing.newest(storage, fencing.STATES):
        return StateFile(found[0].name, str(found[0].token), found[1])
    manifest = find_manifest(storage, damage)
    if manifest and manifest["format"] in old_formats.FORMATS:
        name = old_formats.STATE
        return StateFile(name, old_formats.WRITER, layout.get(storage, name))
    return StateFile(f"{fencing.STATES}/", "unknown", None)


def folder_of(writer: str) -> str:
    """The folder that holds the segments of the writer with this token."""
    return old_formats.LOG if writer == old_formats.WRITER else LOG


def write(storage: Storage, name: str, entries: Iterable[bytes | memoryview]) -> None:
    storage.put(name, layout.with_checksum(*entries))


def read(storage: Storage, name: str) -> list[LogEntry]:
    """The entries of a segment or a piece. Raises `ValueError` if it is damaged."""
    data = layout.without_checksum(storage.get(name))
    if name.startswith(LOG):
        return log_format.read_entries(data)
    return old_formats.read_entries(name, data)
