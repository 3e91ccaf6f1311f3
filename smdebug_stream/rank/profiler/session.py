"""The interface of the profilers that can run for a window: torch's, cProfile, and so on."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...protocol.profiling import Window
from .spans import RecordedSpan


class ProfilerUnavailable(Exception):
    """Raised when a kind of profile can't be taken now. The message says why."""


@dataclass
class ProfileResult:
    """What a profiler produced: its slowest functions, its spans, and its own output file."""

    functions: list[dict[str, Any]] = field(default_factory=list)
    spans: Iterable[RecordedSpan] = ()
    file: Path | None = None


class ProfilerSession:
    """One run of a profiler. The training thread starts it by making it, and later stops it."""

    cut_short = False
    """Whether it ended early because the script's own profiler began."""

    def __init__(self, window: Window, stem: Path) -> None:
        """`stem` is where it may put a file: the path without a suffix."""
        self.window = window
        self.stem = stem

    def stop(self) -> None:
        raise NotImplementedError

    def result(self) -> ProfileResult:
        """Called after `stop`, on any thread."""
        raise NotImplementedError
