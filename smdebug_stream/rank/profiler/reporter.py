"""The profiler's background thread, which samples the host, reads trace files, and sends spans."""

from __future__ import annotations

import bisect
import contextlib
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from itertools import islice
from typing import Any, Protocol

from ...masking import masked
from ...protocol.messages import Identity
from ...protocol.profiling import Profiling
from .frameworks import SmddpProfiler
from .session import ProfileResult
from .spans import GcSpans, GrowingTrace, RecordedSpan, SpanBuffer
from .system import HostSampler
from .windows import WindowRequest

EVENTS_PER_SECOND = 100
"""The limit on a whole job's "spans" events: the more ranks, the more rarely each sends."""
RANKS_FOR_A_SECOND = 1024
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


class EventSink(Protocol):
    """Where the profiler sends its events, notes and errors. The recorder's `Notes` is one."""

    emit: Callable[[str, dict[str, Any]], None]

    def note(self, text: str) -> None: ...

    def error_guard(self, where: str) -> AbstractContextManager[None]: ...


class Reporter:
    """Sends all that the profiler collects, from its own thread, so that training doesn't wait."""

    _who: Identity

    def __init__(
        self, spool: str, settings: Profiling, step: Callable[[], int], sink: EventSink
    ) -> None:
        self.settings = settings
        self.spans = SpanBuffer()
        self.step_ends: StepEnds = deque(maxlen=STEPS_REMEMBERED)
        self._spool = spool
        self._step = step
        self._sink = sink
        self._collections: GcSpans | None = None
        self._closed_windows: deque[WindowRequest] = deque()
        self._traces: dict[str, GrowingTrace] = {}
        self._thread: threading.Thread | None = None
        self._wake = threading.Event()
        self._is_ending = False
        self._next_sample = self._next_send = 0.0

    # On the training thread

    def start(self, who: Identity) -> None:
        """Start the thread. Call it again whenever the process joins another attempt."""
        self._who = who
        if self._thread:
            return
        self._collections = GcSpans()
        self._thread = threading.Thread(
            target=self._run, name="smdebug-stream-profiler", daemon=True
        )
        self._thread.start()

    def window_opened(self, opened: WindowRequest) -> None:
        if isinstance(opened.session, SmddpProfiler):
            self._follow(str(opened.session.file), "smddp")

    def window_closed(self, opened: WindowRequest) -> None:
        self._closed_windows.append(opened)
        self._wake.set()

    def close(self) -> None:
        """Have the thread send what is left, and wait for it to end."""
        self._is_ending = True
        self._wake.set()
        if self._thread:
            self._thread.join(CLOSING_SECONDS)
        if self._collections:
            self._collections.close()

    # On the reporter's thread

    def _run(self) -> None:
        is_over = False
        while not is_over:
            is_over = self._report_as(self._who)

    def _report_as(self, who: Identity) -> bool:
        """Report until this process changes its rank or closes. Returns whether it has closed."""
        sampler = None
        with contextlib.suppress(OSError):
            sampler = HostSampler(self._spool, who, self._sink.note)
        horovods = os.environ.get("HOROVOD_TIMELINE", "DYNAMIC")  # that word names no file
        if who.rank == 0 and horovods != "DYNAMIC":
            self._follow(horovods, "horovod")
        is_last = False
        while self._who is who:
            self._wake.clear()
            is_last = self._is_ending
            sampling = sampler if self.settings.system_seconds else None
            if sampling:
                with self._sink.error_guard("sampling the host"):
                    self._sample_if_due(sampling, who, is_last)
            with self._sink.error_guard("sending spans"):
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
            least = who.world / RANKS_FOR_A_SECOND if who.world > RANKS_FOR_A_SECOND else 0
            self._next_sample = now + max(self.settings.system_seconds, least)
            if samples := sampler.sample():
                self._sink.emit("system", {"host": who.host, "samples": samples})

    def _send_what_is_due(self, who: Identity, is_last: bool) -> None:
        now = time.monotonic()
        if who.rank == 0:
            for path in self.settings.timelines:
                self._follow(path, "timeline")
        self._read_traces(to_the_end=is_last or bool(self._closed_windows))
        if now >= self._next_send or is_last:
            self._next_send = now + max(1, who.world / EVENTS_PER_SECOND)
            self._send_own_spans()
        while self._closed_windows:
            self._report_window(self._closed_windows.popleft())

    def _send_own_spans(self) -> None:
        spans = self.spans.take()
        pauses = list(self._collections.pauses()) if self._collections else []
        if self.settings.spans:
            spans += [
                RecordedSpan("garbage collection", "gc", start, length) for start, length in pauses
            ]
        self._send(spans)
        if self.spans.overflowed:
            self._sink.note("There were too many spans, and some were left out.")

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
                self._sink.note(f"The timeline {trace.path} can't be read: {error}")

    def _report_window(self, opened: WindowRequest) -> None:
        data = opened.describe()
        try:
            if opened.session:
                data |= self._send_result(opened.session.result(), bool(opened.window.folder))
        except Exception as error:
            data["problem"] = masked(repr(error))[:MAX_PROBLEM_LENGTH]
        if isinstance(opened.session, SmddpProfiler):
            self._read_traces(to_the_end=True)
            self._traces.pop(str(opened.session.file), None)
        opened.remove_scratch()
        self._sink.emit("profile", data)
        if data["problem"] and not opened.request:  # whoever asked is told by the event
            self._sink.note(
                f"The {data['kind']} profile at step {opened.step} is not whole: {data['problem']}."
            )

    def _send_result(self, result: ProfileResult, file_is_kept: bool) -> dict[str, Any]:
        """Sends a window's spans, and returns what its event says of the result."""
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
        ends = self.step_ends.copy()
        placed = (self._with_step(span, ends).to_json() for span in spans)
        sent = 0
        while batch := list(islice(placed, SPANS_PER_EVENT)):
            self._sink.emit("spans", {"spans": batch})
            sent += len(batch)
        return sent

    def _with_step(self, span: RecordedSpan, ends: StepEnds) -> RecordedSpan:
        """Give a span that has no step the first step that ended after the span began."""
        if span.step is not None:
            return span
        index = bisect.bisect(ends, (span.start,))
        if index == len(ends):
            return span._replace(step=ends[-1][1] + 1 if ends else self._step())
        is_forgotten = index == 0 and len(ends) == STEPS_REMEMBERED
        return span if is_forgotten else span._replace(step=ends[index][1])
