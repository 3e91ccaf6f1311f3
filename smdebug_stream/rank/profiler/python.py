"""Profiles the training thread's Python code, and ranks the functions that took the most time."""

from __future__ import annotations

import cProfile
import os
import pstats
import re
import sys
import sysconfig
import threading
import time
import traceback
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

from ... import PACKAGE_FOLDER
from ...protocol.profiling import Window
from .sessions import ProfileResult, ProfilerSession, ProfilerUnavailable

SAMPLE_SECONDS = 0.004
MAX_FUNCTIONS = 40
MAX_FRAMES = 200
_STANDARD = re.escape(sysconfig.get_path("stdlib"))
_LIBRARY = re.compile(rf"site-packages|dist-packages|^<(?!string|stdin|ipython)|^{_STANDARD}")
_TIMERS = {"cpu": time.thread_time, "off_cpu": lambda: time.perf_counter() - time.thread_time()}
_outlived: list[cProfile.Profile] = []
"""Profiles that were never disabled. Freeing one would remove the script's own profiler."""


class StackFrame(NamedTuple):
    """One entry of a Python call stack."""

    function: str
    file: str
    line: int


CallSite = tuple[StackFrame, str]
"""A call of the script's own, and the library function that it is inside, if any."""


def call_site(stack: list[StackFrame]) -> CallSite:
    """Attribute a stack, given innermost first, to the innermost call in the script's own code."""
    theirs = [frame for frame in stack if not frame.file.startswith(PACKAGE_FOLDER)] or stack
    innermost = theirs[0]
    own = next((frame for frame in theirs if not _LIBRARY.search(frame.file)), innermost)
    if own is innermost:
        return own, ""
    return own, f"{innermost.function} ({os.path.basename(innermost.file)})"


def ranked(samples: Iterable[tuple[CallSite, float]]) -> list[dict[str, Any]]:
    """Sum the seconds for each call, and return the slowest calls first."""
    totals: dict[CallSite, float] = defaultdict(float)
    for place, seconds in samples:
        totals[place] += seconds
    slowest = sorted(totals.items(), key=lambda item: -item[1])[:MAX_FUNCTIONS]
    return [
        {**frame._asdict(), "inside": inside, "seconds": round(seconds, 6)}
        for (frame, inside), seconds in slowest
    ]


def _require_profile_hook() -> None:
    monitoring = getattr(sys, "monitoring", None)
    if sys.getprofile() is not None or (monitoring and monitoring.get_tool(monitoring.PROFILER_ID)):
        raise ProfilerUnavailable("another Python profiler is running")


class SamplingSession(ProfilerSession):
    """Samples the stack from another thread. It installs no hook, so it disturbs no profiler."""

    def __init__(self, window: Window, stem: Path) -> None:
        super().__init__(window, stem)
        self._totals: dict[CallSite, float] = defaultdict(float)
        self._done = threading.Event()
        self._thread = threading.Thread(
            target=self._sample,
            args=(threading.get_ident(),),
            name="smdebug-stream-sampler",
            daemon=True,
        )
        self._thread.start()

    def _sample(self, thread: int) -> None:
        last = time.perf_counter()
        while not self._done.wait(SAMPLE_SECONDS):
            now = time.perf_counter()
            if stack := _stack_of(thread):
                self._totals[call_site(stack)] += now - last
            last = now

    def stop(self) -> None:
        self._done.set()

    def result(self) -> ProfileResult:
        self._thread.join(1)
        return ProfileResult(ranked(list(self._totals.items())))


def _stack_of(thread: int) -> list[StackFrame]:
    innermost = sys._current_frames().get(thread)
    stack = []
    for frame, line in islice(traceback.walk_stack(innermost) if innermost else (), MAX_FRAMES):
        code = frame.f_code
        name = getattr(code, "co_qualname", code.co_name)
        stack.append(StackFrame(name, code.co_filename, line or 0))
    return stack


class CProfileSession(ProfilerSession):
    """A session of cProfile. A built-in's time, such as a sleep's, counts as its caller's."""

    def __init__(self, window: Window, stem: Path) -> None:
        super().__init__(window, stem)
        _require_profile_hook()
        timer = [_TIMERS[window.timer]] if window.timer in _TIMERS else []
        self._profile = cProfile.Profile(*timer, builtins=False)  # type: ignore[arg-type,misc]
        self._profile.enable()

    def stop(self) -> None:
        if sys.version_info < (3, 12) and sys.getprofile() is not self._profile:
            self.cut_short = True
            _outlived.append(self._profile)
        else:
            self._profile.disable()

    def result(self) -> ProfileResult:
        self._profile.snapshot_stats()
        stats = self._profile.stats
        # Given the profile itself, pstats would disable it, and with it the script's own.
        snapshot: Any = SimpleNamespace(stats=stats, create_stats=lambda: None)
        file = self.stem.with_suffix(".pstats")
        pstats.Stats(snapshot).dump_stats(file)
        samples = [
            ((StackFrame(name, path, line), ""), own_seconds)
            for (path, line, name), (_, _, own_seconds, *_) in stats.items()
        ]
        return ProfileResult(ranked(samples), file=file)


class PyinstrumentSession(ProfilerSession):
    """A session of pyinstrument, which also writes its HTML report if a folder was given."""

    def __init__(self, window: Window, stem: Path) -> None:
        super().__init__(window, stem)
        try:
            import pyinstrument
        except ImportError:
            raise ProfilerUnavailable("pyinstrument is not installed") from None
        _require_profile_hook()
        self._profiler = pyinstrument.Profiler(async_mode="disabled")
        self._profiler.start()
        self._hook = sys.getprofile()

    def stop(self) -> None:
        theirs = sys.getprofile()
        self._session = self._profiler.stop()
        has_removed_theirs = theirs is not self._hook and sys.getprofile() is None
        if has_removed_theirs:
            self.cut_short = True
            if isinstance(theirs, cProfile.Profile):
                theirs.enable()
            elif callable(theirs):
                sys.setprofile(theirs)

    def result(self) -> ProfileResult:
        file = self.stem.with_suffix(".html")
        if self.window.folder:
            file.write_text(self._profiler.output_html(), encoding="utf-8")
        root = self._session.root_frame(trim_stem=False)
        return ProfileResult(ranked(_leaves_of(root)), file=file)


def _leaves_of(root: Any) -> Iterator[tuple[CallSite, float]]:
    """The time in each leaf of pyinstrument's tree of calls."""
    pending: list[tuple[Any, list[StackFrame]]] = [] if root is None else [(root, [])]
    while pending:
        node, stack = pending.pop()
        if not node.is_synthetic and node.file_path not in ("<built-in>", "<thread>"):
            stack = [StackFrame(node.function, node.file_path, node.line_no), *stack]
        pending += [(child, stack) for child in node.children]
        if stack and not node.children:
            yield call_site(stack), node.time
