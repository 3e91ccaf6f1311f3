"""What every kind of detailed window has in common."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...protocol.profiling import Window
from .spans import RecordedSpan


class ProfilerUnavailable(Exception):
    """Why this kind of profile can't be taken now."""


@dataclass
class ProfileResult:
    functions: list[dict[str, Any]] = field(default_factory=list)
    spans: Iterable[RecordedSpan] = ()
    file: Path | None = None


class ProfilerSession:
    """It is made, and so started, and later stopped on the training thread."""

    cut_short = False
    """Whether it gave way to the script's own profiler."""

    def __init__(self, window: Window, stem: Path) -> None:
        """`stem` is where it may put a file: the path without a suffix."""
        self.window = window
        self.stem = stem

    def stop(self) -> None:
        raise NotImplementedError

    def result(self) -> ProfileResult:
        """Called after `stop`, on any thread."""
        raise NotImplementedError
