"""Tensors' statistics in a form that adds up, so that a shard can pool millions of rows a second.

`rows.pool` is more careful with huge values and tiny spreads, and several times slower.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from . import rows as R
from .rows import Array

SUM = R.MEAN
"""Totals are `[cell, tensor]`, with a row's cells, but that `mean` is a sum and `l2` is squared.
`std` is unused. Fingerprints are added, and of the entries the latest counts."""
_ADDED = (R.COUNT, R.NANS, R.INFS, R.ZEROS, SUM, R.L1, R.L2)


def of_blocks(blocks: Sequence[Array]) -> Array:
    """Of each of their rows."""
    totals = R.by_cell(blocks)
    finite = totals[R.COUNT] - totals[R.NANS] - totals[R.INFS]
    with np.errstate(all="ignore"):
        totals[SUM] *= finite
        totals[R.L2] **= 2
    if not finite.all():
        totals[SUM : R.L2 + 1, finite == 0] = 0
    return totals


def fingerprints(totals: Array) -> Array:
    """A writable view."""
    return totals[R.FINGERPRINT].view(np.uint64)


def none(groups: int) -> Array:
    totals = np.zeros((R.WIDTH, groups))
    totals[R.ENTRY] = -1
    totals[R.MIN : R.MAX + 1] = np.nan
    return totals


def add(pooled: Array, groups: Array, totals: Array) -> None:
    """Add each of `totals` to its group's."""
    with np.errstate(all="ignore"):
        for cell in _ADDED:
            np.add.at(pooled[cell], groups, totals[cell])
    np.maximum.at(pooled[R.ENTRY], groups, totals[R.ENTRY])
    np.fmin.at(pooled[R.MIN], groups, totals[R.MIN])
    np.fmax.at(pooled[R.MAX], groups, totals[R.MAX])
    np.add.at(fingerprints(pooled), groups, fingerprints(totals))


def along(totals: Array, axis: int) -> Array:
    """Pool totals that have a further axis, such as `[cell, rank, tensor]`."""
    with np.errstate(all="ignore"):
        pooled = np.empty(totals.shape[:axis] + totals.shape[axis + 1 :])
        for cell in _ADDED:
            totals[cell].sum(axis - 1, out=pooled[cell])
    pooled[R.STD] = 0
    pooled[R.ENTRY] = totals[R.ENTRY].max(axis - 1)
    pooled[R.MIN] = np.fmin.reduce(totals[R.MIN], axis - 1)
    pooled[R.MAX] = np.fmax.reduce(totals[R.MAX], axis - 1)
    fingerprints(pooled)[:] = fingerprints(totals).sum(axis - 1)
    return np.asarray(pooled)


def to_rows(totals: Array, copies: Array | float = 1.0) -> Array:
    """Where the tensors were so many copies of one, they count once."""
    rows = np.array(totals.T, order="C")
    finite = totals[R.COUNT] - totals[R.NANS] - totals[R.INFS]
    with np.errstate(all="ignore"):
        mean = totals[SUM] / finite
        rows[:, R.MEAN] = mean
        rows[:, R.STD] = np.sqrt(np.maximum(totals[R.L2] / finite - mean**2, 0))
        for cell in R.COUNTS.values():
            rows[:, cell] = np.ceil(totals[cell] / copies)
        rows[:, R.L1] = totals[R.L1] / copies
        rows[:, R.L2] = np.sqrt(totals[R.L2] / copies)
    rows[totals[R.ENTRY] < 0] = R.ABSENT
    return rows
