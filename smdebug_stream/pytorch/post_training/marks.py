"""A *mark* is a hash of a matrix that a copy of it in another process has too.

It covers the first values only, which are on rank 0 however the matrix is sharded, and which stay
first when an inference engine fuses matrices. They are rounded to bfloat16, as the copy's may be.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from ...events import rows as R
from ...events.field_types import MAX_COUNT
from ...rank.kernels import numpy_reducer, reducer
from ...rank.step.block import DISCARD, StepBlock
from ..tensors.dtypes import PLAIN
from ..tensors.reader import TensorReader, local

SAMPLE_SIZE = 256
_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def sample_of(weight: Any) -> torch.Tensor | None:
    """A view of its first values. None unless it is a dense matrix whose values are there."""
    tensor = local(weight)
    if type(tensor) not in PLAIN or tensor.dtype not in _DTYPES or tensor.dim() < 2:
        return None
    if tensor.layout != torch.strided or not tensor.is_contiguous() or not tensor.numel():
        return None
    if not (tensor.is_cpu or tensor.is_cuda) or not tensor.untyped_storage().nbytes():
        return None
    return tensor.detach().view(-1)[:SAMPLE_SIZE]


def mark_of(sample: torch.Tensor) -> int:
    """The mark of a sample that is on the host."""
    cells, row = sample.to(torch.bfloat16).float().numpy(), np.zeros((1, R.WIDTH))
    numpy_reducer.measure(cells.ctypes.data, cells.size, reducer.FLOAT32, True, row, 0)
    return int(R.fingerprints(row)[0]) % MAX_COUNT


def record(block: StepBlock, reader: TensorReader, last_first: Iterable[Any]) -> None:
    """Put the mark of the last trained matrix in a step's signals, without waiting for a GPU."""
    trained = (each for each in last_first if each is not None and each.requires_grad)
    sample = next((each for each in map(sample_of, trained) if each is not None), None)
    if sample is not None:
        rounded = sample.to(torch.bfloat16, copy=True)
        for slot in reader.measure_many(block, [DISCARD], [rounded], hashed=True):
            block.derived.append(functools.partial(_note_mark, slot))


def _note_mark(slot: int, rows: R.Array, signals: dict[str, Any]) -> None:
    if rows[slot, R.COUNT]:
        signals["weights_mark"] = int(R.fingerprints(rows)[slot]) % MAX_COUNT
