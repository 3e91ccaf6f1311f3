"""Finds the memory addresses of ordinary tensors, so that a kernel can read them in place.

Reading through the pointer is quick, and `.numpy()` would bar FSDP from ever resizing the storage.
"""

from __future__ import annotations

from collections.abc import Sequence
from operator import attrgetter
from typing import NamedTuple

import torch
from torch import Tensor

PLAIN = frozenset({Tensor, torch.nn.Parameter})
_WIDEST_CELL = 8
_PAST_ANY_OFFSET = 1 << 40
dtype_of = attrgetter("dtype")
_is_nested = attrgetter("is_nested")


def address_of(tensor: Tensor) -> int:
    """The address of a plain, contiguous tensor's data, on any device. It is 0 for any other."""
    try:
        if type(tensor) not in PLAIN or not tensor.is_contiguous():
            return 0
        address = tensor.data_ptr()
        is_freed = address <= tensor.storage_offset() * _WIDEST_CELL  # such storage starts at 0
        return 0 if is_freed or tensor.is_neg() or tensor.is_nested else address
    except RuntimeError:  # sparse, or a wrapper with no storage
        return 0


class TensorAddresses(NamedTuple):
    """The addresses, sizes and dtypes of several plain, non-empty tensors on one device."""

    device: int
    """Its index. The host's is -1."""
    addresses: list[int]
    counts: tuple[int, ...]
    dtypes: list[torch.dtype]


def columns_of(tensors: Sequence[Tensor]) -> TensorAddresses | None:
    """Describe many tensors with no Python loop, for speed. None unless all are ordinary."""
    try:
        if not PLAIN.issuperset(map(type, tensors)) or not all(map(Tensor.is_contiguous, tensors)):
            return None
        addresses = list(map(Tensor.data_ptr, tensors))
        is_one_freed = min(addresses) < _PAST_ANY_OFFSET and not all(map(address_of, tensors))
    except RuntimeError:
        return None
    if is_one_freed or any(map(Tensor.is_neg, tensors)) or any(map(_is_nested, tensors)):
        return None
    counts = tuple(map(Tensor.numel, tensors))
    device, *others = set(map(Tensor.get_device, tensors))
    if others or not all(counts):
        return None
    return TensorAddresses(device, addresses, counts, list(map(dtype_of, tensors)))
