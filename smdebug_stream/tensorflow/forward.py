"""Collects the inputs and outputs of Keras layers as they are called.

A *model* here is any layer that is called from outside all others. Each thread is in one state:

| State | `path` | `items` | It is entered when |
|---|---|---|---|
| outside | empty | None | a model returns |
| collecting | the layers' names | a list | a model is called that may be training or evaluating |
| ignoring | the layers' names | None | any other model is called |

When a collected model returns under a tape, its items wait in the pass for a gradient.
When one returns that is evaluating or predicting, they are recorded at once.
"""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import Any

import tensorflow as tf

from . import context, names
from .items import NamedTensor, input_items, items_in, leaves
from .state import AdapterState


class ForwardHooks:
    """Handles each Keras layer's call and return, and each loss that Keras computes."""

    def __init__(self, state: AdapterState) -> None:
        self._state = state
        self._taped: set[int] = set()
        """The ids of the models that have been called under a tape."""
        self.scopes: dict[str, str] = {}
        """For the name scope of each layer that has been traced, the layer's path."""

    def call_layer(self, call: Any, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        state = self._state
        depth = len(state.thread.path)
        state.safely(self._on_call, layer, args, kwargs)
        output = None
        try:
            output = call(layer, *args, **kwargs)
            return output
        finally:
            state.safely(self._on_return, layer, args, output)
            del state.thread.path[depth:]  # in case one of ours has failed halfway

    def call_compute_loss(self, call: Any, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        loss = call(model, *args, **kwargs)
        self._state.safely(self._on_loss, args[1] if len(args) > 1 else kwargs.get("y"), loss)
        return loss

    def _on_call(self, layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        thread = self._state.thread
        thread.path.append(layer.name)
        if len(thread.path) > 1:
            return
        thread.items = None
        if not self._should_collect(layer):
            return
        if tf.executing_eagerly():
            current = self._state.current_pass()
            current.began = current.began or self._state.recorder.timeline.now()
        thread.items = input_items(model_arguments(args, kwargs), self._state.origin("input"))

    def _on_return(self, layer: Any, args: tuple[Any, ...], output: Any) -> None:
        """Collect a layer's output, which is None if the layer has raised."""
        thread = self._state.thread
        is_model = len(thread.path) == 1
        path = thread.path[0] if is_model else "/".join(thread.path[1:])
        thread.path.pop()
        if thread.items is None:
            return
        if not tf.executing_eagerly():
            self._note_scope(layer, path, output)
        if not is_model and _is_recurrent_cell(layer):
            return  # outside its loop, a cell is called only to find its shapes
        thread.items += self._layer_items(layer, path, args, output, is_model)
        if is_model:
            items = [item for item in thread.items if context.is_in_current_graph(item.tensor)]
            thread.items = None
            self._model_returned(layer, items, output)

    def _note_scope(self, layer: Any, path: str, output: Any) -> None:
        """A scope is the layer's name, with any number that makes it unique in the graph."""
        outer = tf.get_current_name_scope()
        for _, tensor in leaves(output):
            if tf.is_symbolic_tensor(tensor) and tensor.name.startswith(outer):
                own = tensor.name.removeprefix(outer).lstrip("/").partition("/")[0]
                if own.startswith(layer.name):
                    self.scopes[f"{outer}/{own}".lstrip("/")] = path

    def _on_loss(self, labels: Any, loss: Any) -> None:
        """Record the labels and the loss that Keras has computed for a batch."""
        state = self._state
        if not (state.loops and state.can_record()):
            return
        target = items_in(labels, "inputs/target", state.origin("label"))
        if state.loops[-1].mode != "train":
            state.emitter.emit(target + items_in(loss, "losses/loss"), state.steps.inference)
        elif calls := state.current_pass().calls:
            calls[0] += target  # a training step's loss comes with its gradient

    def _should_collect(self, model: Any) -> bool:
        if self._state.thread.in_gradient:
            return False
        if not (context.tape_is_recording() or self._inference_mode(model)):
            return False
        return self._state.can_record()

    def _layer_items(
        self, layer: Any, path: str, args: tuple[Any, ...], output: Any, is_model: bool
    ) -> list[NamedTensor]:
        state = self._state
        is_layer = not (is_model and hasattr(layer, "layers"))  # a script may call a bare layer
        origins = [state.origin("layer_output", layer.name)] if is_layer else []
        if is_model:
            origins.append(state.origin("prediction"))
        items = items_in(output, f"outputs/{path}", *origins, module_type=names.layer_type(layer))
        as_input = state.origin("layer_input", layer.name)
        if is_layer and state.tap.wants(as_input.role, as_input):
            items += items_in(args[:1], "", as_input)
        return items

    def _model_returned(self, model: Any, items: list[NamedTensor], output: Any) -> None:
        state = self._state
        inference_mode = self._inference_mode(model)
        keras_says_inference = bool(state.loops and inference_mode)
        if context.tape_is_recording() and not keras_says_inference:
            self._await_gradient(model, items)
        elif inference_mode and output is not None:
            state.current_pass().began = None
            first = context.is_first_replica()
            state.emitter.emit(
                items, functools.partial(state.steps.begin_inference, inference_mode, first)
            )

    def _await_gradient(self, model: Any, items: list[NamedTensor]) -> None:
        current = self._state.current_pass()
        own_output = f"outputs/{model.name}"
        if current.calls and not any(item.name == own_output for item in current.calls[0]):
            items = [_of_second_model(item, model.name) for item in items]
        current.add_call(items)
        if id(model) not in self._taped:
            # Name them now: the tape may be given the bare variables, which lack Keras 3's paths.
            for variable in model.trainable_weights:
                self._state.variables.path(variable)
            self._taped.add(id(model))

    def _inference_mode(self, model: Any) -> str | None:
        """The mode of this call, "eval" or "predict", if it is known not to be training."""
        recorder = self._state.recorder
        if self._state.loops:
            loop = self._state.loops[-1]
            return loop.mode if loop.mode != "train" and loop.model is model else None
        between_steps = tf.executing_eagerly() and recorder.train is None
        if between_steps and id(model) in self._taped:
            return "predict" if recorder.forced_mode == "predict" else "eval"
        return None


def model_arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[Any, Any]:
    """A model's arguments by number or name. A first one that is a list or a dict is spread out."""
    first = args[0] if args else kwargs.get("inputs")
    if isinstance(first, dict):
        arguments = {**first}
    elif isinstance(first, list | tuple):
        arguments = dict(enumerate(first))
    else:
        arguments = {0: first}
    arguments.update(enumerate(args[1:], start=len(arguments)))
    arguments.update({key: value for key, value in kwargs.items() if value is not first})
    return arguments


def _is_recurrent_cell(layer: Any) -> bool:
    return hasattr(layer, "state_size") and not hasattr(layer, "cell")


def _of_second_model(item: NamedTensor, model: str) -> NamedTensor:
    """Prefix an item with its model's name. Only the first model's batch counts as samples."""
    collection, _, path = item.name.partition("/")
    name = item.name
    if path and path.partition(":")[0] != model:
        name = f"{collection}/{model}/{path}"
    return replace(item, name=name, counts_samples=False)
