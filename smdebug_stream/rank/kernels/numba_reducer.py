"""Computes a CPU tensor's statistics in one pass, with code that Numba compiles and caches.

The fast pass takes plain sums. Where those can't be trusted (a NaN or an infinity, an overflow, a
mean that swallows the spread), and for 64-bit values, an exact one takes its place.
"""

from __future__ import annotations

import inspect
import math
import zlib
from typing import Any

import numba
import numpy as np
from numba import float64, int64, types, uint16, uint32, uint64
from numba.extending import intrinsic

from ...events.rows import COUNT, FINGERPRINT, INFS, L1, L2, MAX, MEAN, MIN, NANS, STD, ZEROS
from . import vector_loops
from .fingerprint import BLOCK, KEYS, SEED, STRIDE
from .reducer import BFLOAT16, FLOAT32, FLOAT64
from .vector_loops import GROUP, scan

_LARGEST = 2**63 - 1
_SMALLEST_SCALE = 1e-300
_FAST = {"reassoc", "contract", "nsz"}

# Plain sums give the variance only while the squared mean is under so many times the variance.
_MAX_MEAN_FOR_FLOAT32 = 1e6
_MAX_MEAN_FOR_BFLOAT16 = 64
_MIN_BFLOAT16 = 1e-12
"""Squares of bfloat16 are summed as float32, where those of smaller values would underflow."""


def _lay_out_keys() -> Any:
    """Four copies of the keys, so that no vector load of them crosses a cache line.

    First come the keys in order, and the same moved on by one. Then both again for bfloat16, with
    each group's even keys before its odd ones.
    """
    evens_first = KEYS.reshape(-1, GROUP // 2, 2).transpose(0, 2, 1).ravel()
    copies = [np.roll(keys, -shift) for keys in (KEYS, evens_first) for shift in (0, 1)]
    return np.concatenate(copies)


_KEYS = _lay_out_keys()
_BFLOAT16_KEYS_OFFSET = 2 * KEYS.nbytes


@intrinsic
def _read(_: Any, address: Any, index: Any, cell: Any) -> Any:
    """One cell of the array at this address."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        kind = context.get_value_type(cell.dtype)
        first = builder.inttoptr(arguments[0], kind.as_pointer())
        return builder.load(builder.gep(first, [arguments[1]]), align=1)

    return cell.dtype(int64, int64, cell), build


@numba.njit(inline="always")
def _value(word: Any) -> Any:
    """The float32 that has these bits."""
    return float64(np.uint32(word).view(np.float32))


@numba.njit
def _widen(address: int, start: int, count: int, kind: int, into: Any) -> int:
    """Copy the next block as float64, and return its length."""
    length = min(count - start, BLOCK)
    if kind == FLOAT32:
        for index in range(length):
            into[index] = _value(_read(address, start + index, uint32))
    elif kind == BFLOAT16:
        for index in range(length):
            into[index] = _value(_read(address, start + index, uint16) << 16)
    elif kind == FLOAT64:
        for index in range(length):
            into[index] = _read(address, start + index, float64)
    else:
        for index in range(length):
            into[index] = _read(address, start + index, int64)
    return length


@numba.njit
def _fast_pass(address: int, count: int, kind: int, hashed: bool, row: Any) -> Any:
    """Fill the row. Returns the fingerprint's sum, and whether the row can be trusted."""
    halves = kind == BFLOAT16
    cell_bytes = 2 if halves else 4
    keys = _KEYS.ctypes.data + (_BFLOAT16_KEYS_OFFSET if halves else 0)
    low, high = math.inf, -math.inf
    zeros = 0
    total = squares = magnitudes = 0.0
    digest = uint64(0)
    stride = uint64(1)
    for start in range(0, count, BLOCK):
        groups = min(count - start, BLOCK) // GROUP
        if groups:
            part = scan(address + start * cell_bytes, groups, keys, halves, hashed)
            part_low, part_high, part_zeros, part_total, part_squares, part_l1, part_digest = part
            low = min(low, part_low)
            high = max(high, part_high)
            zeros += part_zeros
            total += part_total
            squares += part_squares
            magnitudes += part_l1
            digest += part_digest * stride
        # The cells that don't fill a group
        for index in range(start + groups * GROUP, min(count, start + BLOCK)):
            if halves:
                word = uint32(_read(address, index, uint16) << 16)
            else:
                word = _read(address, index, uint32)
            value = _value(word)
            low = min(low, value)
            high = max(high, value)
            zeros += value == 0
            total += value
            squares += value * value
            magnitudes += abs(value)
            digest += uint64(word) * uint64(_KEYS[index - start]) * stride
        stride *= uint64(STRIDE)

    mean = total / count
    variance = squares / count - mean * mean
    is_constant = low == high
    if is_constant:
        mean = low
        variance = 0.0
        squares = low * low * count
    row[NANS] = row[INFS] = 0
    row[ZEROS] = zeros
    row[MIN] = low
    row[MAX] = high
    row[MEAN] = mean
    row[STD] = math.sqrt(max(variance, 0.0))
    row[L1] = magnitudes
    row[L2] = math.sqrt(squares)

    if halves:
        is_exact = mean * mean < variance * _MAX_MEAN_FOR_BFLOAT16
        is_exact = is_exact and max(-low, high) > _MIN_BFLOAT16
    else:
        is_exact = mean * mean < variance * _MAX_MEAN_FOR_FLOAT32
    return digest, math.isfinite(magnitudes + squares) and (is_exact or is_constant)


@numba.njit(inline="always")
def _ordered(bits: Any) -> Any:
    """An integer that sorts as the float64 with these bits does. It is its own inverse."""
    return bits ^ ((bits >> 63) & _LARGEST)


@numba.njit(fastmath=_FAST)
def _exact_pass(address: int, count: int, kind: int, row: Any) -> None:
    """One pass for the scale and the mean, and one for the spread. Neither loop has a branch."""
    nans = finite = zeros = 0
    least, most = _LARGEST, -_LARGEST
    total = magnitudes = 0.0
    values = np.empty(min(count, BLOCK))
    for start in range(0, count, BLOCK):
        for index in range(_widen(address, start, count, kind, values)):
            value = values[index]
            is_finite = abs(value) < math.inf
            place = _ordered(np.float64(value).view(np.int64))
            least = min(least, place if is_finite else _LARGEST)
            most = max(most, place if is_finite else -_LARGEST)
            nans += value != value
            finite += is_finite
            zeros += value == 0
            kept = value if is_finite else 0.0
            total += kept
            magnitudes += abs(kept)
    row[NANS] = nans
    row[INFS] = count - nans - finite
    row[ZEROS] = zeros
    row[L1] = magnitudes
    row[L2] = 0.0
    if not finite:
        row[MIN] = row[MAX] = row[MEAN] = row[STD] = math.nan
        return

    low = np.int64(_ordered(least)).view(np.float64)
    high = np.int64(_ordered(most)).view(np.float64)
    scale = max(-low, high, _SMALLEST_SCALE)
    rough_mean = total / finite if math.isfinite(total) else 0.0
    shift = min(max(rough_mean, low), high)
    inverse = 1 / scale
    deviations = squares = 0.0
    for start in range(0, count, BLOCK):
        for index in range(_widen(address, start, count, kind, values)):
            deviation = (values[index] - shift) * inverse if abs(values[index]) < math.inf else 0.0
            deviations += deviation
            squares += deviation * deviation
    mean = shift + deviations / finite * scale
    std = math.sqrt(max(squares / finite - (deviations / finite) ** 2, 0.0)) * scale
    row[MIN] = low
    row[MAX] = high
    row[MEAN] = mean
    row[STD] = std
    row[L2] = math.hypot(mean, std) * math.sqrt(finite)


@numba.njit(inline="always")
def _hash_64_bit_cells(address: int, count: int) -> Any:
    digest = uint64(0)
    stride = uint64(1)
    for index in range(count):
        word = _read(address, index, uint64)
        digest += (word ^ (word >> uint64(32))) * uint64(_KEYS[index % BLOCK]) * stride
        if index % BLOCK == BLOCK - 1:
            stride *= uint64(STRIDE)
    return digest


@numba.njit(inline="always")
def _measure(address: int, count: int, kind: int, hashed: bool, rows: Any, slot: int) -> None:
    row = rows[slot]
    digest = uint64(0)
    trusted = False
    if kind == FLOAT32 or kind == BFLOAT16:
        digest, trusted = _fast_pass(address, count, kind, hashed, row)
    elif hashed:
        digest = _hash_64_bit_cells(address, count)
    if not trusted:
        _exact_pass(address, count, kind, row)
    row[COUNT] = count
    fingerprint = digest + uint64(SEED) * uint64(count + 1) if hashed else uint64(0)
    row[FINGERPRINT] = np.uint64(fingerprint).view(np.float64)


def _compile(version: int) -> Any:
    """Compile the kernel, or load it from Numba's cache.

    That cache notices a change to this file or to a closure's values, but to no other file. So
    `version`, a checksum of what else the kernel is made from, is put in its closure.
    """

    def measure(address: int, count: int, kind: int, hashed: bool, rows: Any, slot: int) -> int:
        _measure(address, count, kind, hashed, rows, slot)
        return version

    signature = int64(int64, int64, int64, types.boolean, float64[:, ::1], int64)
    try:
        return numba.njit(signature, cache=True, nogil=True)(measure)
    except (RuntimeError, OSError):  # no folder that the cache may be written to
        return numba.njit(signature, nogil=True)(measure)


measure = _compile(zlib.crc32(inspect.getsource(vector_loops).encode() + _KEYS.tobytes()))
