"""The profiler's interface to the recorder and the training thread.

That thread only notes times, and opens and closes windows. `reporter.py` does the rest, on a thread
of its own.
"""

from __future__ import annotations

import json
import os
import threading
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from ...masking import masked
from ...protocol.link import Link, canonical
from ...protocol.messages import Identity
from ...protocol.profiling import Profiling, Window
from .frameworks import TorchProfiler
from .reporter import EventSink, Reporter
from .spans import (
    MIN_SPAN_SECONDS,
    RecordedSpan,
    SpanArguments,
    add_loader_listener,
    remove_loader_listener,
    truncated_args,
)
from .windows import Windows

TENSORBOARD_REQUEST = "tensorboard.json"
"""The file, in the host's spool folder, that asks the launcher to export to TensorBoard."""
MAX_SECONDS = 1e11
"""A start or a duration above this is in another unit than seconds."""


class Profiler:
    """Collects one rank's spans, and takes requests for detailed profiles."""

    def __init__(
        self, link: Link, settings: Profiling, step: Callable[[], int], sink: EventSink
    ) -> None:
        """`step` gives the training step that is under way."""
        self._link = link
        self._step = step
        self._sink = sink
        self._reporter = Reporter(link.spool, settings, step, sink)
        self._windows = Windows(self._reporter.window_opened, self._reporter.window_closed)
        self._rank: int | None = None
        self._is_over = False
        self._last_wait_step = -1
        self.configure(settings)
        with sink.error_guard("attaching the profiler"):
            add_loader_listener(self._loader_returned)
            TorchProfiler.watch_the_script()

    # On any thread

    def configure(self, settings: Profiling) -> None:
        self._settings = self._reporter.settings = settings
        for window in settings.windows:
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
        if self._is_over or not self._settings.spans:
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
            step=self._step() if step is None else step,
            track=threading.current_thread().name,
            args=truncated_args(args) if args else None,
        )
        self._reporter.spans.add(span)

    def export_tensorboard(self, directory: str | os.PathLike[str] | None) -> None:
        """Ask this host's launcher to write TensorBoard files, by default in the run's folder."""
        if not self._link.agent:
            self._sink.note(
                "No TensorBoard files are written from this host: use `smdebug-stream export`."
            )
            return
        with self._sink.error_guard("asking for TensorBoard's files"):
            draft = Path(self._link.spool, f"{os.getpid()}.draft")
            draft.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            folder = canonical(directory) if directory else ""
            if folder.startswith("/"):  # the script may look for it before any step is stored
                Path(folder).mkdir(parents=True, exist_ok=True)
            draft.write_text(json.dumps(folder))
            draft.replace(draft.with_name(TENSORBOARD_REQUEST))

    # On the training thread

    def start(self, who: Identity) -> None:
        self._rank = who.rank
        self._reporter.start(who)

    def block_begins(self, framework: str, mode: str, step: int, batch: int) -> None:
        """Open and close the windows that are due. `framework` is the one that trains."""
        if (self._windows.open or self._windows.waiting) and self._rank is not None:
            with self._sink.error_guard("opening a profile's window"):
                self._windows.advance(self._rank, framework, step, mode, batch)

    def step_ends(self, step: int) -> None:
        self._reporter.step_ends.append((time.time(), step))

    def close_windows(self) -> None:
        self._windows.close_all(self._step())

    def close(self) -> None:
        self.forget()
        self.close_windows()
        self._reporter.close()

    def forget(self) -> None:
        """Take no more spans. That is all that a forked child must do."""
        self._is_over = True
        remove_loader_listener(self._loader_returned)

    def _loader_returned(self, name: str, began: float, args: SpanArguments) -> None:
        """Record a DataLoader's span. Of a step's very short waits, only the first is kept."""
        duration = max(time.time() - began, 0)
        step = self._step()
        if name == "wait":
            if duration < MIN_SPAN_SECONDS and step == self._last_wait_step:
                return
            self._last_wait_step = step
        if self._settings.spans:
            span = RecordedSpan(
                f"DataLoader {name}", "dataloader", began, duration, step, args=args
            )
            self._reporter.spans.add(span)
