"""The interface of the functions that compute a tensor's statistics, and the dtypes they read."""

from __future__ import annotations

from typing import Protocol

import numpy as np

from ...events.rows import Array

FLOAT32, BFLOAT16, FLOAT64, INT64 = range(4)
"""The *kinds*, or element types, that are read directly. Others are widened to one of these."""
CELL_TYPES = (np.float32, np.uint16, np.float64, np.int64)
"""How NumPy holds each kind."""
FLOAT16, FLOAT8_E4M3, FLOAT8_E5M2, INT32, INT16, INT8, UINT8 = range(4, 11)
"""The Triton reducer reads these as well, since on a GPU a widened copy costs too much."""


class Reducer(Protocol):
    """A function that reduces a tensor's memory to one row of statistics."""

    def __call__(
        self, address: int, count: int, kind: int, hashed: bool, rows: Array, slot: int, /
    ) -> object:
        """Fill in `rows[slot]`, but for its entry, from the `count` cells at `address`.

        `count` is above 0, and the cells are only read. `events/rows.py` has the row's columns:
        the counts are exact, and the other statistics are those of the finite values, with no
        overflow on the way. If `hashed`, the fingerprint is the very one that `fingerprint.py`
        defines, and else it is 0.
        """


def widen(array: Array) -> tuple[Array, int]:
    """A contiguous array with the same values, and its kind."""
    dtype = array.dtype
    if dtype.name == "bfloat16":
        return np.ascontiguousarray(array).view(np.uint16), BFLOAT16
    if dtype.kind == "c":
        return widen(np.ascontiguousarray(array).view(array.real.dtype))
    if dtype.kind in "biu":
        kind = FLOAT64 if dtype == np.uint64 else INT64
    elif dtype.kind == "f" or dtype.name.startswith("float"):  # such as float8, from other packages
        kind = FLOAT64 if dtype.itemsize >= 8 else FLOAT32
    else:
        raise TypeError(f"expected numbers, got {dtype}")
    return np.ascontiguousarray(array, CELL_TYPES[kind]), kind
