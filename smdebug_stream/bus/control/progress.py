"""Shows a host whose job has ended whether the bus is still getting somewhere."""

from __future__ import annotations

from dataclasses import dataclass

SLOWEST_WRITING = 4 << 20
"""Bytes a second. A large commit counts as progress for as long as it would take at this rate."""


@dataclass
class BusProgress:
    frames_from_spools: int = 0
    writing_fails: bool = False
    _busy_ticks: int = 0
    _ticks_for_the_commit: int = 0

    def writer_takes(self, size: int) -> None:
        self._ticks_for_the_commit = size // SLOWEST_WRITING

    def tick(self, waiting_for_users_rules: bool) -> None:
        """Slow work that has a limit of its own is progress too."""
        writing = self._ticks_for_the_commit > 0 and not self.writing_fails
        self._ticks_for_the_commit -= 1
        if writing or waiting_for_users_rules:
            self._busy_ticks += 1

    def counts(self) -> list[int]:
        return [self.frames_from_spools, self._busy_ticks]
