"""Schedules detailed profiles, each of which covers a *window* of a few steps or seconds.

Windows are opened and closed on the training thread, as a step or an inference batch begins.

| A request that is | goes, as a block begins, to | if |
|---|---|---|
| waiting | dropped | it is for other ranks, or it is the configuration's and its time has passed |
| waiting | open | the block trains, its time has come, and its profiler is free |
| waiting | closed, with a problem | its profiler won't start |
| open | closed | its steps or its seconds are over, or too much evaluation has come |

Each that is closed is reported once. Only windows of kind "python" may overlap their own kind.
"""

from __future__ import annotations

import shutil
import tempfile
import time
from collections import deque
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...protocol.profiling import Window
from .sessions import (
    ProfilerSession,
    ProfilerUnavailable,
    SmddpProfiler,
    TensorFlowProfiler,
    TorchProfiler,
)

MAX_AUTOMATIC_SECONDS = 30.0
"""After this long, a window that an alert opened ends with the current step."""
MAX_WAITING = 1000
MAX_BATCHES = 100
"""Inference batches after which a window ends: training may be over, and profiles take memory."""


@dataclass(eq=False)
class WindowRequest:
    """A request for a window, and what has become of it."""

    window: Window
    request: str
    """Who asked: an alert's id, a command's, or "" for the configuration."""
    automatic: bool
    step: int = 0
    steps: int = 0
    began: float = 0.0
    seconds: float = 0.0
    session: ProfilerSession | None = None
    scratch: Path | None = None
    problem: str = ""

    def describe(self) -> dict[str, Any]:
        return {
            "kind": self.window.kind,
            "request": self.request,
            "steps": self.steps,
            "seconds": self.seconds,
            "start": self.step,
            "automatic": self.automatic,
            "problem": self.problem,
        }

    def is_early(self, step: int, now: float) -> bool:
        return step < (self.window.start or 0) or now < (self.window.start_time or 0)

    def is_missed(self, step: int, now: float) -> bool:
        """Whether a configured window's time has passed. An explicit request never expires."""
        window = self.window
        if self.request:
            return False
        if window.seconds is not None:
            return window.start_time is not None and now >= window.start_time + window.seconds
        return window.start is not None and step >= window.start + window.steps

    def is_over(self, step: int, now: float) -> bool:
        window = self.window
        if step == self.step:
            return False
        if window.seconds is not None:
            return now >= (window.start_time or self.began) + window.seconds
        if self.automatic and now - self.began > MAX_AUTOMATIC_SECONDS:
            return True
        first = self.step if self.request or window.start is None else window.start
        return step >= first + window.steps

    def remove_scratch(self) -> None:
        if self.scratch:
            shutil.rmtree(self.scratch, ignore_errors=True)


class WindowScheduler:
    """The queue of requested profiles, which starts and stops each one when it is due."""

    def __init__(self) -> None:
        self.waiting: deque[WindowRequest] = deque()
        self.open: list[WindowRequest] = []
        self.closed: deque[WindowRequest] = deque()
        """Those that the profiler's thread has yet to report."""
        self._known: set[tuple[Window, str]] = set()

    def request(self, window: Window, request: str = "", automatic: bool = False) -> None:
        """Queue a window, from any thread. A repeated request is ignored."""
        if (window, request) not in self._known and len(self.waiting) < MAX_WAITING:
            self._known.add((window, request))
            self.waiting.append(WindowRequest(window, request, automatic))

    def advance(self, rank: int, framework: str, step: int, mode: str, batch: int) -> None:
        now = time.time()
        for opened in self.open.copy():
            if opened.is_over(step, now) or batch >= MAX_BATCHES:
                self._close(opened, step, now)
        if mode != "train":
            return
        for _ in range(len(self.waiting)):
            opened = self.waiting.popleft()
            window = opened.window
            if window.ranks and rank not in window.ranks:
                continue
            if opened.is_early(step, now):
                self.waiting.append(opened)
            elif opened.is_missed(step, now):
                continue
            elif self._is_busy(window.kind):
                self.waiting.append(opened)
            else:
                self._open(opened, rank, framework, step)

    def close_all(self, step: int) -> None:
        for opened in self.open.copy():
            self._close(opened, step, time.time())

    def _is_busy(self, kind: str) -> bool:
        return kind != "python" and any(other.window.kind == kind for other in self.open)

    def _open(self, opened: WindowRequest, rank: int, framework: str, step: int) -> None:
        window = opened.window
        opened.step = step
        try:
            if window.folder:
                folder = Path(window.folder).expanduser()
                folder.mkdir(parents=True, exist_ok=True)
            else:
                folder = opened.scratch = Path(tempfile.mkdtemp(prefix="smdebug-stream-profile-"))
            stem = _unused_stem(folder.absolute(), f"{window.kind}-rank{rank}-step{step}")
            opened.session = _start(framework, window, stem)
        except Exception as error:
            opened.problem = str(error) if isinstance(error, ProfilerUnavailable) else repr(error)
            self.closed.append(opened)
            return
        opened.began = time.time()
        self.open.append(opened)

    def _close(self, opened: WindowRequest, step: int, now: float) -> None:
        assert opened.session
        self.open.remove(opened)
        opened.steps = step - opened.step
        opened.seconds = now - opened.began
        try:
            opened.session.stop()
        except Exception as error:
            opened.session = None
            opened.problem = repr(error)
        if opened.session and opened.session.cut_short:
            opened.problem = "it ended early, as the script's own profiler began"
        self.closed.append(opened)


def _unused_stem(folder: Path, name: str) -> Path:
    """A path that no file has, with any suffix. An earlier job's profiles are kept."""
    taken = {path.name.partition(".")[0] for path in folder.glob(f"{name}*")}
    stem, number = name, 1
    while stem in taken:
        number += 1
        stem = f"{name}-{number}"
    return folder / stem


def _start(framework: str, window: Window, stem: Path) -> ProfilerSession:
    from . import python  # cProfile and pstats are imported only if a window opens

    sessions = {
        "torch": TorchProfiler,
        "tensorflow": TensorFlowProfiler,
        "smddp": SmddpProfiler,
        "python": python.SamplingSession,
        "cprofile": python.CProfileSession,
        "pyinstrument": python.PyinstrumentSession,
    }
    kind = framework if window.kind == "framework" else window.kind
    if kind not in sessions:
        raise ProfilerUnavailable("only PyTorch and TensorFlow have such a profiler")
    return sessions[kind](window, stem)
