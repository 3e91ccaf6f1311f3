"""Records at `tape.gradient`. A gradient of trainable variables is what begins a training step."""

from __future__ import annotations

import functools
from typing import Any

import tensorflow as tf

from . import context, names
from .items import SCALE, NamedTensor, gradient_item, leaves
from .state import AdapterState
from .updates import OptimizerHooks

NO_MODEL = "Layer outputs are recorded only where a Keras model is called beside its tape."


class WatchedTape(tf.GradientTape):
    """The class that a single tape is given, so that other tapes are left alone.

    Horovod's tape derives from the class of the tape that it is given, so it is followed too.
    """


WatchedTape.__name__ = tf.GradientTape.__name__


def wrap_tape(tape: Any) -> None:
    own = type(tape)
    if own is tf.GradientTape:
        tape.__class__ = WatchedTape
    elif context.is_allreduce_wrapper(tape) and own.__bases__ == (tf.GradientTape,):
        own.__bases__ = (WatchedTape,)  # below the exchange, to see the local gradient
    elif not isinstance(tape, WatchedTape) and "gradient" not in vars(tape):
        tape.__class__ = type(own.__name__, (own, WatchedTape), {"__module__": own.__module__})


class GradientHooks:
    """Handles `tape.gradient`: records the forward pass behind it, and the local gradients."""

    def __init__(self, state: AdapterState, updates: OptimizerHooks) -> None:
        self._state = state
        self._updates = updates
        self.all_tapes = False
        """Whether every tape is followed, and not only those that were wrapped or are Keras's."""

    def call_gradient(
        self, call: Any, tape: Any, /, target: Any, sources: Any, *args: Any, **kwargs: Any
    ) -> Any:
        state = self._state
        is_followed = self.all_tapes or state.loops or isinstance(tape, WatchedTape)
        if state.thread.in_gradient or not is_followed:
            return call(tape, target, sources, *args, **kwargs)
        flat_sources = tf.nest.flatten(sources)
        trains = state.safely(self._on_gradient, tape, target, flat_sources)
        state.thread.in_gradient = True
        try:
            gradients = call(tape, target, sources, *args, **kwargs)
        finally:
            state.thread.in_gradient = False
        if trains:
            state.safely(self._on_gradient_end, flat_sources, tf.nest.flatten(gradients))
            if state.gradient_ends_step:
                state.step_may_have_ended()
        return gradients

    def call_scale_loss(self, call: Any, optimizer: Any, /, loss: Any) -> Any:
        scaled = call(optimizer, loss)
        if scaled is not loss:
            self._state.safely(self._on_scale, call, optimizer)
        return scaled

    def _on_scale(self, scale_loss: Any, optimizer: Any) -> None:
        """Find the factor by which an optimizer has scaled the loss: what a loss of 1 becomes."""
        if self._state.can_record():
            scale = scale_loss(optimizer, tf.constant(1.0))
            self._state.current_pass().scale = tf.cast(scale, tf.float32)

    def _on_gradient(self, tape: Any, target: Any, sources: list[Any]) -> bool:
        """Returns whether this gradient trains. If so, the forward pass is recorded."""
        state = self._state
        trainable = [source for source in sources if names.is_trainable(source)]
        if not trainable or not state.can_record():
            if not context.tape_is_recording():  # else an outer tape may yet train on the pass
                state.current_pass().forget_forward()
            return False
        state.replicas.learn_from(tape)
        self._record_forward(trainable, target)
        return True

    def _on_gradient_end(self, sources: list[Any], gradients: list[Any]) -> None:
        state = self._state
        items = self._scale()
        for variable, gradient in zip(sources, gradients, strict=True):
            if gradient is not None and names.is_trainable(variable):
                path = state.variables.path(variable)
                origins = (state.origin("gradient", path),)
                name = f"local_gradients/{path}"
                items.append(gradient_item(name, gradient, variable, origins=origins))
        state.emitter.emit(items, state.steps.training, state.steps.after_backward)
        state.current_pass().scale = None
        if state.gradient_ends_step:
            self._updates.on_update_end(self, [])  # in the place of an optimizer

    def _record_forward(self, variables: list[Any], target: Any) -> None:
        """Emit the weights and inputs first: they are ready as the pass begins, and so time it."""
        state = self._state
        steps = state.steps
        current = state.current_pass()
        if not current.calls and not current.weights_sent:
            state.recorder.note(NO_MODEL)
        noted = [
            item
            for call in current.calls
            for item in call
            if context.is_in_current_graph(item.tensor)
        ]
        begin = functools.partial(steps.begin, current.began)
        current.forget_forward()

        weights = state.unsent_weights(variables)
        inputs = [item for item in noted if item.collection == "inputs"]
        state.emitter.emit(weights + inputs, begin, steps.drop_repeated_weights)

        outputs = [item for item in noted if item.collection != "inputs"]
        origins = (state.origin("loss"),)
        losses = [
            NamedTensor("losses/loss", tf.reduce_sum(root), origins) for _, root in leaves(target)
        ]
        state.emitter.emit(outputs + self._scale() + losses, steps.training, steps.after_forward)

    def _scale(self) -> list[NamedTensor]:
        scale = self._state.current_pass().scale
        return [NamedTensor(SCALE, scale)] if context.is_in_current_graph(scale) else []
