"""Tells whether a DataLoader's workers all give the same batches.

Workers take turns, so a *round* has one batch from each. Only a pass's first rounds are compared,
and a healthy loader is let go at its second batch.
"""

from __future__ import annotations

import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from ..tensors.dtypes import PLAIN

ROUNDS = 4
VALUES_HASHED = 4096
"""Of each array, evenly spread."""
MAX_DEPTH = 6


class _Unreadable(Exception):
    """A batch has a part that can't be compared, and which may be what differs."""


class WorkerRounds:
    """Compares the batches in the first rounds of one pass."""

    def __init__(self, workers: int) -> None:
        self.is_undecided = workers > 1
        self.repeating = 0
        """The number of workers, once they are known to repeat one another."""
        self._workers = workers
        self._marks: list[int] = []
        self._last_indices: Any = ()

    def add(self, batch: Any, indices: Any) -> None:
        """`indices` are the sampler's, or empty. A sampler that repeats them does so on purpose."""
        self.is_undecided = False
        if len(indices) and np.array_equal(indices, self._last_indices):
            return
        self._last_indices = indices
        try:
            mark = _checksum(batch, 0, 0)
        except _Unreadable:
            return
        begins_round = len(self._marks) % self._workers == 0
        # A batch that comes in every round is made up, as in a benchmark.
        if mark not in self._marks if begins_round else mark == self._marks[-1]:
            self._marks.append(mark)
            self.is_undecided = len(self._marks) < ROUNDS * self._workers
            self.repeating = 0 if self.is_undecided else self._workers


def _checksum(value: Any, so_far: int, depth: int) -> int:
    if type(value) in PLAIN and value.is_cpu and value.layout == torch.strided:
        if value.is_nested or value.is_quantized:
            raise _Unreadable
        value = value.detach().flatten()[:: value.numel() // VALUES_HASHED + 1].tolist()
        return zlib.crc32(repr(value).encode(), so_far)
    if isinstance(value, np.ndarray) and value.dtype.kind != "O":
        return zlib.crc32(value.flat[:: value.size // VALUES_HASHED + 1].tobytes(), so_far)
    if isinstance(value, str | bytes | int | float | None):
        return zlib.crc32(ascii(value).encode(), so_far)
    if depth == MAX_DEPTH or not isinstance(value, Mapping | list | tuple):
        raise _Unreadable
    for member in value.values() if isinstance(value, Mapping) else value:
        so_far = _checksum(member, so_far, depth + 1)
    return so_far
