"""Records an optimizer's step count, and how the gradients compare with Adam's second moment."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable
from typing import Any

import torch
from torch.optim import Optimizer

from ...events import rows as R
from ...events.field_types import MAX_COUNT
from ...rank.step.block import DISCARD, StepBlock
from ..tensors.reader import TensorReader, local

MAX_CANDIDATES = 8
"""The smallest of this many parameters, at each end of the model, is read."""
MIN_VALUES = 8

Sample = tuple[int, int, float]
"""The slots of a gradient and of its second moment, and the decay of that moment."""


def record_state(optimizer: Optimizer, block: StepBlock, reader: TensorReader) -> None:
    """Add these to the step's signals, as the optimizer begins. It doesn't wait for a device."""
    state = next((own for own in optimizer.state.values() if isinstance(own, dict) and own), None)
    block.signals["optimizer_had_state"] = state is not None
    if state is None:
        return
    count = state.get("step")
    if isinstance(count, torch.Tensor) and count.numel() == 1 and not count.is_cpu:
        slots = reader.measure_many(block, [DISCARD], [count])
        block.derived += [functools.partial(_count_in, slot) for slot in slots]
    elif isinstance(count, int | float) or (isinstance(count, torch.Tensor) and count.numel() == 1):
        _note_count(float(count), block.signals)
    are_still_scaled = getattr(optimizer, "grad_scale", None) is not None
    if not are_still_scaled:
        first, last = optimizer.param_groups[0], optimizer.param_groups[-1]
        ends = (first, first["params"][:MAX_CANDIDATES]), (last, last["params"][-MAX_CANDIDATES:])
        samples = [_sample(optimizer, *end, block, reader) for end in ends]
        block.derived.append(functools.partial(_over_moments, list(filter(None, samples))))


def _sample(
    optimizer: Optimizer,
    group: dict[str, Any],
    tensors: Iterable[Any],
    block: StepBlock,
    reader: TensorReader,
) -> Sample | None:
    betas = group.get("betas")
    if not isinstance(betas, tuple | list) or len(betas) != 2 or not isinstance(betas[1], float):
        return None
    usable = [each for each in tensors if each.grad is not None]
    usable = [each for each in usable if local(each).numel() >= MIN_VALUES]
    for tensor in sorted(usable, key=torch.Tensor.numel):
        gradient, moment = tensor.grad, optimizer.state.get(tensor, {}).get("exp_avg_sq")
        if isinstance(moment, torch.Tensor) and not gradient.is_sparse:
            slots = reader.measure(block, DISCARD, gradient), reader.measure(block, DISCARD, moment)
            return None if slots[0] is None or slots[1] is None else (slots[0], slots[1], betas[1])
    return None


def _count_in(slot: int, rows: R.Array, signals: dict[str, Any]) -> None:
    if rows[slot, R.COUNT]:
        _note_count(rows[slot, R.MEAN], signals)


def _note_count(count: float, signals: dict[str, Any]) -> None:
    if 0 <= count < MAX_COUNT:
        signals["optimizer_steps"] = int(count)


def _over_moments(samples: list[Sample], rows: R.Array, signals: dict[str, Any]) -> None:
    """Note the gradient-to-moment ratio. Of two tensors the smaller counts, as one may be odd."""
    steps = signals.get("optimizer_steps")
    ratios = [
        float(rows[gradient, R.L2]) ** 2 * (1 - decay**steps) / float(rows[moment, R.L1])
        for gradient, moment, decay in samples
        if steps and rows[moment, R.L1] > 0 and rows[gradient, R.L2] < 1e100
    ]
    if ratios and math.isfinite(min(ratios)):
        signals["gradient_over_moment"] = min(ratios)
