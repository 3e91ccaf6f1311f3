"""Records the values that a script saves through a hook, or logs to a tracker.

Each goes to the step that is under way or has just ended, whatever step the tracker is given.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from .logged import MAX_NAMES, TOO_MANY, Numbers
from .recorder import Recorder
from .step.block import DISCARD, StepBlock

AddValue = Callable[[StepBlock, int, Any], object]
"""Measures a value into a block, under an entry of the catalog."""


def save_value(
    recorder: Recorder, collection: str, name: str, value: Any, add: AddValue = StepBlock.add_array
) -> None:
    entry = recorder.names.entry(f"{collection}/{name}", (), "float64")
    if entry == DISCARD or recorder.capture.every.get(collection) == 0:
        return
    block = recorder.block_for(entry)
    if collection in block.collections:
        if entry == recorder.names.loss and not block.loss_named:
            block.drop_loss()
            block.loss_named = True
        add(block, entry, value)


class LoggedMetrics:
    """Saves the numbers of each call as `scalars/<name>`, once if it goes to several trackers."""

    def __init__(self, recorder: Recorder, add_on_device: AddValue | None = None) -> None:
        """Without `add_on_device`, a tensor that is on a device is left out."""
        self._recorder = recorder
        self._add_on_device = add_on_device
        self._latest: dict[str, tuple[int, Any]] = {}
        """By name, the step count and the value that were last saved."""

    def save_safely(self, numbers: Numbers) -> None:
        if self._recorder.active:
            with self._recorder.error_guard("saving logged metrics"):
                self.save(numbers)

    def save(self, numbers: Numbers) -> None:
        recorder = self._recorder
        if threading.get_ident() != recorder.heartbeat.thread:  # a tracker's own system metrics
            return
        if recorder.who:
            recorder.tracker_runs.look()
        begun = recorder.step + (recorder.train is not None)
        for name, value in numbers:
            if name not in self._latest and len(self._latest) == MAX_NAMES:
                recorder.note(TOO_MANY)
            elif isinstance(value, float):
                if self._latest.get(name) != (begun, value):
                    self._latest[name] = begun, value
                    save_value(recorder, "scalars", name, np.array(value))
            elif self._add_on_device:
                self._latest[name] = begun, None
                save_value(recorder, "scalars", name, value, self._add_on_device)
