"""Records the optimizer's update, which has the all-reduced gradients and ends a training step."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from ..events.rows import Array
from .graph import context, names
from .graph.items import Item, gradient_item, input_items, items_in
from .shared import Shared

XLA_NOTE = (
    "Inside XLA (jit_compile), only weights, arguments and results are recorded,"
    " and one call counts as a step."
)


class XlaSteps:
    """Records what can be seen from outside a `tf.function` whose update is compiled by XLA.

    XLA can't call Python, so nothing is added to such a function. Tracing it shows which variables
    it updates. Each later call is then one step, of those variables, its arguments and its result.
    """

    def __init__(self, shared: Shared) -> None:
        self._shared = shared
        self._traced: list[Any] = []

    def on_traced_update(self, variables: list[Any]) -> None:
        self._shared.recorder.note(XLA_NOTE)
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


class Updates:
    """Handles the optimizer's calls: records the reduced gradients, and ends the step."""

    def __init__(self, shared: Shared, xla: XlaSteps) -> None:
        self._shared = shared
        self._xla = xla
        self._inner: set[int] = set()
        """The ids of optimizers that a `LossScaleOptimizer` wraps. Only the outer one counts."""
        self.count = 0
        """How many updates Python has gone through. If it grows in a trace, the function trains."""

    def on_fit(self, model: Any) -> None:
        """Keras begins to train a model, whose optimizer counts the steps from here on."""
        optimizer = getattr(model, "optimizer", None)
        counter = self._shared.recorder.counter
        if not counter.may_count(id(optimizer)):
            counter.choose(None)
        self._shared.replicas.learn_from(optimizer)

    def on_update(self, optimizer: Any, variables: list[Any]) -> bool:
        """An update begins. Returns whether to call `on_update_end` after it."""
        shared = self._shared
        shared.gradient_ends_step = False
        if id(optimizer) in self._inner or context.is_exported():
            return False
        inner = getattr(optimizer, "inner_optimizer", None)
        if inner is not None:
            self._inner.add(id(inner))
        with shared.recorder.error_guard("finding the replicas"):
            if inner is not None:
                shared.replicas.learn_from(inner)
            shared.replicas.learn_from(optimizer)
        if context.in_xla():
            self._xla.on_traced_update(variables)
            return False
        if not shared.can_record():
            return False
        with shared.recorder.error_guard("recording the weights"):
            shared.passes.current().forget_forward()
            if weights := shared.unsent_weights(variables):  # their tape was not followed
                shared.emitter.emit(weights, shared.steps.begin, shared.steps.drop_repeated_weights)
        return True

    def on_reduced(self, pairs: Iterable[tuple[Any, Any]]) -> None:
        """Record each variable's gradient after the all-reduce. Only the last replica does."""
        shared = self._shared
        if not (shared.can_record() and context.is_last_replica()):
            return
        items = []
        for gradient, variable in pairs:
            if gradient is not None:
                name = f"gradients/{shared.variables.path(variable)}"
                replicated = shared.replicas.share(variable)
                items.append(gradient_item(name, gradient, variable, replicated=replicated))
        shared.emitter.emit(items, shared.steps.begin_update)

    def on_update_end(self, optimizer: Any, variables: list[Any]) -> None:
        shared = self._shared
        shared.passes.current().weights_sent.clear()
        if not context.is_last_replica():
            return
        self.count += 1
        with shared.recorder.error_guard("reading the optimizer"):
            if state := self._optimizer_state(optimizer):
                shared.emitter.emit(state, shared.steps.training)
        identity = id(optimizer)  # a graph that held the optimizer itself would keep it alive
        may_skip = hasattr(optimizer, "inner_optimizer")
        # Reading a variable waits for its update, so the step ends only once these are written.
        written = [names.value_of(variable) for variable in variables[:1] + variables[-1:]]
        with tf.control_dependencies(written):
            numbers: dict[str, Any] = {}
            with shared.recorder.error_guard("reading the optimizer"):
                numbers = _numbers_of(optimizer)

            def end(values: list[Array]) -> None:
                shared.steps.end(identity, may_skip, dict(zip(known, values, strict=True)))

            known = list(numbers)
            shared.emitter.call(end, list(numbers.values()))

    def _optimizer_state(self, optimizer: Any) -> list[Item]:
        shared = self._shared
        captured = shared.recorder.capture.every.get("optimizer")
        wanted = captured or shared.tap.wants("optimizer", shared.origin("optimizer"))
        if not wanted or not hasattr(optimizer, "variables"):
            return []
        state = optimizer.variables
        if not isinstance(state, list):  # in tf-keras's legacy optimizers it is a method
            state = state()
        by_path = {shared.variables.path(variable): variable for variable in state}
        return [
            Item(
                f"optimizer/{path}",
                names.value_of(variable),
                (shared.origin("optimizer", names.name_of(variable)),),
            )
            for path, variable in by_path.items()
        ]


def _numbers_of(optimizer: Any) -> dict[str, Any]:
    """An optimizer's step count and learning rate, as tensors, just after its update."""
    inner = getattr(optimizer, "inner_optimizer", optimizer)
    legacy_settings = getattr(inner, "_hyper", {})
    candidates = {
        "steps": getattr(inner, "_iterations", None),
        "rate": getattr(inner, "_learning_rate", legacy_settings.get("learning_rate")),
    }
    variables = {name: each for name, each in candidates.items() if hasattr(each, "assign")}
    numbers = {name: names.value_of(each) for name, each in variables.items()}
    schedule: Any = candidates["rate"]
    is_of_keras = type(schedule).__module__.startswith(("keras.", "tf_keras."))
    if is_of_keras and "rate" not in numbers and "steps" in numbers:  # the script's own may count
        numbers["rate"] = tf.convert_to_tensor(schedule(tf.maximum(numbers["steps"], 1) - 1))
    return numbers
