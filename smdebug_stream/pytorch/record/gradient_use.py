"""Follows what the script does to its gradients between a backward pass and the update.

It finds passes whose gradients are cleared unused, and clipping that comes before unscaling.
"""

from __future__ import annotations

import functools
import math
import traceback
from itertools import islice
from typing import Any

import torch
from torch.optim import Optimizer

from ...events import rows as R
from ...rank.recorder import Recorder
from ...rank.step.block import DISCARD, StepBlock
from ..model.layers import tensors_of
from ..tensors.dtypes import PLAIN
from ..tensors.reader import TensorReader

CANDIDATES = 8
"""The smallest of the optimizer's last so many parameters is followed."""
MIN_VALUES = 2
SAME_DIRECTION = 0.01
"""The relative change in a gradient's L1 over its L2 norm that rounding may explain."""
CLEARING_PROBES, CLIPPING_PROBES = 4, 8
"""All gradients are read once more for each fault, until so many steps in a row don't show it."""
SAME_NORM = 1e-4
MAX_LIMIT = 100
"""A higher one has been multiplied by the loss scale."""

_Slot = int | None
"""Of a gradient's statistics. None if there was no gradient."""


class LostPasses:
    """Counts a step's backward passes whose gradients were cleared before any optimizer stepped.

    Many methods clear gradients on purpose, having used them in some other way. So passes count
    only if they look like micro-batches: all come from one line, none keeps its graph or gives an
    input a gradient, and the optimizer gets the last one's gradient, if perhaps rescaled. If it
    gets no gradient at all, every pass is lost.
    """

    def __init__(self, recorder: Recorder, reader: TensorReader) -> None:
        self._recorder = recorder
        self._reader = reader
        self._block: StepBlock | None = None
        self._last_passes = 0
        self._probes_left = CLEARING_PROBES
        self._is_following = False
        self._caller = 0
        self._after: _Slot = None
        self._gaps: list[tuple[_Slot, _Slot]] = []
        """The gradient as each pass ended, and as the next began."""
        self._with_input_gradient: StepBlock | None = None

    def input_needs_gradient(self, block: StepBlock) -> None:
        self._with_input_gradient = block

    def pass_begins(self, block: StepBlock, is_plain: bool) -> None:
        """Only the first steps are read, and those that follow one of several passes."""
        if block is not self._block:
            self._is_following = self._last_passes > 1 or self._probes_left > 0
            self._block, self._last_passes, self._gaps = block, 0, []
        self._last_passes += 1
        if not self._is_following:
            return
        caller = hash(tuple((id(at.f_code), line) for at, line in traceback.walk_stack(None)))
        if self._last_passes == 1:
            self._caller = caller
        else:
            self._gaps.append((self._after, self._read(block)))
        self._is_following = is_plain and caller == self._caller

    def pass_ends(self, block: StepBlock) -> None:
        if self._is_following and block is self._block:
            self._after = self._read(block)

    def optimizer_begins(self, block: StepBlock, optimizer: Optimizer) -> None:
        was_following, self._is_following = self._is_following, False
        is_plain = block is self._block and block is not self._with_input_gradient
        if optimizer is not self._recorder.counter.optimizer:
            return
        is_probed, self._probes_left = self._probes_left > 0, self._probes_left - 1
        if was_following and is_plain:
            if self._gaps:
                last = self._after, self._read(block)
                block.derived.append(functools.partial(_note_lost, self._gaps, last))
            if is_probed and self._after is not None:
                found = self._after, _read_all(self._reader, block, optimizer), self._last_passes
                block.derived.append(functools.partial(self._note_all_lost, *found))

    def _note_all_lost(
        self, after: int, used: list[int], passes: int, rows: R.Array, signals: dict[str, Any]
    ) -> None:
        if _is_set(rows, after) and (rows[used, R.ZEROS] == rows[used, R.COUNT]).all():
            signals["lost_passes"], self._probes_left = passes, CLEARING_PROBES

    def _read(self, block: StepBlock) -> _Slot:
        optimizer = self._recorder.counter.optimizer
        if not isinstance(optimizer, Optimizer):
            return None
        last = reversed(optimizer.param_groups[-1]["params"])
        usable = (each for each in last if each.requires_grad and each.numel() >= MIN_VALUES)
        tensor = min(islice(usable, CANDIDATES), key=torch.Tensor.numel, default=None)
        if tensor is None or type(tensor.grad) not in PLAIN:
            return None
        return self._reader.measure(block, DISCARD, tensor.grad)


def _read_all(reader: TensorReader, block: StepBlock, optimizer: Optimizer) -> list[int]:
    gradients = [each.grad for each in tensors_of(optimizer)]
    plain = [each for each in gradients if each is not None and type(each) in PLAIN]
    return reader.measure_many(block, [DISCARD] * len(plain), plain)


def _is_set(rows: R.Array, slot: _Slot) -> bool:
    return slot is not None and 0 < rows[slot, R.L2] < math.inf


def _note_lost(
    gaps: list[tuple[_Slot, _Slot]],
    last: tuple[_Slot, _Slot],
    rows: R.Array,
    signals: dict[str, Any],
) -> None:
    is_set = functools.partial(_is_set, rows)
    if all(map(is_set, last)):
        left, used = (rows[slot, R.L1] / rows[slot, R.L2] for slot in last)
        if math.isclose(left, used, rel_tol=SAME_DIRECTION):
            signals["lost_passes"] = sum(is_set(end) and not is_set(next) for end, next in gaps)


class ScaledClipping:
    """Notes a clipping of gradients that a `GradScaler` has yet to unscale.

    `clip_grad_norm_` tells its limit. Any other way shows in the gradients as the scaler gets them:
    their norm, or their largest value, is the same as at the step before.
    """

    def __init__(self, reader: TensorReader) -> None:
        self._reader = reader
        self._probes_left = CLIPPING_PROBES
        self._last_norm = self._last_largest = 0.0
        self.are_scaled = False
        """Whether the last backward pass was of a scaled loss, and nothing has unscaled since."""
        self._clipped: tuple[int, float] | None = None
        """The id of one parameter that was clipped meanwhile, and the largest norm allowed."""

    def on_clip(self, parameters: Any = None, max_norm: Any = None, *_: Any, **__: Any) -> None:
        if self.are_scaled and isinstance(parameters, list) and isinstance(max_norm, int | float):
            clipped = next((each for each in parameters if each.grad is not None), None)
            if clipped is not None and math.isfinite(max_norm):
                self._clipped = id(clipped), float(max_norm)

    def unscaling_begins(self, block: StepBlock | None, optimizer: Optimizer) -> None:
        were_scaled, self.are_scaled = self.are_scaled, False
        clipped, self._clipped = self._clipped, None
        if block and clipped and clipped[0] in map(id, tensors_of(optimizer)):
            block.signals["scaled_clip_norm"] = clipped[1]
        elif block and were_scaled and self._probes_left > 0:
            slots = _read_all(self._reader, block, optimizer)
            block.derived.append(functools.partial(self._note_limit, slots))

    def _note_limit(self, slots: list[int], rows: R.Array, signals: dict[str, Any]) -> None:
        own = rows[slots]
        if own[:, [R.NANS, R.INFS]].any():  # the scale is still coming down
            return
        norm = math.hypot(*own[:, R.L2])
        largest = float(abs(own[:, [R.MIN, R.MAX]]).max(initial=0))
        limit = largest if largest == self._last_largest else 0.0
        if not limit and math.isclose(norm, self._last_norm, rel_tol=SAME_NORM):
            limit = norm
        self._last_norm, self._last_largest = norm, largest
        if 0 < limit <= MAX_LIMIT:
            signals["scaled_clip_norm"], self._probes_left = limit, CLIPPING_PROBES
        else:
            self._probes_left -= 1
