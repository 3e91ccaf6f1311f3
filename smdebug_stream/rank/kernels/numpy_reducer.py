"""Computes a CPU tensor's statistics with NumPy, as the fallback where Numba is missing.

It makes several passes, over pieces that fit in the processor's cache.
"""

from __future__ import annotations

import ctypes
import math

import numpy as np

from ...events import rows as R
from ...events.rows import Array
from . import fingerprint as F
from .reducer import BFLOAT16, CELL_TYPES

PIECE_CELLS = 32 * F.BLOCK
SMALLEST_SCALE = 1e-300


def measure(address: int, count: int, kind: int, hashed: bool, rows: Array, slot: int) -> None:
    cells = _cells_at(address, count, kind)
    starts = range(0, count, PIECE_CELLS)
    parts = np.zeros((len(starts), R.WIDTH))
    digest = F.seed(count)
    with np.errstate(all="ignore"):
        for part, start in zip(parts, starts, strict=True):
            piece = cells[start : start + PIECE_CELLS]
            if kind == BFLOAT16:  # the upper half of a float32
                piece = (piece.astype(np.uint32) << 16).view(np.float32)
            _describe(piece.astype(np.float64), part)
            if hashed:
                digest += _hash(piece, start)
    whole = parts[0] if len(parts) == 1 else R.pool(parts, np.zeros(1, int))[0]
    rows[slot, R.COUNT :] = whole[R.COUNT :]
    R.fingerprints(rows)[slot] = digest & F.MASK if hashed else 0


def _cells_at(address: int, count: int, kind: int) -> Array:
    size = count * np.dtype(CELL_TYPES[kind]).itemsize
    memory = (ctypes.c_char * size).from_address(address)
    return np.frombuffer(memoryview(memory), CELL_TYPES[kind])


def _describe(values: Array, row: Array) -> None:
    row[R.COUNT] = len(values)
    low, high = values.min(), values.max()
    if not (math.isfinite(low) and math.isfinite(high)):
        row[R.NANS] = np.isnan(values).sum()
        row[R.INFS] = np.isinf(values).sum()
        values = values[np.isfinite(values)]
        if not len(values):
            row[R.MIN : R.STD + 1] = np.nan
            return
        low, high = values.min(), values.max()
    mean = values.mean()
    scale = max(abs(low), abs(high), SMALLEST_SCALE)  # so that no square overflows
    deviations = (values - mean) / scale
    std = math.sqrt(np.einsum("i,i", deviations, deviations) / len(values)) * scale
    row[R.ZEROS] = (values == 0).sum()
    row[R.MIN] = low
    row[R.MAX] = high
    row[R.MEAN] = mean
    row[R.STD] = std
    row[R.L1] = np.abs(values).sum()
    row[R.L2] = math.hypot(mean, std) * math.sqrt(len(values))


def _hash(piece: Array, start: int) -> int:
    """This piece's part of the fingerprint's sum."""
    blocks = math.ceil(len(piece) / F.BLOCK)
    words = np.zeros(blocks * F.BLOCK, np.uint64)
    if piece.itemsize == 4:
        words[: len(piece)] = piece.view(np.uint32)
    else:
        words[: len(piece)] = piece.view(np.uint64)
        words ^= words >> np.uint64(32)
    sums = (words.reshape(blocks, F.BLOCK) * F.KEYS).sum(axis=1, dtype=np.uint64)
    strides = F.strides(start // F.BLOCK + np.arange(blocks))
    return int((sums * strides).sum(dtype=np.uint64))
