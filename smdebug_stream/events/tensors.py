"""Full tensors: which ones are wanted, and how they are cut into chunks and joined again."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from .catalog import matches
from .records import MODES, TensorChunk
from .rows import Array

CHUNK_BYTES = 4 << 20
OFFERED = "offered"
"""In place of an alert's id: the bus keeps this chunk in memory, and stores it only if an alert asks."""


@dataclass(frozen=True)
class Need:
    """Full tensors that the ranks should send."""

    pattern: str
    every: int = 1
    """In steps when training, in batches otherwise."""
    mode: str | None = None
    """None for all modes."""

    def __post_init__(self) -> None:
        if self.every < 1:
            raise ValueError(f"every must be 1 or more, not {self.every}")
        if self.mode not in (None, *MODES):
            raise ValueError(f"mode must be one of {', '.join(MODES)}, not {self.mode!r}")

    def wants(self, name: str, mode: str, index: int) -> bool:
        return index % self.every == 0 and self.mode in (None, mode) and matches(name, [self.pattern])


def split(value: Array, *, tensor: str, dtype: str, mode: str, step: int, batch: int = 0) -> Iterator[TensorChunk]:
    head = TensorChunk(
        mode=mode, step=step, batch=batch, tensor=tensor, dtype=dtype, stored_as=value.dtype.name, shape=value.shape
    )
    raw = np.ascontiguousarray(value).reshape(-1).view(np.uint8)
    for offset in range(0, max(len(raw), 1), CHUNK_BYTES):
        yield replace(head, offset=offset, data=raw[offset : offset + CHUNK_BYTES].tobytes())


def join(chunks: Iterable[TensorChunk]) -> Array | None:
    """The tensor, or None while a piece of it is missing."""
    pieces = sorted({chunk.offset: chunk for chunk in chunks}.values(), key=lambda chunk: chunk.offset)
    dtype, shape = np.dtype(pieces[0].stored_as), pieces[0].shape
    if sum(len(piece.data) for piece in pieces) != math.prod(shape) * dtype.itemsize:
        return None
    return np.frombuffer(bytearray().join(piece.data for piece in pieces), dtype).reshape(shape)
