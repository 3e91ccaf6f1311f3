"""Helpers with which an adapter records a NumPy array's statistics, and copies it if wanted."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from ..events.rows import Array
from .full_tensors import RING_BYTES
from .recorder import Recorder
from .step.block import DISCARD, StepBlock, TensorCopy

HASHED = ("weights/", "inputs/")
"""The collections that get a fingerprint."""
MAX_KEPT_INPUTS = 1024
_USER_DEFINED = 2
"""A value of `dtype.isbuiltin`."""


def copy_of(value: Array) -> TensorCopy:
    """Copy an array. Floats that NumPy itself lacks, such as bfloat16, become float32."""
    copy = np.array(value, np.float32 if value.dtype.isbuiltin == _USER_DEFINED else None)
    return TensorCopy(lambda: copy, value.dtype.name, copy.nbytes)


def keep_input(
    recorder: Recorder,
    block: StepBlock,
    name: str,
    nbytes: int,
    copy: Callable[[], TensorCopy],
    room: int = RING_BYTES,
) -> None:
    """Keep an input as evidence. Those of later micro-batches are `name#1`, `name#2` and so on."""
    if not recorder.capture.keep_batches:
        return
    kept = block.batch_copy
    if nbytes + sum(each.nbytes for each in kept.values()) > room:
        recorder.note(f"Input batches over {room >> 20} MB are not kept whole as evidence.")
    elif len(kept) < MAX_KEPT_INPUTS:
        key = name
        repeat = 0
        while key in kept:
            repeat += 1
            key = f"{name}#{repeat}"
        kept[key] = copy()


def keep(recorder: Recorder, block: StepBlock, name: str, value: Array) -> None:
    """Copy the whole tensor, if anything wants it."""
    if block.wanted and block.wanted(name):
        block.full[name] = copy_of(value)
    if name.startswith("inputs/"):
        keep_input(recorder, block, name, value.nbytes, lambda: copy_of(value))


def record(
    recorder: Recorder, block: StepBlock, name: str, value: Array, **info: Any
) -> int | None:
    """Record an array, and return its slot in the block, or None if it is excluded.

    `info` holds fields of `TensorInfo`.
    """
    entry = recorder.names.entry(name, value.shape, value.dtype.name, **info)
    if entry == DISCARD:
        return None
    keep(recorder, block, name, value)
    return block.add_array(entry, value, name.startswith(HASHED))
