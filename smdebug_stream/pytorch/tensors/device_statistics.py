"""Computes statistics of tensors on a GPU, without synchronizing with it.

Each CUDA stream has its own readers, with memory that no other stream touches. So a tensor is read
after the work that made it, and before any that changes it. When the block ends, each stream's
results go to the host in one asynchronous copy.

The Triton kernel reads all that it can, and torch's own operations read the rest. After the first
error from Triton they read everything, beginning with the tensors of the call that failed.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from contextlib import nullcontext

import torch

from ...rank.step.block import PendingRows
from . import streams
from .streams import DeviceStream
from .torch_reader import LEFT_OUT, TorchReader
from .triton_reader import Item, TensorAddresses, TritonReader

MAX_READERS_BY_STREAM = 4
"""On one device. It bounds our memory there, however many streams the script uses."""
MAX_REASON_LENGTH = 200
NO_TRITON = "The Triton kernel can't be used, so slower operations of torch take its place: {}"
ROWS_LOST = "The Triton kernel failed, and some tensors of that step are not recorded."


class StreamReaders:
    """The Triton reader of one CUDA stream, and the fallback that uses torch's operations."""

    def __init__(self, stream: DeviceStream) -> None:
        self.stream = stream
        self.triton: TritonReader | None = None
        self.torch = TorchReader(stream)
        self.is_used = False
        """Whether it has read anything since its last download."""


class DeviceStatistics:
    """Sends each tensor to the readers of the current stream, and downloads their results.

    It works on one block at a time. It has a lock, since autograd has a thread for each device.
    """

    def __init__(self, note: Callable[..., None]) -> None:
        self.gpu: int | None = None
        """The index of the first GPU on which a tensor was read."""
        self._note = note
        self._uses_triton = True
        self._readers_by_stream: dict[DeviceStream, StreamReaders] = {}
        """In the order of first use, so that the oldest is dropped first."""
        self._sent: list[PendingRows] = []
        self._lock = threading.RLock()

    def add(self, items: Sequence[Item], hashed: bool) -> None:
        """Read each tensor as it is at this point of its device's current stream."""
        by_device: dict[int, list[Item]] = {}
        for item in items:
            by_device.setdefault(item[0].get_device(), []).append(item)
        for index, own in by_device.items():
            tensors, slots = zip(*own, strict=True)
            self.add_on_device(index, tensors, slots, hashed)

    def add_one(
        self, tensor: torch.Tensor, slot: int, address: int, count: int, kind: int, hashed: bool
    ) -> None:
        """Like `add`, and quicker, for a tensor whose cells lie side by side at `address`."""
        stream = streams.current(tensor.get_device())
        with self._lock:
            readers = self._readers_by_stream.get(stream)
            if readers and readers.triton and self._uses_triton and stream.is_on_current_device():
                batch = readers.triton.batch
                if batch.room:
                    readers.is_used = True
                    try:
                        batch.read_one(slot, address, count, kind, hashed)
                        return
                    except Exception as error:
                        self._disable_triton(error)
        self.add([(tensor, slot)], hashed)

    def start_download(self) -> list[PendingRows]:
        with self._lock:
            try:
                streams.refuse_capture()
                for readers in self._readers_by_stream.values():
                    self._download(readers)
                return self._sent
            except BaseException:
                self._readers_by_stream.clear()  # or their rest would land in the next block
                raise
            finally:
                self._sent = []

    def add_on_device(
        self,
        index: int,
        tensors: Sequence[torch.Tensor],
        slots: Sequence[int],
        hashed: bool,
        columns: TensorAddresses | None = None,
    ) -> None:
        """Like `add`, on one device. It is quicker with `columns` of dtypes that Triton reads."""
        with self._lock:
            readers = self._readers_of(streams.current(index))
            readers.is_used = True
            stream = readers.stream
            with nullcontext() if stream.is_on_current_device() else stream.entered():
                done: set[int] = set()
                items = zip(tensors, slots, strict=True)
                if self._uses_triton:
                    try:
                        readers.triton = readers.triton or TritonReader(stream)
                        if columns:
                            readers.triton.read_columns(columns, slots, hashed, done)
                        else:
                            readers.triton.read(zip(tensors, slots, strict=True), hashed, done)
                    except Exception as error:
                        self._disable_triton(error)
                if len(done) < len(slots):
                    readers.torch.read([item for item in items if item[1] not in done], hashed)
            if readers.torch.has_left_out:
                self._note(LEFT_OUT)

    def _readers_of(self, stream: DeviceStream) -> StreamReaders:
        if stream not in self._readers_by_stream:
            others = [other for other in self._readers_by_stream if other.device == stream.device]
            if len(others) >= MAX_READERS_BY_STREAM:
                self._download(self._readers_by_stream.pop(others[0]))
            self._readers_by_stream[stream] = StreamReaders(stream)
            if stream.on_gpu and self.gpu is None:
                self.gpu = stream.index
        return self._readers_by_stream[stream]

    def _download(self, readers: StreamReaders) -> None:
        if not readers.is_used:
            return
        readers.is_used = False
        with readers.stream.entered():
            if readers.triton:
                try:
                    self._sent += readers.triton.start_download()
                except Exception as error:
                    self._disable_triton(error)
                    self._note(ROWS_LOST)
                if not self._uses_triton:
                    readers.triton = None
            self._sent += readers.torch.start_download()

    def _disable_triton(self, error: Exception) -> None:
        if self._uses_triton:
            self._uses_triton = False
            reason = " ".join(f"{type(error).__name__}: {error}".split())
            self._note(NO_TRITON.format(reason[:MAX_REASON_LENGTH]), "cost")
