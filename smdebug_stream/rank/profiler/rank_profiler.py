"""A rank's profiler, which collects spans, host samples and detailed profiles, and sends them.

The training thread only notes times, and opens and closes windows. The profiler's own thread
samples the host, reads trace files and sends events, so that no step waits for those.
"""

from __future__ import annotations

import bisect
import contextlib
import functools
import json
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Iterable, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

from ...masking import masked
from ...protocol.link import canonical_location
from ...protocol.messages import Identity
from ...protocol.profiling import Profiling, Window
from .. import patching
from ..lifecycle.session import Session
from .sessions import ProfileResult, SmddpProfiler, TorchProfiler
from .spans import (
    MAX_WAITING,
    MIN_SPAN_SECONDS,
    GcSpans,
    GrowingTrace,
    RecordedSpan,
    truncated_args,
)
from .system import HostSampler
from .windows import WindowRequest, WindowScheduler

TENSORBOARD_REQUEST = "tensorboard.json"
"""The file, in the host's spool folder, that asks the launcher to export to TensorBoard."""
MAX_SECONDS = 1e11
"""A start or a duration above this is in another unit than seconds."""
EVENTS_PER_SECOND = 100
"""The limit on a whole job's "spans" events: the more ranks, the more rarely each sends."""
SAMPLED_EACH_SECOND = 1024
"""Up to this many ranks, hosts may be sampled every second. With more, in proportion less often."""
SPANS_PER_EVENT = 1000
MAX_SPANS_PER_WINDOW = 200_000
STEPS_REMEMBERED = 4096
MAX_PROBLEM_LENGTH = 500

# Seconds
CLOSING_SECONDS = 20.0
READ_SECONDS_PER_TURN = 0.2
FINAL_READ_SECONDS = CLOSING_SECONDS / 2
MIN_SLEEP = 0.05
MAX_SLEEP = 1.0

StepEnds = deque[tuple[float, int]]
"""When each of the last steps ended, and its number."""

_recording: list[Profiler] = []
"""The profilers that take spans."""


class Profiler:
    """Collects one rank's spans, and takes requests for detailed profiles."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._who: Identity | None = None
        """The rank that it reports as. None until the process has joined the run."""
        self._windows = WindowScheduler()
        self._spans: deque[RecordedSpan] = deque()
        self._has_overflowed = False
        self._step_ends: StepEnds = deque(maxlen=STEPS_REMEMBERED)
        self._gc_spans: GcSpans | None = None
        self._traces: dict[str, GrowingTrace] = {}
        self._thread: threading.Thread | None = None
        self._wake = threading.Event()
        self._is_ending = False
        self._next_sample = self._next_send = 0.0
        self._last_wait_step = -1
        _recording.append(self)
        self.request_configured()
        with session.error_guard("attaching the profiler"):
            patching.apply("profiler.loader_start", functools.partial(_timed_loader_call, "start"))
            patching.apply("profiler.loader_wait", functools.partial(_timed_loader_call, "wait"))
            TorchProfiler.watch_the_script()

    @property
    def _settings(self) -> Profiling:
        return self._session.capture.profile

    # On any thread

    def request_configured(self) -> None:
        """Queue the windows that the configuration lists."""
        for window in self._settings.windows:
            self.request(window)

    def request(self, window: Window, request: str = "", automatic: bool = False) -> None:
        """Queue a window. `request` is the id of whoever asks, and `automatic` marks an alert."""
        if self._settings.on_alerts or not automatic:
            self._windows.request(window, request, automatic)

    def add_span(
        self,
        name: str,
        start: float,
        duration: float,
        args: Mapping[str, Any] | None = None,
        step: int | None = None,
    ) -> None:
        """Record a span that the user has timed. `start` is in seconds since 1970."""
        if self not in _recording or not self._settings.spans:
            return
        if not (0 <= start < MAX_SECONDS and 0 <= duration < MAX_SECONDS):
            return
        shown = {
            key: value if isinstance(value, int | float) else str(value)
            for key, value in (args or {}).items()
        }
        name, args = masked([str(name), shown])  # before the texts are cut
        span = RecordedSpan(
            name=name,
            category="user",
            start=float(start),
            duration=float(duration),
            step=self._session.step if step is None else step,
            track=threading.current_thread().name,
            args=truncated_args(args) if args else None,
        )
        self._queue(span)

    def export_tensorboard(self, directory: str | os.PathLike[str] | None) -> None:
        """Ask this host's launcher to write TensorBoard files, by default in the run's folder."""
        if not self._session.link.agent:
            self._session.note(
                "No TensorBoard files are written from this host: use `smdebug-stream export`."
            )
            return
        with self._session.error_guard("asking for TensorBoard's files"):
            draft = Path(self._session.link.spool, f"{os.getpid()}.draft")
            draft.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            folder = canonical_location(directory) if directory else ""
            if folder.startswith("/"):  # the script may look for it before any step is stored
                Path(folder).mkdir(parents=True, exist_ok=True)
            draft.write_text(json.dumps(folder))
            draft.replace(draft.with_name(TENSORBOARD_REQUEST))

    def _queue(self, span: RecordedSpan) -> None:
        if len(self._spans) < MAX_WAITING:
            self._spans.append(span)
        else:
            self._has_overflowed = True

    # On the training thread

    def start(self, who: Identity) -> None:
        """Start the thread. Call it again whenever the process joins another attempt."""
        self._who = who
        if self._thread:
            return
        self._gc_spans = GcSpans()
        self._thread = threading.Thread(
            target=self._run, name="smdebug-stream-profiler", daemon=True
        )
        self._thread.start()

    def step_ends(self, step: int) -> None:
        self._step_ends.append((time.time(), step))

    def block_begins(self, framework: str, mode: str, step: int, batch: int) -> None:
        """Open and close the windows that are due. `framework` is the one that trains."""
        if self._who and (self._windows.open or self._windows.waiting):
            with self._session.error_guard("opening a profile's window"):
                self._windows.advance(self._who.rank, framework, step, mode, batch)
            if self._windows.closed:
                self._wake.set()

    def close_windows(self) -> None:
        self._windows.close_all(self._session.step)
        self._wake.set()

    def close(self) -> None:
        """Have the thread send what is left, and wait for it to end."""
        self.stop_spans()
        self.close_windows()
        self._is_ending = True
        self._wake.set()
        if self._thread:
            self._thread.join(CLOSING_SECONDS)
        if self._gc_spans:
            self._gc_spans.close()

    def stop_spans(self) -> None:
        """Take no more spans. That is all that a forked child must do."""
        if self in _recording:
            _recording.remove(self)

    def add_loader_span(self, name: str, began: float, loader: Any) -> None:
        """Record a DataLoader's "start" or "wait". Of a step's brief waits, the first is kept."""
        duration = max(time.time() - began, 0)
        step = self._session.step
        args = None
        if name == "start":
            args = {"workers": getattr(loader, "num_workers", 0)}
        elif duration < MIN_SPAN_SECONDS and step == self._last_wait_step:
            return
        else:
            self._last_wait_step = step
        if self._settings.spans:
            self._queue(
                RecordedSpan(f"DataLoader {name}", "dataloader", began, duration, step, args=args)
            )

    # On the profiler's thread

    def _run(self) -> None:
        is_over = False
        while self._who and not is_over:
            is_over = self._report_as(self._who)

    def _report_as(self, who: Identity) -> bool:
        """Report until this process changes its rank or closes. Returns whether it has closed."""
        sampler = None
        with contextlib.suppress(OSError):
            sampler = HostSampler(self._session.link.spool, who, self._session.note)
        timeline = os.environ.get("HOROVOD_TIMELINE", "DYNAMIC")  # that word names no file
        if who.rank == 0 and timeline != "DYNAMIC":
            self._follow(timeline, "horovod")
        is_last = False
        while self._who is who:
            self._wake.clear()
            is_last = self._is_ending
            sampling = sampler if self._settings.system_seconds else None
            if sampling:
                with self._session.error_guard("sampling the host"):
                    self._sample_if_due(sampling, who, is_last)
            with self._session.error_guard("sending spans"):
                self._send_what_is_due(who, is_last)
            if is_last:
                break
            due = min(self._next_send, self._next_sample) if sampling else self._next_send
            self._wake.wait(min(max(due - time.monotonic(), MIN_SLEEP), MAX_SLEEP))
        if sampler:
            sampler.close()
        return is_last

    def _sample_if_due(self, sampler: HostSampler, who: Identity, is_last: bool) -> None:
        now = time.monotonic()
        if now >= self._next_sample or is_last:
            least = who.world / SAMPLED_EACH_SECOND if who.world > SAMPLED_EACH_SECOND else 0
            self._next_sample = now + max(self._settings.system_seconds, least)
            if samples := sampler.sample():
                self._session.emit("system", {"host": who.host, "samples": samples})

    def _send_what_is_due(self, who: Identity, is_last: bool) -> None:
        now = time.monotonic()
        if who.rank == 0:
            for path in self._settings.timelines:
                self._follow(path, "timeline")
        for opened in self._windows.open.copy():
            if isinstance(opened.session, SmddpProfiler):
                self._follow(str(opened.session.file), "smddp")
        self._read_traces(to_the_end=is_last or bool(self._windows.closed))
        if now >= self._next_send or is_last:
            self._next_send = now + max(1, who.world / EVENTS_PER_SECOND)
            self._send_own_spans()
        while self._windows.closed:
            self._report_window(self._windows.closed.popleft())

    def _send_own_spans(self) -> None:
        spans = [self._spans.popleft() for _ in range(len(self._spans))]
        pauses = list(self._gc_spans.pauses()) if self._gc_spans else []
        if self._settings.spans:
            spans += [
                RecordedSpan("garbage collection", "gc", start, length) for start, length in pauses
            ]
        self._send(spans)
        if self._has_overflowed:
            self._session.note("There were too many spans, and some were left out.")

    def _follow(self, path: str, category: str) -> None:
        if path not in self._traces:
            self._traces[path] = GrowingTrace(os.path.abspath(path), category)

    def _read_traces(self, to_the_end: bool) -> None:
        deadline = time.monotonic() + (FINAL_READ_SECONDS if to_the_end else READ_SECONDS_PER_TURN)
        for trace in list(self._traces.values()):
            try:
                while time.monotonic() < deadline and (spans := trace.read()) is not None:
                    self._send(spans)
            except (OSError, ValueError, KeyError, TypeError) as error:
                self._session.note(f"The timeline {trace.path} can't be read: {error}")

    def _report_window(self, opened: WindowRequest) -> None:
        data = opened.describe()
        try:
            if opened.session:
                data |= self._send_result(opened.session.result(), bool(opened.window.folder))
        except Exception as error:
            data["problem"] = masked(repr(error))[:MAX_PROBLEM_LENGTH]
        if isinstance(opened.session, SmddpProfiler):
            self._follow(str(opened.session.file), "smddp")
            self._read_traces(to_the_end=True)
            del self._traces[str(opened.session.file)]
        opened.remove_scratch()
        self._session.emit("profile", data)
        if data["problem"] and not opened.request:  # whoever asked is told by the event
            self._session.note(
                f"The {data['kind']} profile at step {opened.step} is not whole: {data['problem']}."
            )

    def _send_result(self, result: ProfileResult, file_is_kept: bool) -> dict[str, Any]:
        """Send a window's spans, and return the fields for its "profile" event."""
        spans = iter(result.spans)
        sent = self._send(islice(spans, MAX_SPANS_PER_WINDOW))
        data: dict[str, Any] = {"functions": result.functions, "spans": sent}
        if result.file and file_is_kept:
            data["file"] = str(result.file)
        if next(spans, None):
            data["problem"] = f"only its first {MAX_SPANS_PER_WINDOW:,} spans are kept"
        return data

    def _send(self, spans: Iterable[RecordedSpan]) -> int:
        """Send spans in batches, and return how many there were."""
        ends = self._step_ends.copy()
        placed = (self._with_step(span, ends).to_json() for span in spans)
        sent = 0
        while batch := list(islice(placed, SPANS_PER_EVENT)):
            self._session.emit("spans", {"spans": batch})
            sent += len(batch)
        return sent

    def _with_step(self, span: RecordedSpan, ends: StepEnds) -> RecordedSpan:
        """Give a span that has no step the first step that ended after the span began."""
        if span.step is not None:
            return span
        index = bisect.bisect(ends, (span.start,))
        if index == len(ends):
            return span._replace(step=ends[-1][1] + 1 if ends else self._session.step)
        is_forgotten = index == 0 and len(ends) == STEPS_REMEMBERED
        return span if is_forgotten else span._replace(step=ends[index][1])


def _timed_loader_call(name: str, original: patching.Function) -> patching.Function:
    torch = sys.modules["torch"]

    def timed(self: Any) -> Any:
        if torch.compiler.is_compiling() or not _recording:
            return original(self)
        began = time.time()
        result = original(self)
        for profiler in _recording:
            profiler.add_loader_span(name, began, self)
        return result

    return timed
