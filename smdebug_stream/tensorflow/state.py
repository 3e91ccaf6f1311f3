"""The state that the TensorFlow adapter's forward, gradient and optimizer hooks share."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from ..rank.adapter import Adapter
from ..rank.recorder import Recorder
from . import context, names
from .emit import Emitter
from .items import NamedTensor, Origin, TapedPass
from .replicas import Replicas
from .steps import TensorFlowSteps

_PASSES_ATTRIBUTE = "_smdebug_stream_passes"


class CallStack(threading.local):
    """One thread's stack of layer calls, and the tensors collected from them."""

    def __init__(self) -> None:
        self.path: list[str] = []
        """The layers whose calls are under way, with the model first."""
        self.items: list[NamedTensor] | None = None
        self.in_gradient = False
        """A layer that is called inside `tape.gradient` is being recomputed, and is ignored."""


class KerasLoop(NamedTuple):
    """A call of Keras's `fit`, `train_on_batch`, `evaluate` or `predict` that is under way."""

    mode: str
    model: Any


_loops: list[KerasLoop] = []
"""Global to the process, since a recording may begin inside a loop."""


class AdapterState:
    """One recording's recorder, variable names, pending forward passes and step tracking."""

    def __init__(self, recorder: Recorder, adapter: Adapter) -> None:
        self.recorder = recorder
        self.tap = adapter.tap
        self.variables = names.Variables()
        self.thread = CallStack()
        self.replicas = Replicas(recorder)
        self.emitter = Emitter(recorder, self.tap, self.replicas.group_of)
        self.steps = TensorFlowSteps(recorder, adapter, self.replicas)
        self.loops = _loops
        """The innermost is last: `fit` calls `evaluate`. It is empty in a script's own loop."""
        self.gradient_ends_step = False
        """True in a script that has no optimizer, and so updates its variables by hand."""
        self._eager_passes: dict[int, TapedPass] = {}

    def safely(self, method: Callable[..., Any], *arguments: Any) -> Any:
        """Call one of our methods. If it fails, or if nothing is being recorded, return None."""
        if self.recorder.active:
            with self.recorder.timed(f"following TensorFlow ({method.__name__})"):
                return method(*arguments)
        return None

    def step_may_have_ended(self) -> None:
        """Stop the job if that is due, unless this is inside a graph or a replica's thread."""
        if tf.executing_eagerly() and context.local_replicas() == 1:
            self.replicas.weights_agree = True
            self.recorder.stop_if_due()

    def current_pass(self) -> TapedPass:
        """This replica's forward pass. A graph's are kept on it, so that they don't outlive it."""
        by_replica = self._eager_passes
        if not tf.executing_eagerly():
            graph = context.graph()
            if not hasattr(graph, _PASSES_ATTRIBUTE):
                setattr(graph, _PASSES_ATTRIBUTE, {})
            by_replica = getattr(graph, _PASSES_ATTRIBUTE)
        return by_replica.setdefault(context.replica_index(), TapedPass())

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

    def unsent_weights(self, variables: list[Any]) -> list[NamedTensor]:
        """Items for the weights not yet recorded in this pass. Only the first replica gets any."""
        sent = self.current_pass().weights_sent
        by_path = {self.variables.path(variable): variable for variable in variables}
        unsent = {path: variable for path, variable in by_path.items() if path not in sent}
        sent.update(unsent)
        if not context.is_first_replica():
            return []
        return [
            NamedTensor(
                f"weights/{path}",
                names.value_of(variable),
                (self.origin("weight", path),),
                info={"requires_grad": True},
                replicated=self.replicas.is_replicated(variable),
            )
            for path, variable in unsent.items()
        ]
