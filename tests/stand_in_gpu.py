"""A stand-in for as much of `torch.cuda` as the adapter and the GPU's checks call.

CPU tensors then take the way of a GPU's: streams, events, downloads and the CUDA clock. The work
is done at once, so this can't show that streams are in the right order. It does keep CUDA's rules:

- An event is passed only when the work before it in its stream would be done: see `_sleep`.
- A capture is spoilt by an event that is recorded in it, by pinned memory that is made during it,
  and by a question about any event from a thread that has not relaxed its capture mode.
"""

import contextlib
import itertools
import threading
import time
from types import SimpleNamespace
from unittest import mock

import torch

from smdebug_stream.pytorch.adapter import WRAPPERS
from smdebug_stream.pytorch.tensors import streams
from smdebug_stream.pytorch.tensors.reader import TensorReader

CYCLES_A_SECOND = 2e9
MEMORY = 80 * 10**9
_GLOBAL_MODE = 0
_HOST = -1
_handles = itertools.count(1)


class Stream:
    def __init__(self):
        self.cuda_stream = next(_handles)
        self.stall = SimpleNamespace(until=0.0)
        """The latest `_sleep`. A test may end it early."""

    def wait_stream(self, other):
        self.stall = max(self.stall, other.stall, key=lambda stall: stall.until)


class StandIn:
    Stream = Stream

    def __init__(self):
        self.allocated = 0
        self.pinned = set()
        self.waits = []
        """The threads that have waited for an event."""
        self._default = Stream()
        self._streams = {self._default}
        self._thread = threading.local()
        self._capturing = None
        self._spoilt_by = []
        gpu = self

        class Event:
            def __init__(self, enable_timing=False):
                self._is_timed = enable_timing

            def record(self, stream=None):
                stream = stream or gpu.current_stream()
                if stream is gpu._capturing:
                    gpu._spoilt_by.append("an event")
                self._at, self._stall = time.perf_counter(), stream.stall

            @property
            def _time(self):
                return max(self._at, self._stall.until)

            def query(self):
                gpu._asks()
                return time.perf_counter() >= self._time

            def synchronize(self):
                while not self.query():
                    gpu.waits.append(threading.current_thread())
                    time.sleep(0.01)

            def elapsed_time(self, last):
                if not (self._is_timed and last._is_timed and self.query() and last.query()):
                    raise RuntimeError("both events must be timed, and completed")
                return (last._time - self._time) * 1000

        class CUDAGraph:
            """Its work is done as it is captured, and a replay does none."""

            def capture_begin(self):
                gpu._capturing = gpu.current_stream()

            def capture_end(self):
                gpu._capturing = None
                if gpu._spoilt_by:
                    raise RuntimeError(f"the capture was spoilt by {gpu._spoilt_by[0]}")

            replay = WRAPPERS["torch.graph_replay"](lambda self: None)

        self.Event = Event
        self.CUDAGraph = CUDAGraph

    def is_initialized(self):
        return True

    def current_device(self):
        return _HOST

    def device(self, index):
        return contextlib.nullcontext()

    def current_stream(self, device=None):
        return getattr(self._thread, "stream", self._default)

    @contextlib.contextmanager
    def stream(self, stream):
        before = self.current_stream()
        self._thread.stream = stream
        self._streams.add(stream)
        try:
            yield
        finally:
            self._thread.stream = before

    def is_current_stream_capturing(self):
        return self.current_stream() is self._capturing

    def _sleep(self, cycles):
        stream = self.current_stream()
        begins = max(time.perf_counter(), stream.stall.until)
        stream.stall = SimpleNamespace(until=begins + cycles / CYCLES_A_SECOND)

    def synchronize(self):
        until = max(stream.stall.until for stream in self._streams)
        time.sleep(max(until - time.perf_counter(), 0))

    def reset_peak_memory_stats(self):
        pass

    def max_memory_allocated(self):
        return 0

    def memory_stats_as_nested_dict(self, device):
        return {"allocated_bytes": {"all": {"current": self.allocated}}}

    def get_device_properties(self, device):
        return SimpleNamespace(total_memory=MEMORY)

    def get_rng_state(self, device):
        return torch.get_rng_state()

    def set_rng_state(self, state, device):
        torch.set_rng_state(state)

    def set_sync_debug_mode(self, mode):
        pass

    def _asks(self):
        if self._capturing and getattr(self._thread, "mode", _GLOBAL_MODE) == _GLOBAL_MODE:
            self._spoilt_by.append(f"a question from {threading.current_thread().name}")

    def _swap_capture_mode(self, mode):
        before = getattr(self._thread, "mode", _GLOBAL_MODE)
        self._thread.mode, mode.value = mode.value, before
        return 0

    def _pinned_like(self, tensor):
        if self._capturing:
            self._spoilt_by.append("pinned memory")
        return torch.empty_like(tensor)


@contextlib.contextmanager
def stand_in_gpu():
    gpu = StandIn()
    in_streams = mock.patch.multiple(
        streams,
        cuda=gpu,
        GPU="cpu",
        HAS_CUDA=True,
        _known={},
        _handle=lambda index: gpu.current_stream().cuda_stream,
        _pinned_like=gpu._pinned_like,
        pin=lambda memory: gpu.pinned.add(memory.data_ptr()),
        unpin=lambda memory: gpu.pinned.remove(memory.data_ptr()),
        _swap_capture_mode=gpu._swap_capture_mode,
    )
    with in_streams, mock.patch.object(TensorReader, "on_host", ()):
        yield gpu
