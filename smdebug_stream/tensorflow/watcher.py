"""The parts that follow a TensorFlow job, as the patches see them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from ..rank.adapter import Adapter
from ..rank.recorder import Recorder
from .backward import Backward
from .forward import Forward
from .graph import context
from .shared import Shared
from .updates import Updates
from .xla import XlaSteps


class Watcher:
    def __init__(self, recorder: Recorder, adapter: Adapter) -> None:
        self.recorder = recorder
        self.shared = Shared(recorder, adapter)
        self.forward = Forward(self.shared)
        self.xla = XlaSteps(self.shared)
        self.updates = Updates(self.shared, self.xla)
        self.backward = Backward(self.shared, self.updates)
        self.all_tapes = False
        """Whether every tape is followed, and not only those that were wrapped or are Keras's."""

    def safely(self, method: Callable[..., Any], *arguments: Any) -> Any:
        """Call one of our methods. If it fails, or if nothing is being recorded, give None."""
        if self.recorder.active:
            with self.recorder.timed(f"following TensorFlow ({method.__name__})"):
                return method(*arguments)
        return None

    def step_may_have_ended(self) -> None:
        """Stop the job if that is due, unless this is inside a graph or a replica's thread."""
        if tf.executing_eagerly() and context.local_replicas() == 1:
            self.shared.replicas.weights_agree = True
            self.recorder.stop_if_due()
