"""All of a CPU tensor's statistics in one pass over its memory, compiled by Numba and cached on disk.

Sums are float64 and taken about the first element, so a large mean doesn't swallow a small spread.
Minima and maxima are taken on the bits, which vectorises without assuming that there is no NaN.
"""

from __future__ import annotations

import math
from typing import Any

import numba
import numpy as np
from numba import carray, float32, float64, int32, int64, types, uint32, uint64
from numba.extending import intrinsic, overload

from .fingerprint import BLOCK, KEYS, SEED, STRIDE

_FAST = {"reassoc", "contract", "nsz"}


@intrinsic
def _pointer(_: Any, address: Any) -> Any:
    return types.voidptr(address), lambda context, builder, signature, args: builder.inttoptr(
        args[0], context.get_value_type(types.voidptr)
    )


@intrinsic
def _as_float(_: Any, bits: Any) -> Any:
    """The float32 that has these 32 bits, as a float64."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        narrow = builder.bitcast(context.cast(builder, args[0], bits, uint32), context.get_value_type(float32))
        return builder.fpext(narrow, context.get_value_type(float64))

    return float64(bits), build


def _word(cell: Any) -> Any:
    """The float32 bits of a float32 (held as uint32) or a bfloat16 (held as uint16)."""
    raise NotImplementedError


@overload(_word, inline="always")
def _word_for(cell):  # type: ignore[no-untyped-def]  # Numba compares the two signatures, annotations too
    return (lambda cell: uint32(cell << 16)) if cell.bitwidth == 16 else (lambda cell: uint32(cell))


@numba.njit(inline="always")
def _ordered(bits: Any) -> Any:
    """An int32 that sorts as the float does. It is its own inverse."""
    signed = int32(bits)
    return int32(signed ^ ((signed >> 31) & 0x7FFFFFFF))


@numba.njit(fastmath=_FAST)
def _scan_block(cells: Any, shift: float) -> Any:
    low, high, zeros = int32(0x7FFFFFFF), int32(-0x80000000), int32(0)
    first = second = absolute = 0.0
    for i in range(len(cells)):
        bits = _word(cells[i])
        value = _as_float(bits)
        low, high = min(low, _ordered(bits)), max(high, _ordered(bits))
        zeros = int32(zeros + int32(uint32(bits << 1) == 0))
        first += value - shift
        second += (value - shift) * (value - shift)
        absolute += abs(value)
    return low, high, zeros, first, second, absolute


@numba.njit
def _hash_block(cells: Any, keys: Any) -> Any:
    total = uint64(0)
    for i in range(len(cells)):
        total += uint64(_word(cells[i])) * uint64(keys[i])
    return total


@numba.njit
def _scan(cells: Any, keys: Any, hashed: bool, row: Any) -> Any:
    """Fill the row, if every value is finite. Returns the hash, and whether it was."""
    count = len(cells)
    shift = _as_float(_word(cells[0]))
    low, high, zeros = int32(0x7FFFFFFF), int32(-0x80000000), 0
    first = second = absolute = 0.0
    digest, stride = uint64(0), uint64(1)
    for start in range(0, count, BLOCK):
        block = cells[start : start + BLOCK]
        part = _scan_block(block, shift)
        low, high, zeros = min(low, part[0]), max(high, part[1]), zeros + part[2]
        first, second, absolute = first + part[3], second + part[4], absolute + part[5]
        if hashed:  # the block is still in the first-level cache
            digest += _hash_block(block, keys) * stride
            stride *= uint64(STRIDE)
    mean = shift + first / count
    variance = max(second / count - (first / count) ** 2, 0.0)
    row[2], row[3], row[4] = 0, 0, zeros
    row[5], row[6] = _as_float(_ordered(low)), _as_float(_ordered(high))
    row[7], row[8], row[9], row[10] = mean, math.sqrt(variance), absolute, math.sqrt(count * (variance + mean * mean))
    return digest, math.isfinite(absolute)


@numba.njit
def _scan_carefully(values: Any, row: Any) -> None:
    """For 64-bit values, whose squares may overflow, and for tensors with a NaN or an infinity."""
    nans = infs = zeros = 0
    low, high, absolute = math.inf, -math.inf, 0.0
    for cell in values:
        value = float64(cell)
        if math.isfinite(value):
            low, high, absolute, zeros = min(low, value), max(high, value), absolute + abs(value), zeros + (value == 0)
        else:
            nans, infs = nans + math.isnan(value), infs + math.isinf(value)
    finite = len(values) - nans - infs
    row[2], row[3], row[4], row[9], row[10] = nans, infs, zeros, absolute, 0.0
    if not finite:
        row[5] = row[6] = row[7] = row[8] = math.nan
        return
    scale = max(abs(low), abs(high), 1e-300)
    shift, first, second, seen = 0.0, 0.0, 0.0, False
    for cell in values:
        value = float64(cell)
        if math.isfinite(value):
            if not seen:
                shift, seen = value, True
            first += (value - shift) / scale
            second += ((value - shift) / scale) ** 2
    mean = shift + first / finite * scale
    std = math.sqrt(max(second / finite - (first / finite) ** 2, 0.0)) * scale
    row[5], row[6], row[7], row[8], row[10] = low, high, mean, std, math.hypot(mean, std) * math.sqrt(finite)


def _measure(address: int, count: int, kind: int, hashed: bool, rows: Any, slot: int) -> None:
    row, data = rows[slot], _pointer(address)
    digest = uint64(0)
    if kind == 0:
        digest, finite = _scan(carray(data, count, np.uint32), KEYS, hashed, row)
        if not finite:
            _scan_carefully(carray(data, count, np.float32), row)
    elif kind == 1:
        halves = carray(data, count, np.uint16)
        digest, finite = _scan(halves, KEYS, hashed, row)
        if not finite:
            widened = np.empty(count, np.uint32)
            for i in range(count):
                widened[i] = _word(halves[i])
            _scan_carefully(widened.view(np.float32), row)
    else:
        if kind == 2:
            _scan_carefully(carray(data, count, np.float64), row)
        else:
            _scan_carefully(carray(data, count, np.int64), row)
        words, stride = carray(data, count, np.uint64), uint64(1)
        for i in range(count if hashed else 0):
            digest += (words[i] ^ (words[i] >> uint64(32))) * uint64(KEYS[i % BLOCK]) * stride
            if i % BLOCK == BLOCK - 1:
                stride *= uint64(STRIDE)
    row[1] = count
    row.view(np.uint64)[11] = digest + uint64(SEED) * uint64(count + 1) if hashed else uint64(0)


_SIGNATURE = types.void(int64, int64, int64, types.boolean, float64[:, ::1], int64)
try:
    measure = numba.njit(_SIGNATURE, cache=True, nogil=True)(_measure)
except (RuntimeError, OSError):  # no folder that the cache may be written to
    measure = numba.njit(_SIGNATURE, nogil=True)(_measure)
