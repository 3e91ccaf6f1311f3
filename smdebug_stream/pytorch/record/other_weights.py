"""Marks the weights of models that take part in a step and are not trained, such as a target."""

from __future__ import annotations

import functools
import weakref
from typing import Any

from torch.nn import Module

from ...events import rows as R
from ...events.field_types import MAX_COUNT
from ...rank.step.block import DISCARD, Block
from ..tensors.addresses import PLAIN
from ..tensors.reader import TensorReader

MAX_READ = 2
LARGEST = 1 << 16
"""Values of a parameter that is read."""


class OtherWeights:
    def __init__(self, reader: TensorReader) -> None:
        self._reader = reader
        self._called: list[tuple[weakref.ref[Module], str]] = []
        """Modules, each with the name of its parameter."""

    def on_call(self, stranger: Module) -> None:
        if len(self._called) < MAX_READ:
            for name, tensor in stranger._parameters.items():
                if tensor is not None and type(tensor) in PLAIN and tensor.numel() <= LARGEST:
                    self._called.append((weakref.ref(stranger), name))
                    return

    def read(self, block: Block) -> None:
        """As a step ends."""
        called, self._called = self._called, []
        owners = [(module, name) for known, name in called if (module := known()) is not None]
        tensors = [module._parameters.get(name) for module, name in owners]
        items = [(DISCARD, tensor) for tensor in tensors if tensor is not None]
        if items and (slots := self._reader.measure_all(block, items, hashed=True)):
            block.derived.append(functools.partial(_note_mark, slots))


def _note_mark(slots: list[int], rows: R.Array, signals: dict[str, Any]) -> None:
    signals["other_weights"] = sum(R.fingerprints(rows[slots]).tolist()) % MAX_COUNT
