"""The adapter for JAX. One call of a watched optimizer's `update` is a training step.

JAX calls `take` from threads of its own as the computation gets there, once for each device of this
process. The last of those calls ends the step. The script's thread is never waited for or held up,
and so can't be stopped with an exception. Its tap offers nothing.
"""

from __future__ import annotations

import math
import sys
import threading
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np

from ..events.ranks import to_label
from ..events.signals import MAX_LISTED
from ..rank import arrays
from ..rank.adapter import Adapter, TensorTap
from ..rank.recorder import Recorder
from ..rank.step.block import DISCARD, StepBlock
from . import device_rows

UNSEEN = "Under JAX, inputs, layer outputs and the waits for other ranks are not recorded."
UNUSED_AFTER_STEPS = 51
"""After this many steps of other optimizers, the one that counts steps is taken to be unused."""


class Leaf(NamedTuple):
    """The description of one array in a pytree of parameters or gradients, or of the loss."""

    name: str
    shape: tuple[int, ...]
    """The shape at tracing. A device may have only a shard of it."""
    dtype: str
    is_replicated: bool | None
    """Whether the devices' arrays of that shape are copies, if that is known."""


@dataclass(eq=False)
class TracedUpdate:
    """What is known of one `update` call from tracing, and its progress in the current step."""

    optimizer: Any
    leaves: tuple[Leaf, ...]
    devices: int
    """How many of this process's devices run it."""
    spans_processes: bool
    is_reduced: bool
    """Whether `device_rows` has made statistics of its arrays."""
    prefix: str = ""
    calls: int = 0
    """How many devices have called back so far in this step."""
    copies: dict[int, set[bytes]] = field(default_factory=lambda: defaultdict(set))
    """By entry, the rows that those calls have given."""


class JaxAdapter(Adapter):
    """Records the arrays that a compiled step sends back through `jax.debug.callback`."""

    framework = "jax"

    def __init__(self, recorder: Recorder) -> None:
        self.tap = TensorTap()
        self.note = recorder.note
        self._recorder = recorder
        self._lock = threading.Lock()
        self._optimizers: dict[int, Any] = {}
        """By id, in the order of their first updates. Later ones prefix their tensors' names."""

    def weights_finite(self) -> bool:
        """Never called, since no exception can stop a JAX script."""
        return False

    def flush(self) -> None:
        """Wait for outstanding callbacks, except after an error, when they may never come."""
        if not hasattr(sys, "last_value"):
            jax.effects_barrier()

    def register(self, update: TracedUpdate) -> None:
        """Register an update. Called on the script's thread, as a step is traced."""
        recorder = self._recorder
        self._optimizers[id(update.optimizer)] = update.optimizer
        number = list(self._optimizers).index(id(update.optimizer))
        update.prefix = f"optimizer{number + 1}." if number else ""
        recorder.heartbeat.thread = threading.get_ident()
        recorder.close_at_exit()
        if update.spans_processes:
            recorder.data_group = to_label(range(recorder.world))
        self.note(UNSEEN)
        if update.is_reduced:
            self.note(device_rows.NO_FINGERPRINTS)

    def take(self, update: TracedUpdate, numbers: dict[str, Any], *values: Any) -> None:
        """Record one device's arrays, and the optimizer's `numbers` for `Signals`."""
        recorder = self._recorder
        with self._lock, recorder.timed("following JAX"):
            if not recorder.active:
                return
            update.calls += 1
            block = recorder.begin_train(self)
            recorder.timeline.rename("forward")  # which stands for the whole of the computation
            try:
                if update.calls == 1:
                    _add_signals(block, numbers, is_first_optimizer=not update.prefix)
                for leaf, value in zip(update.leaves, values, strict=True):
                    self._record(block, update, leaf, value)
            finally:
                if update.calls == update.devices:
                    self._end(update)

    def _end(self, update: TracedUpdate) -> None:
        update.calls = 0
        update.copies.clear()
        if self._recorder.counter.optimizer_stepped(id(update.optimizer), UNUSED_AFTER_STEPS):
            self._recorder.end_step()

    def _record(self, block: StepBlock, update: TracedUpdate, leaf: Leaf, value: Any) -> None:
        collection, _, path = leaf.name.partition("/")
        name = f"{collection}/{update.prefix}{path}"
        shape = leaf.shape if update.is_reduced else value.shape
        is_loss = collection == "losses"
        is_part = shape != leaf.shape or leaf.is_replicated is False
        info = {} if is_loss else self._groups(update, leaf, is_part)
        if collection == "weights":
            info["requires_grad"] = True
        entry = self._recorder.names.entry(name, shape, leaf.dtype, **info)
        if entry == DISCARD or collection not in block.collections:
            return
        if update.is_reduced:
            slot = block.slot(entry)
            device_rows.fill(block.rows[slot], value, math.prod(shape))
        else:
            value = np.asarray(value)
            slot = block.add_array(entry, value, hashed=collection == "weights")
            arrays.keep(self._recorder, block, name, value)
        row = block.rows[slot].tobytes()
        if row in update.copies[entry] and not is_part:  # another device has the same
            block.entries[slot] = DISCARD
        update.copies[entry].add(row)

    def _groups(self, update: TracedUpdate, leaf: Leaf, is_part: bool) -> dict[str, Any]:
        if not update.spans_processes:
            return {"replicas": self._recorder.declared_group}
        everyone = self._recorder.data_group
        if is_part:
            return {"shards": everyone}
        return {"replicas": everyone, "shards": everyone if leaf.is_replicated is None else ""}


def _add_signals(block: StepBlock, numbers: dict[str, Any], is_first_optimizer: bool) -> None:
    rates = np.asarray(numbers.get("learning_rates", ()), float).tolist()
    rates = [*block.signals.get("learning_rates", ()), *rates]
    block.signals["learning_rates"] = tuple(rates[:MAX_LISTED])
    if is_first_optimizer and "optimizer_steps" in numbers:
        block.signals["optimizer_steps"] = max(int(np.max(numbers["optimizer_steps"])), 0)
