"""One tensor's statistics as a row of twelve 8-byte cells, and how rows merge.

Every cell is a float64, except that the last holds the fingerprint's 64 bits (0 for none).
`min`, `max`, `mean` and `std` are NaN where a tensor has no finite value.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

ENTRY, COUNT, NANS, INFS, ZEROS, MIN, MAX, MEAN, STD, L1, L2, FINGERPRINT = range(12)
WIDTH = 12
COUNTS = {"count": COUNT, "nan_count": NANS, "inf_count": INFS, "zero_count": ZEROS}
MEASURES = {"min": MIN, "max": MAX, "mean": MEAN, "std": STD, "l1": L1, "l2": L2}

ABSENT = np.array([-1, 0, 0, 0, 0, *[np.nan] * 6, 0.0])
"""The row of a tensor that a rank did not record."""


def no_rows() -> Array:
    return np.empty((0, WIDTH))


def by_cell(blocks: Sequence[Array]) -> Array:
    """Concatenate arrays of rows into one that is indexed `[cell, row]`, for sums over a cell."""
    cells = np.empty((WIDTH, sum(map(len, blocks))))
    np.concatenate(blocks, out=cells.T)
    return cells


def fingerprints(rows: Array) -> Array:
    """A writable view of the fingerprint cells."""
    return rows.view(np.uint64)[..., FINGERPRINT]


def pool(rows: Array, starts: Array, weights: Array | float = 1.0) -> Array:
    """Merge the runs of rows that begin at `starts`, as if their tensors were concatenated.

    A row with weight 1/n counts as one of n copies of the same tensor. Fingerprints are left at 0.
    """
    out = np.zeros((len(starts), *rows.shape[1:]))
    lengths = np.diff(starts, append=len(rows))
    finite = (rows[..., COUNT] - rows[..., NANS] - rows[..., INFS]) * weights

    def cell(column: int) -> Array:
        return np.where(finite > 0, rows[..., column], 0.0)

    with np.errstate(all="ignore"):
        out[..., ENTRY] = np.maximum.reduceat(rows[..., ENTRY], starts)
        for column in COUNTS.values():
            out[..., column] = np.ceil(
                np.add.reduceat(rows[..., column] * weights, starts).round(4)
            )
        out[..., MIN] = np.fmin.reduceat(rows[..., MIN], starts)
        out[..., MAX] = np.fmax.reduceat(rows[..., MAX], starts)
        # The pooled variance is the mean of each part's variance and squared distance from
        # the pooled mean. hypot takes its root without overflow.
        total = np.add.reduceat(finite, starts)
        share = finite / np.repeat(total, lengths, axis=0)
        out[..., MEAN] = np.add.reduceat(share * cell(MEAN), starts)
        spread = np.hypot(cell(STD), cell(MEAN) - np.repeat(out[..., MEAN], lengths, axis=0))
        out[..., STD] = np.hypot.reduceat(np.sqrt(share) * spread, starts)
        out[..., L1] = np.add.reduceat(cell(L1) * weights, starts)
        out[..., L2] = np.hypot.reduceat(cell(L2) * np.sqrt(weights), starts)
    return out


def merge_repeats(rows: Array) -> Array:
    """Merge each tensor's rows into its first one, since a module may be called many times."""
    if len(set(rows[:, ENTRY].tolist())) == len(rows):
        return rows
    _, first, inverse = np.unique(rows[:, ENTRY], return_index=True, return_inverse=True)
    order = np.argsort(first[inverse], kind="stable")
    grouped = rows[order]
    starts = np.flatnonzero(np.diff(grouped[:, ENTRY], prepend=-1))
    lengths = np.diff(starts, append=len(rows))
    merged = np.where((lengths > 1)[:, None], pool(grouped, starts), grouped[starts])
    # Each call's fingerprint gets an odd factor of its own, so the order of the calls counts.
    call = np.arange(len(rows)) - np.repeat(starts, lengths)
    factors = (2 * call + 1).astype(np.uint64)
    fingerprints(merged)[:] = np.add.reduceat(fingerprints(grouped) * factors, starts)
    return merged
