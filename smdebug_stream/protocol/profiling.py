"""What the ranks profile: the `[profile]` table of the configuration."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, get_args

WindowKind = Literal["python", "cprofile", "pyinstrument", "framework", "smddp"]
Timer = Literal["wall", "cpu", "off_cpu"]
MIN_SYSTEM_SECONDS = 0.1


def _require_one_of(choices: object, name: str, value: str) -> None:
    if value not in get_args(choices):
        raise ValueError(f"{name} must be one of {', '.join(get_args(choices))}, not {value!r}")


@dataclass(frozen=True, kw_only=True)
class Window:
    """Some training steps that are profiled in detail."""

    kind: WindowKind = "python"
    start: int | None = None
    """The first step. By default the next one."""
    steps: int = 5
    start_time: float | None = None
    """Seconds since 1970 before which it does not begin."""
    seconds: float | None = None
    """Its length, in place of `steps`."""
    ranks: tuple[int, ...] = ()
    """By default all."""
    timer: Timer = "wall"
    """What cProfile measures."""
    folder: str = ""
    """Where on each rank's host the profiler's own file is kept."""

    def __post_init__(self) -> None:
        _require_one_of(WindowKind, "kind", self.kind)
        _require_one_of(Timer, "timer", self.timer)
        if self.steps < 1:
            raise ValueError(f"steps must be 1 or more, not {self.steps}")
        if self.seconds is not None and self.seconds <= 0:
            raise ValueError(f"seconds must be more than 0, not {self.seconds}")
        if min((self.start or 0, *self.ranks)) < 0:
            raise ValueError("start and ranks must be 0 or more")
        if self.timer != "wall" and self.kind != "cprofile":
            raise ValueError(f'timer needs kind = "cprofile", not {self.kind!r}')


@dataclass(frozen=True, kw_only=True)
class Profiling:
    """The settings for the ranks' timelines, system samples and detailed profiles."""

    spans: bool = True
    """Record DataLoader waits, garbage collections and the user's spans."""
    system_seconds: float = 1.0
    """Between a host's samples. 0 is off."""
    on_alerts: bool = True
    """Let an alert open a Python window."""
    windows: tuple[Window, ...] = ()
    timelines: tuple[str, ...] = ()
    """Trace files for rank 0 to follow, apart from the one in HOROVOD_TIMELINE."""

    def __post_init__(self) -> None:
        if self.system_seconds != 0 and self.system_seconds < MIN_SYSTEM_SECONDS:
            raise ValueError(
                f"system_seconds must be 0 (off), or {MIN_SYSTEM_SECONDS} or more, "
                f"not {self.system_seconds}"
            )
