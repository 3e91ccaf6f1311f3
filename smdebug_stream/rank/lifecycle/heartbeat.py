"""Builds a rank's heartbeats, which say where the training thread is and how long it has idled.

A GPU lags behind the training thread. When the GPU hangs in a collective, that thread runs on,
often into the next step, and then spins in whichever call first needs a result. So while the device
has queued work, the heartbeat gives the *device's* step and phase, and each block that the device
finishes counts as progress.
"""

from __future__ import annotations

import sys
import threading
import traceback
from collections import deque
from collections.abc import Callable
from time import monotonic, process_time
from typing import NamedTuple

from ...protocol.messages import Collective, Heartbeat
from ..crash.exceptions import format_error
from ..crash.stacks import format_stack
from ..step.phases import Timeline

STACK_AFTER = 2.0
"""Seconds without progress, after which a heartbeat carries the stack."""
MAX_INTERVAL = 3.0
"""Heartbeats come every second. A longer gap may be a suspension, which is no idle time."""
UNUSUAL_IDLE_FACTOR = 1.5
"""A rank that idles this many times as long as it last did also reports its pending collective."""
UNUSUAL_IDLE_SECONDS = 20.0
"""Once idle this long it reports the collective in any case, in time for the `hang` rule."""
MAX_FRAMES = 60
MAX_ERROR_LENGTH = 500
MIN_INTERVAL = 1e-3
MAX_QUEUED = 2048
"""How many unfinished steps are tracked. A CUDA stream can't queue that many."""


class DeviceWork(NamedTuple):
    """A step or a CUDA graph replay that was queued on the device, and may not have finished."""

    step: int
    mode: str
    timeline: Timeline


class HeartbeatSource:
    """Tracks the training thread's progress, for the sender's thread to read as a heartbeat."""

    def __init__(self) -> None:
        self.mode = "train"
        self.phase = "input"
        self.thread = threading.get_ident()
        """The id of the training thread."""
        self.between_tasks = False
        """Whether this is a Ray actor whose training thread has nothing to do."""
        self.pending_collective: Callable[[float], Collective | None] = lambda idle: None
        """Given the idle seconds, finds the collective that the rank waits in. Set by adapters."""
        self._previous_idle = 0.0
        self._step_at_last_read = 0
        self._error_at_last_read = self._survived_error = 0
        """Ids of exceptions. If training goes on inside an `except`, that one is not reported."""
        self._progress_at = self._read_at = monotonic()
        self._cpu_seconds = process_time()
        self._idle = 0.0
        self._queued: deque[DeviceWork] = deque(maxlen=MAX_QUEUED)

    def progress(self) -> None:
        self._progress_at = monotonic()

    def expect(self, work: DeviceWork) -> None:
        """Track work that the training thread has queued, until the device has finished it."""
        self._queued.append(work)

    def read(self, step: int, under_way: Timeline | None = None) -> Heartbeat:
        on_device = self._follow_device(step, under_way)
        now = monotonic()
        cpu_seconds = process_time()
        cores = (cpu_seconds - self._cpu_seconds) / max(now - self._read_at, MIN_INTERVAL)
        progress_at = self._progress_at
        if progress_at > self._read_at:
            self._previous_idle = self._idle if self._step_at_last_read else 0.0  # not the start-up
            self._idle = 0.0
            self._survived_error = self._error_at_last_read
        since = max(progress_at, self._read_at)
        idle = self._idle = self._idle + min(max(now - since, 0.0), MAX_INTERVAL)
        self._read_at, self._step_at_last_read = now, step
        self._cpu_seconds = cpu_seconds
        is_unusual = idle >= max(
            STACK_AFTER, min(UNUSUAL_IDLE_FACTOR * self._previous_idle, UNUSUAL_IDLE_SECONDS)
        )
        error = self._error_in_flight()
        error_text = None
        if error and idle >= STACK_AFTER:
            error_text = format_error(error, MAX_ERROR_LENGTH).encode(errors="replace").decode()
        step, mode, phase = on_device or (step, self.mode, self.phase)
        return Heartbeat(
            step=step,
            mode=mode,
            phase=phase,
            idle=idle,
            cpu=0.0 if on_device else round(cores, 2),  # spinning on the device is no work
            stack=self._stack() if idle >= STACK_AFTER else None,
            collective=self.pending_collective(idle) if is_unusual else None,
            error=error_text,
            between_tasks=self.between_tasks,
        )

    def _error_in_flight(self) -> Exception | None:
        found = sys._current_exceptions().get(self.thread)
        error = found[1] if isinstance(found, tuple) else found  # a tuple before Python 3.12
        self._error_at_last_read = id(error)
        is_new = id(error) != self._survived_error
        return error if isinstance(error, Exception) and is_new else None

    def _follow_device(self, step: int, under_way: Timeline | None) -> tuple[int, str, str] | None:
        """The device's step, mode and phase, or None if it has caught up with the host."""
        try:
            for _ in range(len(self._queued)):
                work = self._queued[0]
                if phase := work.timeline.phase_on_device():
                    return work.step, work.mode, phase
                self._queued.popleft()
                self.progress()
            phase = under_way.phase_on_device() if under_way else None
        except RuntimeError:  # after the job's own CUDA error, every call fails
            return None
        return (step, self.mode, phase) if phase else None

    def _stack(self) -> list[str]:
        """The training thread's calls, innermost last."""
        frame = sys._current_frames().get(self.thread)
        return format_stack(traceback.walk_stack(frame))[:MAX_FRAMES][::-1] if frame else []
