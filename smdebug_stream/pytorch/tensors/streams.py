"""Wraps the adapter's CUDA calls (streams, events and copies), so that none can harm the job.

Only Triton's launches are elsewhere.

- Work goes into the stream that the script is using at that point, and so comes in order with
  the script's own. No stream is made to wait for another.
- The training thread never waits. Results reach the host by an async copy, and a `DeviceEvent`
  tells the sender's thread when they have.
- While the script captures a CUDA graph, the hooks do nothing. By default, querying an event on
  *any* thread would invalidate the capture too, so queries run in `_relaxed_capture_mode`.
- torch records an event in a stream as it frees pinned memory. On another thread, that could land
  in a capture. So pinned memory is freed only where we could also begin a copy.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import cuda

from ...events.rows import Array
from ...rank.step.block import NotRecordable

GPU = "cuda"
"""The type of device whose work is queued."""
HAS_CUDA = torch.backends.cuda.is_built()
IN_A_GRAPH = "Steps inside a CUDA graph are not recorded."
MAX_STREAMS = 1024
_RELAXED = 2
"""The driver's CU_STREAM_CAPTURE_MODE_RELAXED."""
_PORTABLE = 1
"""cudaHostRegisterPortable: the memory counts as pinned for every device."""

_known: dict[tuple[int, int], DeviceStream] = {}
_to_free: deque[torch.Tensor] = deque()
"""Pinned tensors that are kept until it is safe to free them."""


def is_capturing() -> bool:
    return HAS_CUDA and cuda.is_initialized() and cuda.is_current_stream_capturing()


def refuse_capture() -> None:
    """Raise during a CUDA graph capture, so that our work doesn't become part of the graph."""
    if is_capturing():
        raise NotRecordable(IN_A_GRAPH)


def gpu_of(tensor: torch.Tensor) -> int | None:
    """The index of the GPU that the tensor is on, or None."""
    return tensor.get_device() if tensor.device.type == GPU else None


def current(index: int) -> DeviceStream:
    """This thread's stream on the device with this index. The host's index is -1."""
    key = index, _handle(index)
    stream = _known.get(key)
    if stream is None:
        if len(_known) >= MAX_STREAMS:
            _known.clear()
        device = torch.device("cuda", index) if index >= 0 else torch.device("cpu")
        stream = _known[key] = DeviceStream(device, *key)
    return stream


class DeviceStream:
    """A CUDA stream, or the host, whose work is done as soon as a call returns."""

    def __init__(self, device: torch.device, index: int, handle: int) -> None:
        self.device = device
        self.index = index
        self.handle = handle
        self.on_gpu = device.type == GPU
        self.own: Any = cuda.current_stream(device) if self.on_gpu else None
        """torch's own object for this stream."""

    def entered(self) -> contextlib.AbstractContextManager[Any]:
        """A context in which this stream and its device are the current ones."""
        return cuda.stream(self.own) if self.on_gpu else contextlib.nullcontext()

    def is_on_current_device(self) -> bool:
        return not self.on_gpu or cuda.current_device() == self.index

    def upload(self, values: Array) -> torch.Tensor:
        """A copy on the device. The stream must be the current one."""
        source = torch.from_numpy(values)
        if not self.on_gpu:
            return source.clone()
        staged = _pinned_like(source).copy_(source)  # a copy from other memory may wait
        return staged.to(self.device, non_blocking=True)


class DeviceEvent:
    """A CUDA event that any thread may query, even while the script captures a graph."""

    def __init__(self, stream: DeviceStream, timed: bool = False) -> None:
        self._event = cuda.Event(enable_timing=timed)
        self.move(stream)

    def move(self, stream: DeviceStream) -> None:
        """Record it again, at the present end of a stream of the same device."""
        self._index = stream.index
        self._has_passed = False
        self._event.record(stream.own)

    def passed(self) -> bool:
        if not self._has_passed:
            with _relaxed_capture_mode(self._index):
                self._has_passed = bool(self._event.query())
        return self._has_passed

    def wait(self) -> None:
        """Block until the device has passed it. Never call this on the training thread."""
        if not self._has_passed:
            with _relaxed_capture_mode(self._index):
                self._event.synchronize()


class CudaClock:
    """Times a step's phases with CUDA events, since the host sees only when work is launched."""

    name = "cuda"

    def __init__(self, index: int) -> None:
        """`index` is the device's."""
        self._index = index
        self._latest: DeviceEvent | None = None

    def stamp(self, reuse: DeviceEvent | None = None) -> DeviceEvent:
        if self._latest and is_capturing():  # a new event would join the script's graph
            return self._latest
        stream = current(self._index)
        if reuse:
            reuse.move(stream)
            return reuse
        self._latest = DeviceEvent(stream, timed=True)
        return self._latest

    def passed(self, stamp: DeviceEvent) -> bool:
        return stamp.passed()

    def between(self, first: DeviceEvent, last: DeviceEvent) -> float:
        with _relaxed_capture_mode(first._index):
            return float(first._event.elapsed_time(last._event)) / 1000


class Download:
    """An asynchronous copy of a tensor to the host. The stream must be the current one."""

    def __init__(self, tensor: torch.Tensor, stream: DeviceStream) -> None:
        self._event: DeviceEvent | None = None
        if stream.on_gpu:
            _to_free.clear()
            self._host = _pinned_like(tensor)
            self._host.copy_(tensor, non_blocking=True)
            self._event = DeviceEvent(stream)
        else:
            self._host = tensor.to("cpu", copy=True)

    def ready(self) -> bool:
        return self._event is None or self._event.passed()

    def result(self) -> torch.Tensor:
        """The copy, in memory that is not pinned. It blocks unless `ready`."""
        if self._event is None:
            return self._host
        self._event.wait()
        return self._host.clone()

    def __del__(self, keep: Callable[[torch.Tensor], None] = _to_free.append) -> None:
        if self._event is not None:
            keep(self._host)


def pin(memory: torch.Tensor) -> None:
    """Page-lock memory that we have allocated, so that a copy to it doesn't make the host wait."""
    cuda.check_error(cuda.cudart().cudaHostRegister(memory.data_ptr(), memory.nbytes, _PORTABLE))


def unpin(memory: torch.Tensor) -> None:
    cuda.check_error(cuda.cudart().cudaHostUnregister(memory.data_ptr()))


def _handle(index: int) -> int:
    """The current stream's raw handle. `cuda.current_stream` costs about as much as a launch."""
    return int(torch._C._cuda_getCurrentRawStream(index)) if index >= 0 else 0


def _pinned_like(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty_like(tensor, device="cpu", pin_memory=True)


def relaxed_capture_mode() -> contextlib.AbstractContextManager[None]:
    """A context in which another thread may query any CUDA event without spoiling a capture."""
    indices = [index for index, _ in list(_known) if index >= 0]
    return _relaxed_capture_mode(indices[0]) if indices else contextlib.nullcontext()


def memory_of(index: int) -> tuple[int, int]:
    """The bytes that tensors take on a GPU, and all that it has. The allocator keeps the count."""
    counts = cuda.memory_stats_as_nested_dict(index)
    held = counts.get("allocated_bytes", {}).get("all", {}).get("current", 0)
    return int(held), int(cuda.get_device_properties(index).total_memory)


@contextlib.contextmanager
def _relaxed_capture_mode(index: int) -> Iterator[None]:
    """Tell CUDA that this thread's calls have nothing to do with any capture that is under way.

    The device is named too, since a thread's first call would else make a context on device 0.
    """
    mode = ctypes.c_int(_RELAXED)
    with cuda.device(index):
        has_failed = _swap_capture_mode(mode)
        if has_failed:  # this thread has no context yet
            cuda.set_device(index)
            has_failed = _swap_capture_mode(mode)
        try:
            yield
        finally:
            if not has_failed:
                _swap_capture_mode(mode)


def _swap_capture_mode(mode: ctypes.c_int) -> int:
    """Swap `mode` with this thread's capture mode. Returns CUDA's error code."""
    driver = _driver()
    return int(driver.cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))) if driver else 0


@functools.cache
def _driver() -> ctypes.CDLL | None:
    try:
        return ctypes.PyDLL("libcuda.so.1")  # which keeps the GIL, for a call this short
    except OSError:  # a GPU of another make
        return None
