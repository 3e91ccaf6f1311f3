"""Records at `tape.gradient`. A gradient of trainable variables is what begins a training step."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from .graph import context, names
from .graph.items import SCALE, Item, gradient_item, leaves
from .shared import Shared
from .updates import Updates

NO_MODEL = "Layer outputs are recorded only where a Keras model is called beside its tape."


class Backward:
    """Handles `tape.gradient`: records the forward pass behind it, and the local gradients."""

    def __init__(self, shared: Shared, updates: Updates) -> None:
        self._shared = shared
        self._updates = updates

    def on_scale(self, scale: Callable[[], Any]) -> None:
        """An optimizer has multiplied the loss by what `scale` gives."""
        if self._shared.can_record():
            self._shared.passes.current().scale = tf.cast(scale(), tf.float32)

    def on_gradient(self, tape: Any, target: Any, sources: list[Any]) -> bool:
        """Returns whether this gradient trains. If so, the forward pass is recorded."""
        shared = self._shared
        trainable = [source for source in sources if names.is_trainable(source)]
        if not trainable or not shared.can_record():
            if not context.tape_is_recording():  # else an outer tape may yet train on the pass
                shared.passes.current().forget_forward()
            return False
        shared.replicas.learn_from(tape)
        self._record_forward(trainable, target)
        return True

    def on_gradient_end(self, sources: list[Any], gradients: list[Any]) -> None:
        shared = self._shared
        items = self._scale()
        for variable, gradient in zip(sources, gradients, strict=True):
            if gradient is not None and names.is_trainable(variable):
                path = shared.variables.path(variable)
                origins = (shared.origin("gradient", path),)
                name = f"local_gradients/{path}"
                items.append(gradient_item(name, gradient, variable, origins=origins))
        shared.emitter.emit(items, shared.steps.training, shared.steps.after_backward)
        shared.passes.current().scale = None
        if shared.gradient_ends_step:
            self._updates.on_update_end(self, [])  # in the place of an optimizer

    def _record_forward(self, variables: list[Any], target: Any) -> None:
        """Emit the weights and inputs first: they are ready as the pass begins, and so time it."""
        shared = self._shared
        steps = shared.steps
        current = shared.passes.current()
        if not current.calls and not current.weights_sent:
            shared.recorder.note(NO_MODEL)
        noted = [
            item
            for call in current.calls
            for item in call
            if context.is_in_current_graph(item.tensor)
        ]
        begin = functools.partial(steps.begin, current.began)
        current.forget_forward()

        weights = shared.unsent_weights(variables)
        inputs = [item for item in noted if item.collection == "inputs"]
        shared.emitter.emit(weights + inputs, begin, steps.drop_repeated_weights)

        outputs = [item for item in noted if item.collection != "inputs"]
        origins = (shared.origin("loss"),)
        losses = [Item("losses/loss", tf.reduce_sum(root), origins) for _, root in leaves(target)]
        shared.emitter.emit(outputs + self._scale() + losses, steps.training, steps.after_forward)

    def _scale(self) -> list[Item]:
        scale = self._shared.passes.current().scale
        return [Item(SCALE, scale)] if context.is_in_current_graph(scale) else []
