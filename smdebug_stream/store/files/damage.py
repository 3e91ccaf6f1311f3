"""Keeps the names of a run's damaged files, as a reader meets them."""

from __future__ import annotations

import warnings

MISSING = "it is missing"
WRONG_CHECKSUM = "its checksum is wrong"


class DamagedFileWarning(UserWarning):
    pass


class Damage:
    def __init__(self, location: str) -> None:
        self._location = location
        self.files: dict[str, str] = {}
        """By a file's name in the run, what is wrong with it."""

    def add(self, name: str, problem: object) -> None:
        """Warns once of each file."""
        if name not in self.files:
            self.files[name] = str(problem)
            text = f"{self._location}/{name} is damaged and is left out: {problem}"
            warnings.warn(text, DamagedFileWarning, stacklevel=2)
