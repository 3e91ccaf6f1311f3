"""What is noted of a forward pass, until a gradient shows that it trains.

Waiting for the gradient keeps our operations out of graphs that only infer. A replica's pass goes:

    empty ── a model is called under a tape ──▶ noted, and more models may add to it
    noted ── a gradient of trainable variables ──▶ empty, and its tensors are recorded
    noted ── any other gradient, a new tape or an update ──▶ empty, and its tensors are dropped
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from ...rank.step.phases import Timestamp
from . import context
from .items import Item

MAX_CALLS = 16
"""Of models in one pass. Past it, each call takes the place of the last."""
_ATTRIBUTE = "_smdebug_stream_passes"


@dataclass
class TapedPass:
    """What one replica has computed since its last gradient."""

    calls: list[list[Item]] = field(default_factory=list)
    """The inputs and outputs of each model that was called."""
    began: Timestamp | None = None
    """When the first of them was called, if that was eagerly."""
    scale: Any = None
    """The loss scale, from when it is applied until the gradient is there."""
    weights_sent: set[str] = field(default_factory=set)
    """The paths of the variables that have been recorded since the last update."""

    def add_call(self, items: list[Item]) -> None:
        del self.calls[MAX_CALLS - 1 :]
        self.calls.append(items)

    def forget_forward(self) -> None:
        self.calls = []
        self.began = None


class Passes:
    """A graph's passes are kept on the graph, so that they live no longer than it does."""

    def __init__(self) -> None:
        self._eager: dict[int, TapedPass] = {}

    def current(self) -> TapedPass:
        """That of this replica, in the graph that is being traced or in eager code."""
        by_replica = self._eager
        if not tf.executing_eagerly():
            graph = context.graph()
            if not hasattr(graph, _ATTRIBUTE):
                setattr(graph, _ATTRIBUTE, {})
            by_replica = getattr(graph, _ATTRIBUTE)
        return by_replica.setdefault(context.replica_index(), TapedPass())
