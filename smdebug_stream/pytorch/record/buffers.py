"""Looks for NaN in the models' buffers, such as batch norm's running statistics.

Training doesn't use those, so they can be spoilt with every loss finite. A few are read at each
step, in turn. One that is spoilt is read at every step, until it no longer is.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch.nn import Module

from ...events import rows as R
from ...rank.step.block import DISCARD, StepBlock
from ..model.models import Models
from ..tensors.dtypes import PLAIN
from ..tensors.reader import TensorReader

BUFFERS_A_STEP = 8
MAX_SIZE = 1 << 16
"""In elements. Larger buffers are masks and tables, which don't change."""
MAX_NAME_LENGTH = 200


@dataclass(eq=False)
class Buffer:
    """One floating-point buffer, and what its readings have shown."""

    owner: Callable[[], Module | None]
    name: str
    path: str
    may_be_spoilt: bool
    """Running statistics always may. Any other must have been finite, or it is a placeholder."""
    is_spoilt: bool = False

    def get(self) -> Any:
        owner = self.owner()
        tensor: Any = None if owner is None else owner._buffers.get(self.name)
        is_of_floats = type(tensor) in PLAIN and tensor.is_floating_point()
        return tensor if is_of_floats and 0 < tensor.numel() <= MAX_SIZE else None


def _buffers_of(models: Models) -> list[Buffer]:
    found = [
        Buffer(layer.module, name, f"{layer.path}.{name}".lstrip("."), name.startswith("running_"))
        for layer in models.layers.values()
        if isinstance(own := getattr(layer.module(), "_buffers", None), dict)
        for name in own
    ]
    return [buffer for buffer in found if buffer.get() is not None]


def check(block: StepBlock, models: Models, reader: TensorReader) -> None:
    """Read the buffers that are due as a step ends. After a skipped step, all are."""
    buffers = models.cached(_buffers_of)
    if not buffers or "weights" not in block.collections:
        return
    period = 1 if block.skipped else -(-len(buffers) // BUFFERS_A_STEP)
    due = [each for each in buffers if each.is_spoilt][:1] or buffers[block.step % period :: period]
    tensors = [each.get() for each in due]
    if not any(tensor is None for tensor in tensors):
        slots = reader.measure_many(block, [DISCARD] * len(due), tensors)
        if len(slots) == len(due):
            block.derived.append(functools.partial(_note_spoilt, due, slots))


def _note_spoilt(
    buffers: list[Buffer], slots: list[int], rows: R.Array, signals: dict[str, Any]
) -> None:
    for buffer, slot in zip(buffers, slots, strict=True):
        is_finite = not (rows.item(slot, R.NANS) or rows.item(slot, R.INFS))
        buffer.may_be_spoilt |= is_finite
        is_a_mask = not rows.item(slot, R.NANS) and not buffer.name.startswith("running_")
        buffer.is_spoilt = buffer.may_be_spoilt and not is_finite and not is_a_mask
        if buffer.is_spoilt:
            name = buffer.path.encode(errors="replace").decode()[:MAX_NAME_LENGTH]
            signals.setdefault("non_finite_buffer", name)
