"""Says which layers' outputs a block reads, when they take turns. `budget.py` says why."""

from __future__ import annotations

from ...protocol.capture import OUTPUT_PERIODS
from ...rank.step.block import Block
from ..model.layers import Layer
from ..model.models import Models


class Rotation:
    def __init__(self, models: Models) -> None:
        self._models = models
        self._inner = models.inner
        """The table that `_order` belongs to."""
        self._order: list[int] = []
        """The ids of the modules that have had a turn, in the order of their first calls."""
        self._unsampled: dict[tuple[int, int], set[int]] = {}
        """By period and turn, for the present order."""

    def has_turn(self, block: Block, layer: Layer) -> bool:
        """A layer's first call is always read."""
        if layer.turn is None:
            order = self._current_order()
            layer.turn = len(order)
            order.append(id(layer.module()))
            self._unsampled.clear()
            return True
        every = block.account.outputs_every
        return every == 1 or layer.turn % every == _due(block)

    def unsampled(self, block: Block) -> set[int]:
        """The ids of inner layers' modules of which the block wants nothing."""
        if block.wanted or "output_gradients" in block.collections:
            return set()
        if "outputs" not in block.collections:
            return set(self._models.inner)
        every = block.account.outputs_every
        if every == 1:
            return set()
        order, due = self._current_order(), _due(block)
        if (every, due) not in self._unsampled:
            unsampled = self._unsampled[every, due] = self._models.inner.keys() & order
            unsampled.difference_update(order[due::every])
        return self._unsampled[every, due]

    def _current_order(self) -> list[int]:
        if self._inner is not self._models.inner:
            self._inner = self._models.inner
            self._order = []
            self._unsampled.clear()
        return self._order


def _due(block: Block) -> int:
    # Without this drift, a layer that runs only at every other step might never have its turn.
    drift = block.index // OUTPUT_PERIODS[-1]
    return (block.index + drift) % block.account.outputs_every
