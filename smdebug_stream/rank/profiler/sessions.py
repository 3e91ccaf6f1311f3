"""The interface of a profiler that runs for a window, and those of PyTorch, TensorFlow and SMDDP.

A process can have only one session of a framework's profiler. So ours never starts while the script
has one, and ends as the script's begins. `python.py` has the profilers of Python code.
"""

from __future__ import annotations

import json
import sys
import time
import warnings
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...protocol.profiling import Window
from .. import patching
from .spans import ChromeTraceParser, RecordedSpan

_IN_USE = "the script's own profiler is running"
NANOSECONDS = 1e9
PICOSECONDS = 1e12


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


class ExclusiveSession(ProfilerSession):
    """A profiler session of which a process can have only one, so it yields to the script's."""

    running: ExclusiveSession | None = None

    def stop(self) -> None:
        if ExclusiveSession.running is self:
            ExclusiveSession.running = None
            self._stop()

    def _stop(self) -> None:
        raise NotImplementedError

    @classmethod
    def preempt(cls, *_: Any) -> None:
        ours = ExclusiveSession.running
        if isinstance(ours, cls):
            ours.cut_short = True
            try:
                ours.stop()
            except Exception as error:
                warnings.warn(f"smdebug_stream: its profiler did not stop: {error!r}", stacklevel=2)


class TorchProfiler(ExclusiveSession):
    """A session of `torch.profiler`, whose Chrome trace is turned into spans."""

    _theirs: weakref.WeakSet[Any] = weakref.WeakSet()
    """The script's own sessions that have begun, including those whose schedule is waiting."""

    @classmethod
    def watch_the_script(cls) -> None:
        patching.call_before("profiler.torch_begins", cls._session_begins)
        patching.call_before("profiler.torch_ends", cls._theirs.discard)
        patching.call_before("profiler.autograd_begins", cls.preempt)

    @classmethod
    def _session_begins(cls, session: Any, *_: Any) -> None:
        is_ours = getattr(session, "smdebug_stream", False)
        if not is_ours:
            cls._theirs.add(session)
            cls.preempt()

    def __init__(self, window: Window, stem: Path) -> None:
        super().__init__(window, stem)
        torch = sys.modules["torch"]
        # The script's session may be older than our wrappers, so torch is asked too.
        is_enabled = getattr(torch.autograd, "_profiler_enabled", lambda: False)
        if self._theirs or is_enabled():
            raise ProfilerUnavailable(_IN_USE)
        activities = [torch.profiler.ProfilerActivity.CPU]
        if torch.cuda.is_initialized():
            activities.append(torch.profiler.ProfilerActivity.CUDA)
        self._profile = torch.profiler.profile(activities=activities)
        self._profile.smdebug_stream = True
        self._file = stem.with_suffix(".json")
        self._profile.start()
        ExclusiveSession.running = self

    def _stop(self) -> None:
        self._profile.stop()
        self._profile.export_chrome_trace(str(self._file))

    def result(self) -> ProfileResult:
        trace = json.loads(self._file.read_text(errors="replace"), strict=False)
        names_first = sorted(trace["traceEvents"], key=lambda event: event.get("ph") != "M")
        events = (event for event in names_first if event.get("cat") not in ("Trace", "overhead"))
        origin = trace.get("baseTimeNanoseconds", 0) / NANOSECONDS
        spans = ChromeTraceParser("torch", origin).spans(events)
        return ProfileResult(spans=(span._replace(args=None) for span in spans), file=self._file)


class TensorFlowProfiler(ExclusiveSession):
    """A session of `tf.profiler`, whose XPlane file is turned into spans."""

    def __init__(self, window: Window, stem: Path) -> None:
        super().__init__(window, stem)
        tf = sys.modules["tensorflow"]
        self._api = tf.profiler.experimental
        patching.call_before("profiler.tensorflow_begins", self.preempt)
        self._began = time.time()
        try:
            self._api.start(str(stem))
        except tf.errors.AlreadyExistsError:
            raise ProfilerUnavailable(_IN_USE) from None
        ExclusiveSession.running = self

    def _stop(self) -> None:
        self._api.stop()

    def result(self) -> ProfileResult:
        file = next(self.stem.rglob("*.xplane.pb"))
        return ProfileResult(spans=self._spans(file.read_bytes()), file=file)

    def _spans(self, data: bytes) -> Iterator[RecordedSpan]:
        """The file has a *plane* for each device, and in it a *line* for each thread."""
        from tensorflow.tsl.profiler.protobuf.xplane_pb2 import XSpace

        planes = XSpace.FromString(data).planes
        origin = self._origin(planes)
        for plane in planes:
            for line in plane.lines:
                base = line.timestamp_ns / NANOSECONDS
                if base < origin / 2:  # newer versions count from the start, older ones from 1970
                    base += origin
                for event in line.events:
                    yield RecordedSpan(
                        name=plane.event_metadata[event.metadata_id].name,
                        category="tensorflow",
                        start=base + event.offset_ps / PICOSECONDS,
                        duration=event.duration_ps / PICOSECONDS,
                        track=f"{plane.name} {line.name}",
                    )

    def _origin(self, planes: Any) -> float:
        origin = self._began
        for plane in planes:
            for stat in plane.stats:
                if plane.stat_metadata[stat.metadata_id].name == "profile_start_time":
                    origin = (stat.uint64_value or stat.int64_value) / NANOSECONDS
        return origin


class SmddpProfiler(ProfilerSession):
    """A session of SMDDP's profiler, whose trace file the `Profiler` reads while it grows."""

    def __init__(self, window: Window, stem: Path) -> None:
        super().__init__(window, stem)
        if not hasattr(sys.modules.get("smdistributed.dataparallel"), "start_profiler"):
            raise ProfilerUnavailable("the script has not imported an SMDDP that has a profiler")
        self._library = sys.modules["smdistributed.dataparallel"]
        self.file = stem.with_suffix(".json")
        self._library.start_profiler(str(self.file), append_rank=False)

    def stop(self) -> None:
        self._library.stop_profiler()

    def result(self) -> ProfileResult:
        return ProfileResult(file=self.file)
