"""Tracks the damaged and missing files that a reader finds in a run."""

from __future__ import annotations

import warnings

MISSING = "it is missing"
WRONG_CHECKSUM = "its checksum is wrong"


class DamagedFileWarning(UserWarning):
    """A file of a run is corrupt or missing, so its data is left out."""


class Damage:
    """The damaged files that have been found in one run."""

    def __init__(self, location: str) -> None:
        self._location = location
        self.files: dict[str, str] = {}
        """By a file's name in the run, what is wrong with it."""

    def add(self, name: str, problem: object) -> None:
        """Record a problem, with a warning the first time that the file has one."""
        if name not in self.files:
            self.files[name] = str(problem)
            text = f"{self._location}/{name} is damaged and is left out: {problem}"
            warnings.warn(text, DamagedFileWarning, stacklevel=2)
