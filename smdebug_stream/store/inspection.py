"""Reads a run as it is at one moment, and finds all damage to it."""

from __future__ import annotations

import hashlib
import math
import os

from ..events.catalog import TensorInfo
from . import old_formats
from .arrow.schemas import SCHEMAS
from .files import fencing, inventory, layout
from .files.damage import Damage
from .files.storage import LOG, storage_at
from .manifest import read_manifest
from .run import Run
from .snapshot import Snapshot


def fingerprint(location: str) -> str:
    """A text that changes whenever one of a run's files is added, changed, lost or put back."""
    names = {*SCHEMAS, layout.FORMAT_FILE, layout.CHECKSUMS, LOG, fencing.STATES, fencing.MANIFESTS}
    storage = storage_at(location)
    versions = storage.versions(names)
    if not any(name.startswith(fencing.STATES) for name in versions):  # else the job may own these
        versions |= storage.versions({old_formats.STATE, old_formats.LOG})
    return hashlib.sha256(repr(sorted(versions.items())).encode()).hexdigest()


class Inspection(Run):
    """A `Run` that keeps one snapshot, so all reads agree, and that lists its damaged files."""

    def __init__(self, location: str | os.PathLike[str]) -> None:
        super().__init__(location)
        self.damage = Damage(self.location)
        # The manifest is read first. If it says that the run is finished, all files are there.
        self.manifest = read_manifest(self._storage, self.damage)
        self._whole = Snapshot(self._storage, self.damage)
        if self.finished and self.snapshot.flushed < self.manifest.get("end", 0):
            self.damage.add(self.snapshot.state_name, "it is from before the run's end")

    @property
    def snapshot(self) -> Snapshot:
        return self._whole.of_role(self.role)

    @property
    def finished(self) -> bool:
        return bool(self.manifest.get("finished"))

    @property
    def catalog(self) -> list[TensorInfo]:
        """Of all roles, since rows refer to entries by their place."""
        return self.snapshot.catalog.entries

    @property
    def has_checksums(self) -> bool:
        """Whether all of its public files have checksums."""
        return not self.snapshot.flushed or self.snapshot.state.get("listed_from") == 0

    def check(self, seconds: float = math.inf) -> int:
        """Verify that each file exists and is intact. Returns how many there was no time for."""
        return self.snapshot.files.check(seconds)

    def file_sizes(self) -> dict[str, int]:
        """The size of each of the run's own files."""
        return inventory.own_files(self._storage)

    def _damage(self) -> Damage:
        return self.damage

    def _snapshot(self) -> Snapshot:
        return self.snapshot
