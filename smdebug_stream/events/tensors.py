"""Full tensors: which ones are wanted, and how they are cut into chunks and joined again."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from .catalog import matches
from .records import MODES, TensorChunk
from .rows import Array

CHUNK_BYTES = 4 << 20
_SCATTER = 7919
"""A prime offset, which keeps the sampled values of a matrix from falling in one column."""
SAMPLES = "samples/"
ORIGIN_PREFIX = "origin/"
"""In an alert's evidence, the prefix of the inputs and weights of the module that made a NaN."""
DATASET_INDICES = "dataset_indices"
"""The name, in an alert's evidence, of each sample's index in the data loader's dataset."""
OFFERED = "offered"
"""The `alert` of a chunk that the bus keeps in memory until a real alert asks for it."""


@dataclass(frozen=True)
class Need:
    """Full tensors that the ranks should send."""

    pattern: str
    every: int = 1
    """In steps when training, in batches otherwise."""
    mode: str | None = None
    """None for all modes."""
    regex: str = ""
    """Narrows the pattern to tensors in whose name, ours or smdebug's, this is found."""
    layer_types: tuple[str, ...] = ()
    """Narrows it to these classes of layer. With `regex`, a tensor must pass one of the two."""
    sample: int = 0
    """If set, only this many evenly spread values are sent, as `samples/<name>`."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "layer_types", tuple(self.layer_types))
        if self.every < 1:
            raise ValueError(f"every must be 1 or more, not {self.every}")
        if self.sample < 0:
            raise ValueError(f"sample must be 0 or more, not {self.sample}")
        if self.mode not in (None, *MODES):
            raise ValueError(f"mode must be one of {', '.join(MODES)}, not {self.mode!r}")
        try:
            re.compile(self.regex)
        except re.error as error:
            raise ValueError(f"{self.regex!r} is not a regular expression: {error}") from None

    def covers(self, name: str, module_type: str = "") -> bool:
        """Whether it names this tensor, which a layer of this class owns or produced."""
        return _covers(self.pattern, self.regex, self.layer_types, name, module_type)

    def due(self, mode: str, index: int) -> bool:
        return index % self.every == 0 and self.mode in (None, mode)

    def wants(self, name: str, mode: str, index: int, module_type: str = "") -> bool:
        return self.due(mode, index) and self.covers(name, module_type)

    def take(self, value: Array) -> Array:
        """The values that are sent of a whole tensor. A sample has the same places each time."""
        if not self.sample:
            return value
        count = min(self.sample, value.size)
        starts = np.arange(count + 1) * value.size // max(count, 1)
        within_stretch = np.arange(count) * _SCATTER % np.diff(starts)
        return value.flat[starts[:-1] + within_stretch]


@functools.lru_cache(1 << 16)
def _covers(
    pattern: str, regex: str, layer_types: tuple[str, ...], name: str, module_type: str
) -> bool:
    if not matches(name, [pattern]):
        return False
    if module_type in layer_types or not (regex or layer_types):
        return True
    return bool(regex) and any(
        re.search(regex, spelling) for spelling in _spellings(name, module_type)
    )


def _spellings(name: str, module_type: str) -> list[str]:
    """Our name for a tensor and smdebug's, less its prefix of the model's or loss's class."""
    collection, _, path = name.partition("/")
    layer, _, index = path.partition(":")
    others = {
        "gradients": [f"gradient/{path}"],
        "outputs": [
            f"{layer}_output_{index or 0}",
            *(["predictions"] if path == module_type else []),
        ],
        "inputs": ["labels", "Loss_input_1"] if path == "target" else [f"input_{path}"],
        "losses": ["Loss_output_0" if path == "loss" else f"{path}_output_0"],
        "scalars": [f"scalar/{path}"],
    }
    return [name, path, *others.get(collection, ())]


def split(
    value: Array, *, tensor: str, dtype: str, mode: str, step: int, batch: int = 0
) -> Iterator[TensorChunk]:
    head = TensorChunk(
        mode=mode,
        step=step,
        batch=batch,
        tensor=tensor,
        dtype=dtype,
        stored_as=value.dtype.name,
        shape=value.shape,
    )
    raw = np.ascontiguousarray(value).reshape(-1).view(np.uint8)
    for offset in range(0, max(len(raw), 1), CHUNK_BYTES):
        yield replace(head, offset=offset, data=raw[offset : offset + CHUNK_BYTES].tobytes())


def join(chunks: Iterable[TensorChunk]) -> Array | None:
    """Join a tensor's chunks. Returns None while one of them is missing."""
    pieces = sorted(
        {chunk.offset: chunk for chunk in chunks}.values(), key=lambda chunk: chunk.offset
    )
    dtype, shape = np.dtype(pieces[0].stored_as), pieces[0].shape
    if sum(len(piece.data) for piece in pieces) != math.prod(shape) * dtype.itemsize:
        return None
    return np.frombuffer(bytearray().join(piece.data for piece in pieces), dtype).reshape(shape)
