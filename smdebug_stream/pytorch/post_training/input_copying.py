"""Measures how often a language model predicts the token that it was just given."""

from __future__ import annotations

import functools
import re
from typing import Any

import torch

from ...events import rows as R
from ...rank.step.block import DISCARD, StepBlock
from ..model.layers import Layer
from ..tensors.dtypes import PLAIN
from ..tensors.reader import TensorReader, leaves

FIRST_STEPS = 512
"""A model that is taught to copy learns that at once, so later steps are not read."""
STEPS_BETWEEN_READINGS = 4
MAX_LOGITS = 1 << 22
MIN_POSITIONS, MAX_POSITIONS = 32, 512
MIN_CHANGES = 16
"""The fewest positions, among those whose next token is another, that make a reading."""
_AUTOENCODER = re.compile(r"(?i:auto_?encoder)|AE(?![a-z])")
_TOKENS = (torch.int64, torch.int32)


class InputCopying:
    """Sets the signal `copied_inputs` at a few of a recording's first steps."""

    def __init__(self, reader: TensorReader) -> None:
        self._reader = reader
        self._readings_left = FIRST_STEPS // STEPS_BETWEEN_READINGS
        self.due_at: float = 0
        """The first step at which `read` wants to be called again."""

    def read(self, block: StepBlock, layer: Layer, args: Any, keywords: Any, output: Any) -> None:
        """A model has returned `output` in a training step."""
        self._readings_left -= 1
        self.due_at = block.step + STEPS_BETWEEN_READINGS if self._readings_left else float("inf")
        given = _plain((keywords.get("input_ids"), args, keywords))
        tokens = next((each for each in given if each.dtype in _TOKENS and each.dim() == 2), None)
        if tokens is None or _AUTOENCODER.search(layer.module_type):
            return
        for logits in _plain(output):
            has_scores = logits.dim() == 3 and logits.is_floating_point() and logits.numel()
            if has_scores and logits.shape[:2] == tokens.shape and logits.device == tokens.device:
                self._compare(block, tokens, logits.detach())
                return

    def _compare(self, block: StepBlock, tokens: torch.Tensor, logits: torch.Tensor) -> None:
        """Only where the next token is another can copying be told from predicting."""
        positions = min(max(MAX_LOGITS // logits.shape[2], MIN_POSITIONS), MAX_POSITIONS)
        length = min(tokens.shape[1] - 1, positions)
        if length < 1 or logits.element_size() == 1:
            return
        rows = positions // length
        given = tokens[:rows, :length]
        changes = tokens[:rows, 1 : length + 1] != given
        copies = changes & (logits[:rows, :length].argmax(-1) == given)
        slots = self._reader.measure_many(block, [DISCARD] * 2, [copies.float(), changes.float()])
        if len(slots) == 2:
            block.derived.append(functools.partial(_note_share, slots))


def _plain(value: Any) -> list[torch.Tensor]:
    tensors = (each for _, each in leaves(value) if type(each) in PLAIN and not each.is_nested)
    return [each for each in tensors if each.layout == torch.strided]


def _note_share(slots: list[int], rows: R.Array, signals: dict[str, Any]) -> None:
    copies, changes = rows[slots, R.L1].tolist()
    if changes >= MIN_CHANGES:
        signals["copied_inputs"] = copies / changes
