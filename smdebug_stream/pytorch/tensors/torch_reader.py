"""Computes statistics on a GPU with torch's own operations, where the Triton kernel can't.

A *small* tensor gets every statistic and its fingerprint. It is copied into a bucket, cut into
*lines* of equal width, and a full bucket is reduced line by line with a fixed number of operations.

That would take thousands of operations for a *large* one. So it gets the five reductions that need
no copy, and `LEFT_OUT` says what they can't give. No memory grows with a tensor's size.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ...events import rows as R
from ...rank.kernels import fingerprint as F
from .streams import DeviceStream, Download

LARGEST_SMALL = 1 << 18
BUCKET_BYTES = 2 << 20
LINE = 2 * F.BLOCK
WIDENED_CELLS = 1 << 22
"""A large tensor that torch can't reduce as it is, such as one of integers, is widened in parts."""
MAX_VIEWS = 20_000
MAX_RESULTS = 256
"""How many results of buckets or large tensors may wait on the device for the block to end."""
MIN_SCALE = 1e-300
LOW_HALF = 0xFFFFFFFF
LEFT_OUT = (
    f"Where the Triton kernel is not used, a tensor of over {LARGEST_SMALL:,} values gets no"
    " fingerprint, its sums are rounded, and its NaNs and infinities are found but not counted."
)

SLOT, START, LENGTH, HASHED = range(4)
"""The columns of an array of tensors or lines. `START` is the first cell's index in its tensor."""
_SUMMED_AS = {
    torch.float16: torch.float32,
    torch.bfloat16: torch.float32,
    torch.float32: torch.float32,
    torch.float64: torch.float64,
}
"""On a GPU, torch widens these as it reads them."""


class LineStatistics(NamedTuple):
    """The statistics of each line of a bucket, and which tensor each line belongs to."""

    results: torch.Tensor
    """On the device: a row for each line, as the bits of its cells."""
    lines: R.Array


def wide_type(dtype: torch.dtype) -> torch.dtype:
    if dtype.is_floating_point:
        return torch.float64 if dtype == torch.float64 else torch.float32
    return torch.int64


def _lines_for(length: Any) -> Any:
    return (length + LINE - 1) // LINE


def _cut_into_lines(pieces: R.Array) -> R.Array:
    counts = _lines_for(pieces[:, LENGTH])
    lines = np.repeat(pieces, counts, axis=0)
    first_of_piece = np.repeat(np.cumsum(counts) - counts, counts)
    cells_before = (np.arange(len(lines)) - first_of_piece) * LINE
    lines[:, START] += cells_before
    lines[:, LENGTH] = np.minimum(lines[:, LENGTH] - cells_before, LINE)
    return lines


class Bucket:
    """A device buffer that many small tensors are copied into, to be reduced together."""

    def __init__(self, stream: DeviceStream, dtype: torch.dtype) -> None:
        self.used = 0
        self.size = BUCKET_BYTES // dtype.itemsize
        self._stream = stream
        self._pieces: list[tuple[int, int, int, bool]] = []
        self._views: dict[tuple[int, torch.Size], torch.Tensor] = {}
        """By place and shape. They are the same at each step, and making one is an operation."""
        self._targets: list[torch.Tensor] = []
        self._sources: list[torch.Tensor] = []
        keys = np.outer(F.strides(np.arange(LINE // F.BLOCK)), F.KEYS).reshape(-1)
        with torch.inference_mode(False):
            self._cells = torch.zeros(self.size, dtype=dtype, device=stream.device)
            self._keys = stream.upload(keys.view(np.int64))
            self._columns = torch.arange(LINE, device=stream.device)

    @property
    def room(self) -> int:
        return self.size - self.used

    def put(self, tensor: torch.Tensor, slot: int, hashed: bool) -> None:
        """Give the tensor a place. `copy_in` copies it there."""
        key, length = (self.used, tensor.shape), tensor.numel()
        if key not in self._views:
            if len(self._views) > MAX_VIEWS:
                self._views.clear()
            with torch.inference_mode(False):
                place = self._cells[self.used : self.used + length]
                self._views[key] = place.view(tensor.shape)
        self._targets.append(self._views[key])
        self._sources.append(tensor)
        self._pieces.append((slot, 0, length, hashed))
        self.used += _lines_for(length) * LINE

    def copy_in(self) -> None:
        targets, self._targets = self._targets, []
        sources, self._sources = self._sources, []
        try:
            if targets:
                torch._foreach_copy_(targets, sources)
        except BaseException:
            del self._pieces[-len(targets) :]  # their places hold other tensors' values
            self.used = LINE * sum(_lines_for(piece[LENGTH]) for piece in self._pieces)
            raise

    def reduce(self) -> LineStatistics:
        """Compute the statistics of each line, and empty the bucket."""
        self.copy_in()
        lines = _cut_into_lines(np.array(self._pieces, dtype=np.int64))
        cells = self._cells[: self.used].view(-1, LINE)
        self._pieces = []
        self.used = 0

        length = self._stream.upload(lines[:, LENGTH].copy())
        real = self._columns < length[:, None]  # the rest of a line is padding
        results = self._describe(cells, real, length).view(torch.int64)
        digest = self._hash(cells, real) if lines[:, HASHED].any() else length
        return LineStatistics(torch.cat([results, digest[:, None]], 1), lines)

    def _describe(
        self, cells: torch.Tensor, real: torch.Tensor, length: torch.Tensor
    ) -> torch.Tensor:
        """All columns of a row before the fingerprint. The host fills in the entry and L2."""
        left_out = ~(real & cells.isfinite())
        finite = LINE - left_out.sum(1)
        nans = (real & cells.isnan()).sum(1)
        values = cells.to(torch.float64, copy=True)  # the one large copy, which is reused below
        low = values.masked_fill_(left_out, torch.inf).amin(1)
        high = values.masked_fill_(left_out, -torch.inf).amax(1)
        zeros = (values == 0).sum(1)
        l1 = torch.linalg.vector_norm(values.masked_fill_(left_out, 0), 1, dim=1)
        mean = values.sum(1) / finite
        scale = torch.maximum(low.abs(), high.abs()).clamp_min(MIN_SCALE)
        deviations = values.sub_(mean[:, None]).div_(scale[:, None]).masked_fill_(left_out, 0)
        std = torch.linalg.vector_norm(deviations, dim=1) * scale / finite.double().sqrt()
        counts = torch.stack([length, length, nans, length - finite - nans, zeros], 1).double()
        measures = torch.stack([low, high, mean, std, l1, l1], 1)
        return torch.cat([counts, measures], 1)

    def _hash(self, cells: torch.Tensor, real: torch.Tensor) -> torch.Tensor:
        if cells.dtype == torch.float32:
            words = cells.view(torch.int32).long() & LOW_HALF
        else:
            words = cells.view(torch.int64)
            words = words ^ ((words >> 32) & LOW_HALF)
        return words.mul_(real).mul_(self._keys).sum(1)


class PendingLines:
    """The statistics of small tensors' lines, while they are being copied to the host."""

    def __init__(self, reduced: list[LineStatistics], stream: DeviceStream) -> None:
        self._lines = np.concatenate([each.lines for each in reduced])
        self._download = Download(torch.cat([each.results for each in reduced]), stream)
        self.ready = self._download.ready

    def fill(self, rows: R.Array) -> None:
        """Merge each tensor's lines into its slot."""
        order = np.argsort(self._lines[:, SLOT], kind="stable")
        lines = self._lines[order]
        parts = self._download.result().numpy()[order].view(np.float64)
        finite = parts[:, R.COUNT] - parts[:, R.NANS] - parts[:, R.INFS]
        parts[finite == 0, R.MIN : R.STD + 1] = np.nan
        parts[:, R.L2] = np.hypot(parts[:, R.MEAN], parts[:, R.STD]) * np.sqrt(finite)

        firsts = np.flatnonzero(np.diff(lines[:, SLOT], prepend=-1))
        merged = R.pool(parts, firsts)
        strides = F.strides(lines[:, START] // F.BLOCK)
        digests = np.add.reduceat(R.fingerprints(parts) * strides, firsts)
        digests += np.uint64(F.SEED) * (merged[:, R.COUNT] + 1).astype(np.uint64)
        R.fingerprints(merged)[:] = np.where(lines[firsts, HASHED], digests, np.uint64(0))
        rows[lines[firsts, SLOT]] = merged


class TensorSums(NamedTuple):
    """The reductions of a large tensor, or of a part of one, still on the device."""

    slot: int
    length: int
    results: tuple[torch.Tensor, ...]
    """Single values: its least, its greatest, its sum, and its norms of order 0, 1 and 2."""


def _sum_up(tensor: torch.Tensor, slot: int) -> TensorSums:
    wide = _SUMMED_AS[tensor.dtype]
    norms = [torch.linalg.vector_norm(tensor, order, dtype=wide) for order in range(3)]
    if tensor.is_contiguous():
        extremes = tuple(tensor.aminmax())
    else:  # which `aminmax` would copy
        extremes = tensor.amin(), tensor.amax()
    return TensorSums(slot, tensor.numel(), (*extremes, tensor.sum(dtype=wide), *norms))


def _parts_of(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """Views of at most `WIDENED_CELLS` cells."""
    if tensor.numel() <= WIDENED_CELLS:
        yield tensor
        return
    longest = max(range(tensor.dim()), key=tensor.size)
    for half in tensor.chunk(2, longest):
        yield from _parts_of(half)


class PendingSums:
    """The reductions of large tensors of one dtype, while they are being copied to the host."""

    def __init__(self, summed: list[TensorSums], stream: DeviceStream) -> None:
        self._slots = np.array([each.slot for each in summed])
        self._counts = np.array([each.length for each in summed], float)
        by_column = zip(*(each.results for each in summed), strict=True)
        columns = [torch.stack(column).double() for column in by_column]
        self._download = Download(torch.stack(columns), stream)
        self.ready = self._download.ready

    def fill(self, rows: R.Array) -> None:
        low, high, total, not_zero, l1, l2 = self._download.result().numpy()
        counts = self._counts
        parts = np.zeros((len(counts), R.WIDTH))
        parts[:, R.COUNT] = counts
        parts[:, R.NANS] = np.isnan(low)
        parts[:, R.INFS] = np.isinf(low) | np.isinf(high)
        parts[:, R.ZEROS] = np.maximum(counts - not_zero, 0)
        with np.errstate(all="ignore"):
            mean = np.clip(total / counts, low, high)
            variance = np.where(low == high, 0, np.maximum(l2 * l2 / counts - mean * mean, 0))
            measures = np.stack([low, high, mean, np.sqrt(variance), l1, l2], 1)
        parts[:, R.MIN : R.L2 + 1] = measures
        firsts = np.flatnonzero(np.diff(self._slots, prepend=-1))
        merged = R.pool(parts, firsts)
        is_broken = merged[:, R.NANS] + merged[:, R.INFS] > 0
        merged[is_broken, R.MIN : R.L2 + 1] = np.nan  # those of its finite values are not known
        rows[self._slots[firsts]] = merged


class TorchReader:
    """Computes the statistics of one stream's tensors with torch's own operations."""

    def __init__(self, stream: DeviceStream) -> None:
        self.has_left_out = False
        """Whether it has read a large tensor, whose statistics are incomplete."""
        self._stream = stream
        self._buckets: dict[torch.dtype, Bucket] = {}
        self._reduced: list[LineStatistics] = []
        self._summed: dict[torch.dtype, list[TensorSums]] = {}
        self._sent: list[PendingLines | PendingSums] = []

    def read(self, items: Sequence[tuple[torch.Tensor, int]], hashed: bool) -> None:
        with torch.no_grad():
            for tensor, slot in items:
                if tensor.numel() <= LARGEST_SMALL:
                    self._read_small(tensor, slot, hashed)
                else:
                    self._read_large(tensor, slot)
            for bucket in self._buckets.values():
                bucket.copy_in()
            if len(self._reduced) + sum(map(len, self._summed.values())) >= MAX_RESULTS:
                self._send_results()

    def start_download(self) -> list[PendingLines | PendingSums]:
        with torch.no_grad():
            self._reduced += [bucket.reduce() for bucket in self._buckets.values() if bucket.used]
            self._send_results()
        sent, self._sent = self._sent, []
        return sent

    def _send_results(self) -> None:
        reduced, self._reduced = self._reduced, []
        summed, self._summed = self._summed, {}
        self._sent += [PendingSums(own, self._stream) for own in summed.values()]
        if reduced:
            self._sent.append(PendingLines(reduced, self._stream))

    def _read_small(self, tensor: torch.Tensor, slot: int, hashed: bool) -> None:
        dtype = wide_type(tensor.dtype)
        if dtype not in self._buckets:
            self._buckets[dtype] = Bucket(self._stream, dtype)
        bucket = self._buckets[dtype]
        if bucket.room < tensor.numel():
            self._reduced.append(bucket.reduce())
        bucket.put(tensor, slot, hashed)

    def _read_large(self, tensor: torch.Tensor, slot: int) -> None:
        self.has_left_out = True
        if tensor.dtype in _SUMMED_AS:
            summed = [_sum_up(tensor, slot)]
        else:
            summed = [_sum_up(part.float(), slot) for part in _parts_of(tensor)]
        self._summed.setdefault(summed[0].results[0].dtype, []).extend(summed)
