"""Records what can be seen from outside a `tf.function` whose update is compiled by XLA.

XLA can't call Python, so nothing is added to such a function. Tracing it shows which variables it
updates. Each later call is then one step, of those variables, its arguments and its result.
"""

from __future__ import annotations

from typing import Any

from .graph.items import input_items, items_in
from .shared import Shared

UNSEEN = (
    "Inside XLA (jit_compile), only weights, arguments and results are recorded,"
    " and one call counts as a step."
)


class XlaSteps:
    def __init__(self, shared: Shared) -> None:
        self._shared = shared
        self._traced: list[Any] = []

    def on_traced_update(self, variables: list[Any]) -> None:
        self._shared.recorder.note(UNSEEN)
        self._traced += variables

    def take_traced(self) -> list[Any]:
        """The variables whose update has been traced for XLA since this was last asked."""
        variables = self._traced
        self._traced = []
        return variables

    def before_call(self, variables: list[Any], args: tuple[Any, ...]) -> None:
        shared = self._shared
        if len(args) == 1 and isinstance(args[0], tuple):  # Keras passes (x, y) as one argument
            args = args[0]
        items = shared.unsent_weights(variables) + input_items(args)
        shared.emitter.emit(items, shared.steps.begin, shared.steps.drop_repeated_weights)
        shared.passes.current().weights_sent.clear()

    def after_call(self, result: Any) -> None:
        shared = self._shared
        loss = result.get("loss") if isinstance(result, dict) else result
        shared.emitter.emit(items_in(loss, "losses/returned"), shared.steps.begin)
        # Every call ends a step, so it passes for the counting optimizer if there is one.
        shared.steps.end(shared.recorder.counter.optimizer or id(self), may_skip=False, numbers={})
