"""What the parts of the watcher have in common."""

from __future__ import annotations

from typing import Any, NamedTuple

import tensorflow as tf

from ..rank.adapter import Adapter
from ..rank.recorder import Recorder
from .graph import context, names
from .graph.emit import Emitter
from .graph.items import Item, Origin
from .graph.passes import Passes
from .replicas import Replicas
from .steps import Steps


class KerasLoop(NamedTuple):
    """A call of Keras's `fit`, `train_on_batch`, `evaluate` or `predict` that is under way."""

    mode: str
    model: Any


_loops: list[KerasLoop] = []
"""Of the process, since a recording may begin inside one."""


class Shared:
    def __init__(self, recorder: Recorder, adapter: Adapter) -> None:
        self.recorder = recorder
        self.tap = adapter.tap
        self.variables = names.Variables()
        self.passes = Passes()
        self.replicas = Replicas(recorder)
        self.emitter = Emitter(recorder, self.tap, self.replicas.group_of)
        self.steps = Steps(recorder, adapter, self.replicas)
        self.loops = _loops
        """The innermost is last: `fit` calls `evaluate`. It is empty in a script's own loop."""
        self.gradient_ends_step = False
        """True in a script that has no optimizer, and so updates its variables by hand."""

    def can_see(self) -> bool:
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
        """Those that this pass has not yet given. The first replica gives them for all."""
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
