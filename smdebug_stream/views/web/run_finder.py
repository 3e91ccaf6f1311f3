"""Finds the runs under the folders and S3 prefixes given to `ui`. The page can open no others."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Iterator, Sequence

from ...errors import Error
from ...store.files.storage import storage_at
from ...store.manifest import may_be_a_run

DEPTH = 2
"""How many levels of subfolders are searched."""
MAX_RUNS, MAX_FOLDERS = 1000, 5000
FRESH_SECONDS = 3.0


class RunFinder:
    """Maps the names that the page shows to runs' locations, and searches again when stale."""

    def __init__(self, places: Sequence[str]) -> None:
        self._places = [storage_at(place).location for place in places]
        for given, place in zip(places, self._places, strict=True):
            if not place.startswith("s3://") and not os.path.isdir(place):
                raise Error(f"{given} is not a folder")
            storage_at(place).names()  # a wrong bucket or key is told at once
        self._lock = threading.Lock()
        self._found: dict[str, str] = {}
        self._stale_at = 0.0

    def location_of(self, name: str) -> str | None:
        return self._found.get(name) or self.runs().get(name)

    def runs(self) -> dict[str, str]:
        """Each run's location, by name."""
        with self._lock:
            if time.monotonic() >= self._stale_at:
                self._found = self._look()
                self._stale_at = time.monotonic() + FRESH_SECONDS
            return self._found

    def _look(self) -> dict[str, str]:
        stems = [os.path.basename(place) for place in self._places]
        found = {}
        for place, stem in zip(self._places, stems, strict=True):
            prefix = stem if stems.count(stem) == 1 else place
            for location in _runs_under(place):
                below = location.removeprefix(place)
                name = below[1:] if below and len(stems) == 1 else prefix + below
                found[name.encode(errors="backslashreplace").decode()] = location
        return dict(list(found.items())[:MAX_RUNS])


def _runs_under(place: str) -> Iterator[str]:
    level = [place]
    for _ in range(DEPTH + 1):
        below = []
        for location in level[:MAX_FOLDERS]:
            try:
                storage = storage_at(location)
                names = storage.names() if storage.location == location else []  # not a link
            except OSError:
                continue
            if may_be_a_run(names):
                yield location
            else:
                below += [f"{location}/{name}" for name in names]
        level = below
