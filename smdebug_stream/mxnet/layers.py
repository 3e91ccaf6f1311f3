"""Follows the calls of Gluon's layers.

The outermost call decides where it and all the calls inside it are recorded:

| The outermost layer is | They go into |
|---|---|
| a model, under `autograd.record()` | the training step, which opens if need be |
| a model, outside it | a new batch of evaluation |
| a loss | whichever block is open, if any |
| anything else | no block |

The models are those that were registered. If none was, the first layer that is called under
`autograd.record()` becomes one. A mode that the script has set beats the first two rows.
"""

from __future__ import annotations

import weakref
from typing import Any

from mxnet import autograd, gluon

from ..rank import arrays
from ..rank.recorder import Recorder
from ..rank.step.block import Block
from .tensors import Tensors, arrays_in

_ACTIVATIONS = {"relu": "ReLU", "tanh": "Tanh", "sigmoid": "Sigmoid"}


def _is_loss(layer: Any) -> bool:
    return isinstance(layer, gluon.loss.Loss)


class Layers:
    def __init__(self, recorder: Recorder, tensors: Tensors) -> None:
        self._recorder = recorder
        self._tensors = tensors
        self._models: weakref.WeakSet[Any] = weakref.WeakSet()
        self._depth = 0
        """How many calls are under way."""
        self._block: Block | None = None
        """Where the outermost of them is recorded. Each outermost call sets it anew."""

    def register(self, layer: Any) -> None:
        if not _is_loss(layer):
            self._models.add(layer)

    def on_call(self, layer: Any, args: tuple[Any, ...]) -> None:
        self._depth += 1
        if self._depth > 1:
            return
        self._block = None
        if not self._models and autograd.is_recording():
            self.register(layer)
        if _is_loss(layer):
            self._begin_loss(args)
        elif layer in self._models:
            self._begin_model(layer, args)

    def on_return(self, layer: Any, args: tuple[Any, ...], output: Any) -> None:
        """`output` is None if the layer has raised, and a symbol while it is being hybridized."""
        self._depth = max(self._depth - 1, 0)
        block = self._block
        outputs = list(arrays_in(output))
        is_open = block in (self._recorder.side, self._recorder.train)
        if block is None or not is_open or not outputs:
            return
        self._offer(layer, args, outputs)
        if _is_loss(layer):
            self._end_loss(block, outputs[0])
            return
        self._record_outputs(block, layer, outputs)
        if self._depth == 0:  # only by now do parameters with deferred shapes exist
            self._tensors.record_weights(block, layer.collect_params().values())

    def _begin_model(self, model: Any, args: tuple[Any, ...]) -> None:
        mode = self._recorder.forced_mode or ("train" if autograd.is_recording() else "eval")
        block = self._block = self._tensors.begin(mode)
        self._recorder.enter("forward")
        for position, value in enumerate(arrays_in(args)):
            self._tensors.record(block, f"inputs/{position}", value)
            if position == 0:
                block.samples += len(value)
        is_hybridized = getattr(model, "_active", False)
        if is_hybridized:
            self._recorder.note("Layer outputs inside a hybridized block are not recorded.")

    def _begin_loss(self, args: tuple[Any, ...]) -> None:
        """Its arguments are the prediction and then the target."""
        block = self._block = self._recorder.side or self._recorder.train
        if block is not None:
            self._recorder.enter("forward")
            for target in arrays_in(args[1:2]):
                self._tensors.record(block, "inputs/target", target)

    def _end_loss(self, block: Block, per_sample: Any) -> None:
        if "losses" in block.collections and not block.loss_named:
            mean = per_sample.asnumpy().astype(float).mean()
            arrays.record(self._recorder, block, "losses/loss", mean)
        self._recorder.enter("backward" if block.mode == "train" else "forward")

    def _record_outputs(self, block: Block, layer: Any, outputs: list[Any]) -> None:
        activation = getattr(layer, "_act_type", "")
        kind = _ACTIVATIONS.get(activation, type(layer).__name__)
        for position, value in enumerate(outputs):
            suffix = f":{position}" if len(outputs) > 1 else ""
            self._tensors.record(block, f"outputs/{layer.name}{suffix}", value, module_type=kind)

    def _offer(self, layer: Any, args: tuple[Any, ...], outputs: list[Any]) -> None:
        tap = self._tensors.tap
        if tap.open:
            for value in arrays_in(args):
                tap.offer("input", layer, value)
            for value in outputs:
                tap.offer("output", layer, value)
