"""Records the optimizer's update, which has the all-reduced gradients and ends a training step."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import tensorflow as tf

from ..events.rows import Array
from . import context, names
from .items import NamedTensor, gradient_item, input_items, items_in
from .state import AdapterState

XLA_NOTE = (
    "Inside XLA (jit_compile), only weights, arguments and results are recorded,"
    " and one call counts as a step."
)
_training_functions: weakref.WeakKeyDictionary[Any, list[Any]] = weakref.WeakKeyDictionary()
"""The `tf.function`s that train, each with the variables that it updates inside XLA, if any."""


class OptimizerHooks:
    """Handles the optimizer's calls: records the reduced gradients, and ends the step.

    It also handles calls of `tf.function`s, because XLA can't call Python, so nothing is added to
    an update that it compiles. Tracing the function shows which variables it updates. Each later
    call is then one step, of those variables, its arguments and its result.
    """

    def __init__(self, state: AdapterState) -> None:
        self._state = state
        self._traced_in_xla: list[Any] = []
        """The variables whose update has been traced for XLA in the current function call."""
        self._inner: set[int] = set()
        """The ids of optimizers that a `LossScaleOptimizer` wraps. Only the outer one counts."""
        self._count = 0
        """How many updates Python has gone through. If it grows in a trace, the function trains."""

    def call_function(self, call: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        state = self._state
        if not tf.executing_eagerly() or state.thread.path:
            return call(function, *args, **kwargs)  # it is part of another function, or of a layer

        if function in _training_functions:
            state.safely(state.steps.expect)
            if in_xla := _training_functions[function]:
                state.safely(self._before_xla_call, in_xla, args)

        self._traced_in_xla = []  # any that are left are another function's
        updates_before = self._count
        result = call(function, *args, **kwargs)
        if self._traced_in_xla or self._count > updates_before:
            _training_functions[function] = self._traced_in_xla
            self._traced_in_xla = []

        if function in _training_functions:
            if _training_functions[function]:
                state.safely(self._after_xla_call, result)
            state.step_may_have_ended()
        return result

    # Where an optimizer's argument may be an iterator, it is made a list, so that both can read it.

    def call_apply(
        self,
        call: Any,
        optimizer: Any,
        /,
        grads: Any,
        trainable_variables: Any = None,
        **kwargs: Any,
    ) -> Any:
        """Keras 3's update. Given no variables, it uses those that the optimizer was built for."""
        given = None if trainable_variables is None else list(trainable_variables)
        variables = given or list(getattr(optimizer, "_trainable_variables", ()))
        update = functools.partial(call, optimizer, grads, given, **kwargs)
        return self._follow_update(update, optimizer, variables)

    def call_apply_gradients(
        self, call: Any, optimizer: Any, /, grads_and_vars: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """tf-keras's update."""
        pairs = list(grads_and_vars)
        variables = [pair[1] for pair in pairs]
        update = functools.partial(call, optimizer, pairs, *args, **kwargs)
        return self._follow_update(update, optimizer, variables)

    def _follow_update(
        self, update: Callable[[], Any], optimizer: Any, variables: list[Any]
    ) -> Any:
        followed = self._state.safely(self._on_update, optimizer, variables)
        result = update()
        if followed:
            self._state.safely(self.on_update_end, optimizer, variables)
            self._state.step_may_have_ended()
        return result

    def call_reduced_pairs(
        self, call: Any, optimizer: Any, /, grads_and_vars: Any, *args: Any, **kwargs: Any
    ) -> Any:
        pairs = list(grads_and_vars)
        self._state.safely(self._on_reduced, pairs)
        return call(optimizer, pairs, *args, **kwargs)

    def call_reduced_alone(self, call: Any, optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
        def on_reduced() -> None:
            gradients, variables = args[:2]
            self._on_reduced(zip(gradients, variables, strict=True))

        if context.replicas_in_sync() == 1:
            self._state.safely(on_reduced)
        return call(optimizer, *args, **kwargs)

    def call_reduced_by_strategy(self, call: Any, /, *args: Any, **kwargs: Any) -> Any:
        pairs = call(*args, **kwargs)
        if context.replicas_in_sync() > 1:
            self._state.safely(self._on_reduced, pairs)
        return pairs

    def on_fit(self, model: Any) -> None:
        """Let the optimizer of a model that Keras begins to train count the steps from here on."""
        optimizer = getattr(model, "optimizer", None)
        counter = self._state.recorder.counter
        if not counter.may_count(id(optimizer)):
            counter.choose(None)
        self._state.replicas.learn_from(optimizer)

    def _on_update(self, optimizer: Any, variables: list[Any]) -> bool:
        """Prepare for an update. Returns whether to call `on_update_end` after it."""
        state = self._state
        state.gradient_ends_step = False
        if id(optimizer) in self._inner or context.is_exported():
            return False
        inner = getattr(optimizer, "inner_optimizer", None)
        if inner is not None:
            self._inner.add(id(inner))
        with state.recorder.error_guard("finding the replicas"):
            if inner is not None:
                state.replicas.learn_from(inner)
            state.replicas.learn_from(optimizer)
        if context.in_xla():
            state.recorder.note(XLA_NOTE)
            self._traced_in_xla += variables
            return False
        if not state.can_record():
            return False
        with state.recorder.error_guard("recording the weights"):
            state.current_pass().forget_forward()
            if weights := state.unsent_weights(variables):  # their tape was not followed
                state.emitter.emit(weights, state.steps.begin, state.steps.drop_repeated_weights)
        return True

    def _on_reduced(self, pairs: Iterable[tuple[Any, Any]]) -> None:
        """Record each variable's gradient after the all-reduce. Only the last replica does."""
        state = self._state
        if not (state.can_record() and context.is_last_replica()):
            return
        items = []
        for gradient, variable in pairs:
            if gradient is not None:
                name = f"gradients/{state.variables.path(variable)}"
                replicated = state.replicas.is_replicated(variable)
                items.append(gradient_item(name, gradient, variable, replicated=replicated))
        state.emitter.emit(items, state.steps.begin_update)

    def on_update_end(self, optimizer: Any, variables: list[Any]) -> None:
        state = self._state
        state.current_pass().weights_sent.clear()
        if not context.is_last_replica():
            return
        self._count += 1
        with state.recorder.error_guard("reading the optimizer"):
            if items := self._optimizer_state(optimizer):
                state.emitter.emit(items, state.steps.training)
        identity = id(optimizer)  # a graph that held the optimizer itself would keep it alive
        may_skip = hasattr(optimizer, "inner_optimizer")
        # Reading a variable waits for its update, so the step ends only once these are written.
        written = [names.value_of(variable) for variable in variables[:1] + variables[-1:]]
        with tf.control_dependencies(written):
            numbers: dict[str, Any] = {}
            with state.recorder.error_guard("reading the optimizer"):
                numbers = _numbers_of(optimizer)

            def end(values: list[Array]) -> None:
                state.steps.end(identity, may_skip, dict(zip(known, values, strict=True)))

            known = list(numbers)  # not `numbers` itself, whose tensors would keep the graph alive
            state.emitter.call(end, list(numbers.values()))

    def _before_xla_call(self, variables: list[Any], args: tuple[Any, ...]) -> None:
        state = self._state
        if len(args) == 1 and isinstance(args[0], tuple):  # Keras passes (x, y) as one argument
            args = args[0]
        items = state.unsent_weights(variables) + input_items(args)
        state.emitter.emit(items, state.steps.begin, state.steps.drop_repeated_weights)
        state.current_pass().weights_sent.clear()

    def _after_xla_call(self, result: Any) -> None:
        state = self._state
        loss = result.get("loss") if isinstance(result, dict) else result
        state.emitter.emit(items_in(loss, "losses/returned"), state.steps.begin)
        # Every call ends a step, so it passes for the counting optimizer if there is one.
        state.steps.end(state.recorder.counter.optimizer or id(self), may_skip=False, numbers={})

    def _optimizer_state(self, optimizer: Any) -> list[NamedTensor]:
        state = self._state
        captured = state.recorder.capture.every.get("optimizer")
        wanted = captured or state.tap.wants("optimizer", state.origin("optimizer"))
        if not wanted or not hasattr(optimizer, "variables"):
            return []
        variables = optimizer.variables
        if not isinstance(variables, list):  # in tf-keras's legacy optimizers it is a method
            variables = variables()
        by_path = {state.variables.path(variable): variable for variable in variables}
        return [
            NamedTensor(
                f"optimizer/{path}",
                names.value_of(variable),
                (state.origin("optimizer", names.name_of(variable)),),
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
