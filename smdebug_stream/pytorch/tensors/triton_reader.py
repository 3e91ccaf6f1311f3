"""Computes statistics on a GPU with the Triton kernel, which reads each tensor in place."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
import torch

from ...events import rows as R
from ...rank.kernels import load_triton, reducer
from .streams import DeviceStream, Download

KINDS = {
    torch.float32: reducer.FLOAT32,
    torch.bfloat16: reducer.BFLOAT16,
    torch.float16: reducer.FLOAT16,
    torch.float8_e4m3fn: reducer.FLOAT8_E4M3,
    torch.float8_e5m2: reducer.FLOAT8_E5M2,
    torch.float64: reducer.FLOAT64,
    torch.int64: reducer.INT64,
    torch.int32: reducer.INT32,
    torch.int16: reducer.INT16,
    torch.int8: reducer.INT8,
    torch.uint8: reducer.UINT8,
    torch.bool: reducer.UINT8,
}
MAX_TABLES = 8
"""How many of the kernel's argument tables, which list the tensors to read, stay on the device.

Those for weights and gradients are the same at each step. A kernel may still read an evicted table.
That is safe, as only its own stream can reuse the memory.
"""

Item = tuple[torch.Tensor, int]
"""A tensor that has values, and its slot in the block."""


class TensorAddresses(NamedTuple):
    """The addresses, sizes and dtypes of several plain, non-empty tensors on one device."""

    device: int
    """Its index. The host's is -1."""
    addresses: list[int]
    counts: tuple[int, ...]
    dtypes: list[torch.dtype]


class PendingBatch:
    """One batch of the kernel's results, while they are being copied to the host."""

    def __init__(self, download: Download, slots: list[int]) -> None:
        self.ready = download.ready
        self._download = download
        self._slots = slots

    def fill(self, rows: R.Array) -> None:
        rows[self._slots] = self._download.result().numpy().reshape(-1, R.WIDTH)


class TritonReader:
    """Launches the Triton kernel on one stream's tensors, and collects the results.

    The constructor raises if Triton can't be used. So may any call, and `read` says how far it got.
    """

    def __init__(self, stream: DeviceStream) -> None:
        self._stream = stream
        self._kernel: Any = load_triton(for_host_memory=stream.device.type == "cpu")
        self._launch = self._kernel.launcher(stream.index, stream.handle)
        self._upload_table = functools.lru_cache(MAX_TABLES)(
            lambda data: stream.upload(np.frombuffer(data, np.uint8).copy())
        )
        self._keys = stream.upload(self._kernel.KEYS.view(np.int32))
        cells = self._kernel.WORKSPACE_CELLS
        self._workspace = torch.empty(cells, dtype=torch.float64, device=stream.device)
        self.batch = self._new_batch()
        self._sent: list[PendingBatch] = []
        self.batch.warm_up()

    def read(self, items: Iterable[Item], hashed: bool, done: set[int]) -> None:
        """Read the tensors that the kernel can, and add their slots to `done`."""
        kernel = self._kernel
        groups = defaultdict(list)
        for tensor, slot in items:
            kind = KINDS.get(tensor.dtype)
            address = tensor.data_ptr()
            if kind is None or not address or tensor.is_neg():
                continue
            shape = () if tensor.is_contiguous() else _shape_of(tensor, in_order=hashed)
            if len(shape) <= kernel.MAX_DIMENSIONS:
                layout = kernel.STRIDED if shape else kernel.layout_at([address])
                groups[kind, layout].append((slot, address, tensor.numel(), shape))
        for (kind, layout), group in groups.items():
            *columns, shapes = zip(*group, strict=True)
            alike = kernel.TensorGroup(kind, layout, *columns, shapes if any(shapes) else ())
            self._read_alike(alike, hashed, done)

    def read_columns(
        self, columns: TensorAddresses, slots: Sequence[int], hashed: bool, done: set[int]
    ) -> None:
        """Like `read`, for ordinary tensors of the `KINDS`."""
        dtypes = dict.fromkeys(columns.dtypes)
        for dtype in dtypes:
            own: Any = slots, columns.addresses, columns.counts
            if len(dtypes) > 1:
                is_own = [each is dtype for each in columns.dtypes]
                own = [tuple(compress(column, is_own)) for column in own]
            layout = self._kernel.layout_at(own[1])
            self._read_alike(self._kernel.TensorGroup(KINDS[dtype], layout, *own), hashed, done)

    def _read_alike(self, tensors: Any, hashed: bool, done: set[int]) -> None:
        while tensors.slots:
            if not self.batch.room:
                self._end_batch()
            room = self.batch.room
            now, tensors = tensors.part(slice(room)), tensors.part(slice(room, None))
            self.batch.read_many(now, hashed)
            done.update(now.slots)

    def start_download(self) -> list[PendingBatch]:
        self._end_batch()
        sent, self._sent = self._sent, []
        return sent

    def _new_batch(self) -> Any:
        addresses = self._workspace.data_ptr(), self._keys.data_ptr()
        upload = self._upload_table
        return self._kernel.Batch(self._launch, lambda data: upload(data).data_ptr(), *addresses)

    def _end_batch(self) -> None:
        batch = self.batch
        if batch.slots:
            self.batch = self._new_batch()
            batch.merge()
            rows = self._workspace[: len(batch.slots) * R.WIDTH]
            self._sent.append(PendingBatch(Download(rows, self._stream), batch.slots))


def _shape_of(tensor: torch.Tensor, in_order: bool) -> tuple[tuple[int, int], ...]:
    """Sizes and strides, innermost first, and as few as will do."""
    dimensions = [pair for pair in zip(tensor.shape, tensor.stride(), strict=True) if pair[0] > 1]
    dimensions.reverse()
    if not in_order:  # so the cells of a transposed tensor lie side by side
        dimensions.sort(key=lambda pair: pair[1])
    joined: list[tuple[int, int]] = []
    for size, stride in dimensions:
        if joined and stride == joined[-1][0] * joined[-1][1]:
            joined[-1] = joined[-1][0] * size, joined[-1][1]
        else:
            joined.append((size, stride))
    return () if joined == [(tensor.numel(), 1)] else tuple(joined)
