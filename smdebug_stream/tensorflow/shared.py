"""The state that the TensorFlow adapter's forward, backward and update handlers share."""

from __future__ import annotations

from typing import Any, NamedTuple

import tensorflow as tf

from ..rank.adapter import Adapter
from ..rank.recorder import Recorder
from .graph import context, names
from .graph.emit import Emitter
from .graph.items import Item, Origin, TapedPasses
from .replicas import Replicas
from .steps import TensorFlowSteps


class KerasLoop(NamedTuple):
    """A call of Keras's `fit`, `train_on_batch`, `evaluate` or `predict` that is under way."""

    mode: str
    model: Any


_loops: list[KerasLoop] = []
"""Global to the process, since a recording may begin inside a loop."""


class Shared:
    """One recording's recorder, variable names, pending forward passes and step tracking."""

    def __init__(self, recorder: Recorder, adapter: Adapter) -> None:
        self.recorder = recorder
        self.tap = adapter.tap
        self.variables = names.Variables()
        self.passes = TapedPasses()
        self.replicas = Replicas(recorder)
        self.emitter = Emitter(recorder, self.tap, self.replicas.group_of)
        self.steps = TensorFlowSteps(recorder, adapter, self.replicas)
        self.loops = _loops
        """The innermost is last: `fit` calls `evaluate`. It is empty in a script's own loop."""
        self.gradient_ends_step = False
        """True in a script that has no optimizer, and so updates its variables by hand."""

    def can_record(self) -> bool:
        """Whether an operation of ours may be added at this place in the script."""
        if context.runs_elsewhere():
            strategy = type(tf.distribute.get_strategy()).__name__
            self.recorder.start()
            self.recorder.note(f"Nothing is recorded under {strategy}.")
            return False
        return not context.in_xla() and not context.is_exported()

    def origin(self, role: str, name: str = "") -> Origin:
        return Origin(role, name, in_keras=bool(self.loops))

    def unsent_weights(self, variables: list[Any]) -> list[Item]:
        """Items for the weights not yet recorded in this pass. Only the first replica gets any."""
        sent = self.passes.current().weights_sent
        by_path = {self.variables.path(variable): variable for variable in variables}
        unsent = {path: variable for path, variable in by_path.items() if path not in sent}
        sent.update(unsent)
        if not context.is_first_replica():
            return []
        return [
            Item(
                f"weights/{path}",
                names.value_of(variable),
                (self.origin("weight", path),),
                info={"requires_grad": True},
                replicated=self.replicas.share(variable),
            )
            for path, variable in unsent.items()
        ]
