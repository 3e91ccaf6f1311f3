"""Triton code that loads a tensor's elements, and decodes them into values and words to hash.

Floats that NumPy lacks are loaded as integers and decoded by their bits. So the same code runs on
every GPU, and in Triton's interpreter. Triton 3.2 takes only two operands in one `or`.
"""

import triton
import triton.language as tl

from . import reducer

FLOAT32 = tl.constexpr(reducer.FLOAT32)
BFLOAT16 = tl.constexpr(reducer.BFLOAT16)
FLOAT64 = tl.constexpr(reducer.FLOAT64)
INT64 = tl.constexpr(reducer.INT64)
FLOAT16 = tl.constexpr(reducer.FLOAT16)
FLOAT8_E4M3 = tl.constexpr(reducer.FLOAT8_E4M3)
FLOAT8_E5M2 = tl.constexpr(reducer.FLOAT8_E5M2)
INT32 = tl.constexpr(reducer.INT32)
INT16 = tl.constexpr(reducer.INT16)
INT8 = tl.constexpr(reducer.INT8)

ALIGNED, UNALIGNED, STRIDED = map(tl.constexpr, range(3))
"""The layouts. In the first two the cells lie side by side, and only the first is vectorised."""
ALIGNMENT = tl.constexpr(16)
MAX_DIMENSIONS = tl.constexpr(4)
"""The limit for a strided tensor. Its *shape* is a size and a stride for each, innermost first."""

_HALF_QUIET_NAN = tl.constexpr(0x7F80)
_E4M3_TO_HALF = tl.constexpr(256.0)
"""2 ** 8, since the exponent biases of E4M3 and float16 differ by 8."""
_FLOAT_QUIET_NAN = tl.constexpr(0x7FC00000)


@triton.jit
def pointer_to(address, KIND: tl.constexpr, LAYOUT: tl.constexpr):
    if KIND == FLOAT32:
        cell: tl.constexpr = tl.float32
    elif KIND == FLOAT64:
        cell: tl.constexpr = tl.float64
    elif KIND == INT64:
        cell: tl.constexpr = tl.int64
    elif KIND == INT32:
        cell: tl.constexpr = tl.int32
    elif KIND == INT16:
        cell: tl.constexpr = tl.int16
    elif KIND == INT8:
        cell: tl.constexpr = tl.int8
    elif KIND == BFLOAT16 or KIND == FLOAT16:
        cell: tl.constexpr = tl.uint16
    else:
        cell: tl.constexpr = tl.uint8
    pointer = address.to(tl.int64).to(tl.pointer_type(cell))
    if LAYOUT == ALIGNED:
        pointer = tl.multiple_of(pointer, ALIGNMENT)
    return pointer


@triton.jit
def load(pointer, shape, index, mask, LAYOUT: tl.constexpr):
    """The cells at these places of the tensor's row-major order."""
    if LAYOUT == STRIDED:
        offset = tl.zeros_like(index)
        for dimension in tl.static_range(MAX_DIMENSIONS - 1):
            size = tl.load(shape + 2 * dimension)
            outer = index // size
            offset += (index - outer * size) * tl.load(shape + 2 * dimension + 1)
            index = outer
        index = offset + index * tl.load(shape + 2 * MAX_DIMENSIONS - 1)
    return tl.load(pointer + index, mask=mask, other=0)


@triton.jit
def _half_bits(cells, KIND: tl.constexpr):
    """The cells as the bits of a float16. For E4M3, that float is a 256th of the true value."""
    bits = cells.to(tl.uint16)
    if KIND == FLOAT8_E5M2:
        bits = bits << 8
    elif KIND == FLOAT8_E4M3:
        magnitude = bits & 0x7F
        is_nan = magnitude == 0x7F
        bits = (bits & 0x80) << 8 | tl.where(is_nan, _HALF_QUIET_NAN, magnitude << 7)
    return bits.to(tl.uint16)


@triton.jit
def values_of(cells, KIND: tl.constexpr):
    """Decode cells to float32 where that is exact, and else to float64."""
    if KIND == BFLOAT16:
        values = (cells.to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    elif KIND == FLOAT16 or (KIND == FLOAT8_E5M2 or KIND == FLOAT8_E4M3):
        values = _half_bits(cells, KIND).to(tl.float16, bitcast=True).to(tl.float32)
        if KIND == FLOAT8_E4M3:
            values *= _E4M3_TO_HALF
    elif KIND == FLOAT64 or (KIND == INT64 or KIND == INT32):
        values = cells.to(tl.float64)
    else:
        values = cells.to(tl.float32)
    return values


@triton.jit
def words_of(cells, values, KIND: tl.constexpr, MAY_BE_NAN: tl.constexpr):
    """The words that these cells add to the fingerprint, as `fingerprint.py` defines them."""
    if KIND == FLOAT32 or KIND == BFLOAT16:
        words = values.to(tl.uint32, bitcast=True).to(tl.uint64)
    elif KIND == FLOAT16 or (KIND == FLOAT8_E5M2 or KIND == FLOAT8_E4M3):
        bits = values.to(tl.uint32, bitcast=True)
        if MAY_BE_NAN:  # a CPU keeps a NaN's sign and payload as it widens it, and a GPU doesn't
            half = _half_bits(cells, KIND).to(tl.uint32)
            nan = (half & 0x8000) << 16 | (half & 0x3FF) << 13 | _FLOAT_QUIET_NAN
            bits = tl.where(values != values, nan, bits)
        words = bits.to(tl.uint64)
    else:
        if KIND == FLOAT64:
            words = cells.to(tl.uint64, bitcast=True)
        else:
            words = cells.to(tl.int64).to(tl.uint64, bitcast=True)
        words ^= words >> 32
    return words
