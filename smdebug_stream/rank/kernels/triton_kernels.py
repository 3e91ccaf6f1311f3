"""The Triton kernels that compute tensors' statistics on a GPU. `triton_reducer.py` runs them.

A tensor is cut into *chunks* of whole fingerprint blocks, and one more for the cells that are left.
One program of a *scan* reads one chunk, and writes a row of statistics for it: a *part*. `merge`
then pools each tensor's parts. There are no atomics, so no result depends on scheduling.

As in the Numba reducer, a fast pass takes plain sums, and reads each byte once. Where those can't
be trusted, an exact one reads that chunk again.

Every address is passed as an integer. The *workspace* holds a row for each tensor, then each
tensor's span of parts, and then the parts.
"""

import triton
import triton.language as tl

from ...events import rows as R
from . import fingerprint as F
from .triton_cells import (
    ALIGNED,
    ALIGNMENT,
    FLOAT32,
    MAX_DIMENSIONS,
    load,
    pointer_to,
    values_of,
    words_of,
)

MAX_TENSORS = tl.constexpr(2048)
MAX_PARTS = tl.constexpr(1 << 16)
WIDTH = tl.constexpr(R.WIDTH)
SPANS_AT = tl.constexpr(MAX_TENSORS.value * R.WIDTH)
PARTS_AT = tl.constexpr(SPANS_AT.value + 2 * MAX_TENSORS.value)
WORKSPACE_CELLS = PARTS_AT.value + MAX_PARTS.value * R.WIDTH
"""The workspace's size, in cells of 8 bytes."""

FIRST_PROGRAM, ADDRESS, CELLS, SHAPE = map(tl.constexpr, range(4))
TABLE_WIDTH = tl.constexpr(SHAPE.value + 2 * MAX_DIMENSIONS.value)
"""A *table* has these columns of int64, and a line for each tensor of one launch."""

ENTRY, COUNT, NANS, INFS, ZEROS = map(tl.constexpr, (R.ENTRY, *R.COUNTS.values()))
MIN, MAX, MEAN, STD, L1, L2 = map(tl.constexpr, R.MEASURES.values())
FINGERPRINT = tl.constexpr(R.FINGERPRINT)
BLOCK, STRIDE, SEED = map(tl.constexpr, (F.BLOCK, F.STRIDE, F.SEED))

_THREADS = tl.constexpr(128)
"""The threads of one program: Triton's default of 4 warps."""
_EXACT_TILE = tl.constexpr(512)
_MERGE_TILE = tl.constexpr(256)
_INF = tl.constexpr(float("inf"))
_NAN_BITS = tl.constexpr(0x7FF8 << 48)
_SMALLEST_SCALE = tl.constexpr(1e-300)

# Plain sums give the variance only while the squared mean is under so many times the variance,
# and while the largest value's square is far from underflow.
_MAX_MEAN_IN_FLOAT64, _MIN_SCALE_IN_FLOAT64 = tl.constexpr(1e6), tl.constexpr(1e-100)
_MAX_MEAN_IN_FLOAT32, _MIN_SCALE_IN_FLOAT32 = tl.constexpr(16.0), tl.constexpr(1e-12)


@triton.jit
def _double(number: tl.constexpr):
    return tl.full((), number, tl.float64)


@triton.jit
def _doubles_at(address):
    return address.to(tl.int64).to(tl.pointer_type(tl.float64))


@triton.jit
def _longs_at(address):
    return address.to(tl.int64).to(tl.pointer_type(tl.int64))


@triton.jit
def _stride_to_the(exponent):
    power = tl.full((), 1, tl.uint64)
    square = tl.full((), STRIDE, tl.uint64)
    while exponent > 0:
        power = tl.where(exponent % 2 == 1, power * square, power)
        square *= square
        exponent //= 2
    return power


@triton.jit
def _scale_of(low, high):
    """The number by which values are divided before they are squared, so that none overflows."""
    return tl.maximum(tl.maximum(-low, high), _double(_SMALLEST_SCALE))


@triton.jit
def _store(row, count, nans, infs, zeros, low, high, mean, std, l1, digest):
    """Write a row of statistics, apart from its entry and L2."""
    tl.store(row + COUNT, count.to(tl.float64))
    tl.store(row + NANS, nans.to(tl.float64))
    tl.store(row + INFS, infs.to(tl.float64))
    tl.store(row + ZEROS, zeros.to(tl.float64))
    tl.store(row + MIN, low)
    tl.store(row + MAX, high)
    tl.store(row + MEAN, mean)
    tl.store(row + STD, std)
    tl.store(row + L1, l1)
    tl.store((row + FINGERPRINT).to(tl.pointer_type(tl.uint64)), digest)


@triton.jit
def _fast_pass(
    cells_at, shape, keys, start, end, seed, part,
    KIND: tl.constexpr, HASHED: tl.constexpr, LAYOUT: tl.constexpr,
):  # fmt: skip
    """Read whole blocks. If the sums can be trusted, store the part and return true.

    A block is a tile in which each thread's cells lie along the axis `OWN`. They are folded at
    once, so the loop carries few registers and no thread waits for another.
    """
    BITS: tl.constexpr = cells_at.dtype.element_ty.primitive_bitwidth
    if LAYOUT == ALIGNED:
        OWN: tl.constexpr = 1
        VECTOR: tl.constexpr = 8 * ALIGNMENT // BITS
        LANES: tl.constexpr = BLOCK // VECTOR
        places = tl.arange(0, LANES)[:, None] * VECTOR + tl.arange(0, VECTOR)[None, :]
    else:
        OWN: tl.constexpr = 0
        LANES: tl.constexpr = _THREADS
        places = tl.arange(0, BLOCK // LANES)[:, None] * LANES + tl.arange(0, LANES)[None, :]
    # Most GPUs are slow at float64, and values of 16 bits add up almost exactly without it.
    if BITS <= 16:
        SUM: tl.constexpr = tl.float32
        MAX_MEAN: tl.constexpr = _MAX_MEAN_IN_FLOAT32
        MIN_SCALE: tl.constexpr = _MIN_SCALE_IN_FLOAT32
    else:
        SUM: tl.constexpr = tl.float64
        MAX_MEAN: tl.constexpr = _MAX_MEAN_IN_FLOAT64
        MIN_SCALE: tl.constexpr = _MIN_SCALE_IN_FLOAT64
    VALUE: tl.constexpr = tl.float32 if BITS <= 16 or KIND == FLOAT32 else tl.float64

    lows = tl.full((LANES,), _INF, VALUE)
    highs = tl.full((LANES,), -_INF, VALUE)
    magnitudes = tl.zeros((LANES,), VALUE)
    zeros = tl.zeros((LANES,), tl.int32)
    totals = tl.zeros((LANES,), SUM)
    squares = tl.zeros((LANES,), SUM)
    digests = tl.zeros((LANES,), tl.uint64)
    block = start // BLOCK
    last = end // BLOCK
    power = tl.full((), 1, tl.uint64)
    if HASHED:
        power = _stride_to_the(block)
        factors = tl.load(keys + places)

    coming = load(cells_at, shape, block * BLOCK + places, block < last, LAYOUT)
    while block < last:
        cells = coming
        block += 1
        coming = load(cells_at, shape, block * BLOCK + places, block < last, LAYOUT)
        values = values_of(cells, KIND)
        wide = values.to(SUM)
        lows = tl.minimum(lows, tl.min(values, OWN))
        highs = tl.maximum(highs, tl.max(values, OWN))
        magnitudes += tl.sum(tl.abs(values), OWN)
        zeros += tl.sum((values == 0).to(tl.int32), OWN)
        totals += tl.sum(wide, OWN)
        squares += tl.sum(wide * wide, OWN)
        if HASHED:
            words = words_of(cells, values, KIND, False)
            digests += tl.sum(words * factors.to(tl.uint64), OWN) * power
            power *= tl.full((), STRIDE, tl.uint64)

    count = (end - start).to(tl.float64)
    low = tl.min(lows, 0).to(tl.float64)
    high = tl.max(highs, 0).to(tl.float64)
    l1 = tl.sum(magnitudes.to(tl.float64), 0)
    mean = tl.sum(totals.to(tl.float64), 0) / count
    mean_square = tl.sum(squares.to(tl.float64), 0) / count
    variance = mean_square - mean * mean
    is_constant = low == high
    is_exact = (mean * mean < variance * MAX_MEAN) & (_scale_of(low, high) > _double(MIN_SCALE))
    is_trusted = (l1 + mean_square < _INF) & (is_exact | is_constant)
    zero_count = tl.sum(zeros, 0)
    digest = seed
    if HASHED:
        digest += tl.sum(digests, 0)
    if is_trusted:
        mean = tl.where(is_constant, low, mean)
        std = tl.sqrt(tl.where(is_constant, _double(0), variance))
        _store(part, count, _double(0), _double(0), zero_count, low, high, mean, std, l1, digest)
    return is_trusted


@triton.jit
def _exact_pass(
    cells_at, shape, keys, start, end, seed, part,
    KIND: tl.constexpr, HASHED: tl.constexpr, LAYOUT: tl.constexpr,
):  # fmt: skip
    """One pass for the counts, the scale and the mean, and one for the spread."""
    places = tl.arange(0, _EXACT_TILE)
    nans = tl.zeros((_EXACT_TILE,), tl.int32)
    finites = tl.zeros_like(nans)
    zeros = tl.zeros_like(nans)
    lows = tl.full((_EXACT_TILE,), _INF, tl.float64)
    highs = tl.full((_EXACT_TILE,), -_INF, tl.float64)
    totals = tl.zeros_like(lows)
    magnitudes = tl.zeros_like(lows)
    digests = tl.zeros((_EXACT_TILE,), tl.uint64)
    power = tl.full((), 1, tl.uint64)
    if HASHED:
        power = _stride_to_the(start // BLOCK)
    at = start
    while at < end:
        is_real = at + places < end
        cells = load(cells_at, shape, at + places, is_real, LAYOUT)
        narrow = values_of(cells, KIND)
        values = narrow.to(tl.float64)
        is_finite = is_real & (tl.abs(narrow) < _INF)
        kept = tl.where(is_finite, values, 0)
        nans += (narrow != narrow).to(tl.int32)
        finites += is_finite.to(tl.int32)
        zeros += (is_real & (narrow == 0)).to(tl.int32)
        lows = tl.where(is_finite, tl.minimum(lows, kept), lows)
        highs = tl.where(is_finite, tl.maximum(highs, kept), highs)
        totals += kept
        magnitudes += tl.abs(kept)
        if HASHED:  # past the end, cells are 0, and so are their words
            factors = tl.load(keys + at % BLOCK + places).to(tl.uint64)
            digests += words_of(cells, narrow, KIND, True) * factors * power
            ends_block = (at + _EXACT_TILE) % BLOCK == 0
            power = tl.where(ends_block, power * tl.full((), STRIDE, tl.uint64), power)
        at += _EXACT_TILE

    nan_count = tl.sum(nans, 0)
    finite = tl.sum(finites, 0)
    zero_count = tl.sum(zeros, 0)
    low = tl.min(lows, 0)
    high = tl.max(highs, 0)
    l1 = tl.sum(magnitudes, 0)
    digest = seed + tl.sum(digests, 0)
    divisor = tl.maximum(finite, 1).to(tl.float64)
    total = tl.sum(totals, 0)
    rough_mean = tl.where(tl.abs(total) < _INF, total / divisor, _double(0))
    shift = tl.minimum(tl.maximum(rough_mean, low), high)
    scale = _scale_of(low, high)
    inverse = 1 / scale

    deviations = tl.zeros_like(lows)
    squares = tl.zeros_like(lows)
    at = start
    while at < end:
        is_real = at + places < end
        narrow = values_of(load(cells_at, shape, at + places, is_real, LAYOUT), KIND)
        is_finite = is_real & (tl.abs(narrow) < _INF)
        halved = narrow.to(tl.float64) * 0.5 - shift * 0.5  # a whole difference may overflow
        deviation = tl.where(is_finite, halved * inverse * 2, 0)
        deviations += deviation
        squares += deviation * deviation
        at += _EXACT_TILE

    bias = tl.sum(deviations, 0) / divisor
    variance = tl.maximum(tl.sum(squares, 0) / divisor - bias * bias, _double(0))
    count = end - start
    infs = count - nan_count - finite
    mean = shift + bias * scale
    std = tl.sqrt(variance) * scale
    _store(part, count, nan_count, infs, zero_count, low, high, mean, std, l1, digest)


@triton.jit
def _scan_chunk(
    workspace, keys, address, count, shape, blocks, chunk, number, first_part,
    KIND: tl.constexpr, HASHED: tl.constexpr, LAYOUT: tl.constexpr,
):  # fmt: skip
    """Scan one chunk, of `blocks` blocks. `number` is the tensor's row in the workspace."""
    count = count.to(tl.int64)
    chunk = chunk.to(tl.int64)
    size = blocks.to(tl.int64) * BLOCK
    in_blocks = count - count % BLOCK
    whole_chunks = (in_blocks + size - 1) // size
    is_whole = chunk < whole_chunks
    # Triton 3.2 would move a `tl.where(is_whole, ...)` behind the `if is_whole` that uses it.
    start = tl.minimum(chunk * size, in_blocks)
    end = tl.minimum(start + size, tl.where(start < in_blocks, in_blocks, count))

    seed = tl.full((), 0, tl.uint64)
    if chunk == 0:
        span = _longs_at(workspace) + SPANS_AT + 2 * number
        tl.store(span, first_part.to(tl.int64))
        tl.store(span + 1, first_part + whole_chunks + (count > in_blocks).to(tl.int64))
        if HASHED:
            seed = tl.full((), SEED, tl.uint64) * (count + 1).to(tl.uint64)

    cells = pointer_to(address, KIND, LAYOUT)
    factors = keys.to(tl.int64).to(tl.pointer_type(tl.uint32))
    part = _doubles_at(workspace) + PARTS_AT + (first_part + chunk) * WIDTH
    is_done = is_whole
    if is_whole:
        is_done = _fast_pass(cells, shape, factors, start, end, seed, part, KIND, HASHED, LAYOUT)
    if not is_done:
        _exact_pass(cells, shape, factors, start, end, seed, part, KIND, HASHED, LAYOUT)


# Each kernel has one build for each set of constants, whatever the other arguments' values are.
_SCAN_INTEGERS = ["workspace", "keys", "address", "count", "blocks", "number", "first_part"]


@triton.jit(do_not_specialize=_SCAN_INTEGERS)
def scan_one(
    workspace: tl.int64, keys: tl.int64, address: tl.int64, count: tl.int64,
    blocks: tl.int64, number: tl.int64, first_part: tl.int64,
    KIND: tl.constexpr, HASHED: tl.constexpr, LAYOUT: tl.constexpr,
):  # fmt: skip
    """Read a tensor that is not strided. It needs no table, and so no copy to the device."""
    chunk = tl.program_id(0)
    _scan_chunk(
        workspace, keys, address, count, 0, blocks, chunk, number, first_part, KIND, HASHED, LAYOUT
    )


@triton.jit(do_not_specialize=_SCAN_INTEGERS)
def scan_many(
    workspace: tl.int64, keys: tl.int64, address: tl.int64, count: tl.int64,
    blocks: tl.int64, number: tl.int64, first_part: tl.int64,
    KIND: tl.constexpr, HASHED: tl.constexpr, LAYOUT: tl.constexpr,
):  # fmt: skip
    """Read the `count` tensors of the table at `address`. `number` is that of the first."""
    program = tl.program_id(0).to(tl.int64)
    table = _longs_at(address)
    line = tl.full((), 0, tl.int64)
    beyond = count.to(tl.int64)
    while beyond - line > 1:
        middle = (line + beyond) // 2
        has_begun = tl.load(table + middle * TABLE_WIDTH + FIRST_PROGRAM) <= program
        line = tl.where(has_begun, middle, line)
        beyond = tl.where(has_begun, beyond, middle)
    tensor = table + line * TABLE_WIDTH
    first = tl.load(tensor + FIRST_PROGRAM)
    _scan_chunk(
        workspace, keys, tl.load(tensor + ADDRESS), tl.load(tensor + CELLS), tensor + SHAPE,
        blocks, program - first, number + line, first_part + first, KIND, HASHED, LAYOUT,
    )  # fmt: skip


@triton.jit
def _tile_of_parts(workspace, at, end):
    """For the parts from `at` on: their rows, which exist, and each one's finite values."""
    index = at + tl.arange(0, _MERGE_TILE)
    rows = _doubles_at(workspace) + PARTS_AT + index * WIDTH
    exists = index < end
    others = tl.load(rows + NANS, exists, 0) + tl.load(rows + INFS, exists, 0)
    return rows, exists, tl.load(rows + COUNT, exists, 0) - others


@triton.jit(do_not_specialize=["workspace", "number"])
def merge(workspace: tl.int64, number: tl.int64):
    """Pool the parts of one tensor in each program, from this `number` on. See `rows.pool`."""
    number = number.to(tl.int64) + tl.program_id(0)
    span = _longs_at(workspace) + SPANS_AT + 2 * number
    first = tl.load(span)
    end = tl.load(span + 1)

    finites = tl.zeros((_MERGE_TILE,), tl.float64)
    nans = tl.zeros_like(finites)
    infs = tl.zeros_like(finites)
    zeros = tl.zeros_like(finites)
    magnitudes = tl.zeros_like(finites)
    lows = tl.full((_MERGE_TILE,), _INF, tl.float64)
    highs = tl.full((_MERGE_TILE,), -_INF, tl.float64)
    digests = tl.zeros((_MERGE_TILE,), tl.uint64)
    at = first
    while at < end:
        rows, exists, weights = _tile_of_parts(workspace, at, end)
        finites += weights
        nans += tl.load(rows + NANS, exists, 0)
        infs += tl.load(rows + INFS, exists, 0)
        zeros += tl.load(rows + ZEROS, exists, 0)
        magnitudes += tl.load(rows + L1, exists, 0)
        lows = tl.minimum(lows, tl.load(rows + MIN, exists, _INF))
        highs = tl.maximum(highs, tl.load(rows + MAX, exists, -_INF))
        digests += tl.load((rows + FINGERPRINT).to(tl.pointer_type(tl.uint64)), exists, 0)
        at += _MERGE_TILE
    finite = tl.sum(finites, 0)
    low = tl.min(lows, 0)
    high = tl.max(highs, 0)
    divisor = tl.maximum(finite, _double(1))

    means = tl.zeros_like(finites)
    at = first
    while at < end:
        rows, exists, weights = _tile_of_parts(workspace, at, end)
        means += weights / divisor * tl.load(rows + MEAN, weights > 0, 0)
        at += _MERGE_TILE
    mean = tl.minimum(tl.maximum(tl.sum(means, 0), low), high)

    scale = _scale_of(low, high)
    variances = tl.zeros_like(finites)
    at = first
    while at < end:
        rows, exists, weights = _tile_of_parts(workspace, at, end)
        spread = tl.load(rows + STD, weights > 0, 0) / scale
        distance = (tl.load(rows + MEAN, weights > 0, 0) * 0.5 - mean * 0.5) / scale * 2
        variances += weights * (spread * spread + distance * distance)
        at += _MERGE_TILE
    variance = tl.sum(variances, 0) / divisor
    l2 = tl.sqrt((variance + (mean / scale) * (mean / scale)) * finite) * scale

    has_values = finite > 0
    nan = tl.full((), _NAN_BITS, tl.int64).to(tl.float64, bitcast=True)
    nan_count = tl.sum(nans, 0)
    inf_count = tl.sum(infs, 0)
    row = _doubles_at(workspace) + number * WIDTH
    _store(
        row,
        finite + nan_count + inf_count,
        nan_count,
        inf_count,
        tl.sum(zeros, 0),
        tl.where(has_values, low, nan),
        tl.where(has_values, high, nan),
        tl.where(has_values, mean, nan),
        tl.where(has_values, tl.sqrt(variance) * scale, nan),
        tl.sum(magnitudes, 0),
        tl.sum(digests, 0),
    )
    tl.store(row + L2, tl.where(has_values, l2, _double(0)))
    tl.store(row + ENTRY, _double(0))
