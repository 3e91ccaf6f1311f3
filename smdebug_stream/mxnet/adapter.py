"""The adapter for MXNet Gluon.

Gluon calls a layer a "block". Here a *layer* is Gluon's, and a *block* is the recorder's.

Its tap offers NDArrays:

    input, output         one of a layer's, with the layer as its source
    parameter, gradient   the first device's, with the parameter as its source
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from mxnet import autograd, gluon, nd

from ..rank import arrays, patching, process
from ..rank.adapter import Adapter, TensorTap
from ..rank.horovod import group_of
from ..rank.recorder import Recorder
from ..rank.step.block import StepBlock

_adapter: MXNetAdapter | None = None
"""The adapter that the wrappers call. They are installed once, and outlive it."""

_ACTIVATIONS = {"relu": "ReLU", "tanh": "Tanh", "sigmoid": "Sigmoid"}


def attach() -> None:
    """Watch this process for the run that started it."""
    if recorder := process.recorder():
        recorder.adapter(MXNetAdapter)


class MXNetAdapter(Adapter):
    """Follows Gluon's layers and `Trainer`, and records their NDArrays.

    Each array is copied to the host to be measured, which waits for MXNet's engine.

    In a forward pass, the outermost layer decides where it and the calls inside it are recorded:

    | The outermost layer is | They go into |
    |---|---|
    | a model, under `autograd.record()` | the training step, which opens if need be |
    | a model, outside it | a new batch of evaluation |
    | a loss | whichever block is open, if any |
    | anything else | no block |

    The models are those that were registered. If none was, the first layer that is called under
    `autograd.record()` becomes one. A mode that the script has set beats the first two rows.

    `Trainer.step` exchanges the gradients, and then updates the weights:

    | As | The gradients are recorded as | The phase becomes |
    |---|---|---|
    | the exchange begins | local_gradients | sync, or optimizer if there is no other rank |
    | the update begins | gradients | optimizer |
    | the update ends | | input, of the next step |

    Horovod's `DistributedOptimizer` exchanges inside the update of a plain `Trainer`, a parameter
    at a time. Each of the `gradients` is then recorded as its own exchange ends.
    """

    framework = "mxnet"

    def __init__(self, recorder: Recorder) -> None:
        self.tap = TensorTap()
        self.models: weakref.WeakSet[Any] = weakref.WeakSet()
        self._recorder = recorder
        self._depth = 0
        """How many layer calls are under way."""
        self._block: StepBlock | None = None
        """Where the outermost of them is recorded. Each outermost call sets it anew."""
        self._unexchanged: dict[int, Any] = {}
        """The parameters that the update under way has yet to exchange, by their index in it."""
        self._replicas: dict[str, str] = {}
        """By a parameter's name, the ranks with which its trainer exchanges."""
        self._serial = -1
        self._weights: set[str] = set()
        """The parameters that the block with that serial number has met."""

    def attach(self) -> None:
        global _adapter
        _adapter = self
        patching.apply("mxnet.block", _wrapping(MXNetAdapter._call_layer))
        patching.apply("mxnet.exchange", _wrapping(MXNetAdapter._call_exchange))
        patching.apply("mxnet.update", _wrapping(MXNetAdapter._call_update))
        patching.apply("mxnet.horovod_optimizer", _wrapping(MXNetAdapter._call_allreduce))

    def weights_finite(self) -> bool:
        """Whether the weights of the trainer that counts the steps are all finite."""
        trainer = self._recorder.counter.optimizer
        parameters = _trained(trainer).values() if isinstance(trainer, gluon.Trainer) else []
        return all(nd.contrib.isfinite(each.list_data()[0]).min() for each in parameters)

    def close(self) -> None:
        global _adapter
        if _adapter is self:
            _adapter = None

    # These replace Gluon's methods. They run the rest of this class only through `_safely`.

    def _call_layer(self, call: Callable[[], Any], layer: Any, args: Any) -> Any:
        self._safely(self._on_call, layer, args)
        output = None
        try:
            output = call()
            return output
        finally:
            self._safely(self._on_return, layer, args, output)

    def _call_exchange(self, call: Callable[[], Any], trainer: Any, args: Any) -> Any:
        self._safely(self._on_exchange, trainer)
        return call()

    def _call_allreduce(self, call: Callable[[], Any], optimizer: Any, args: Any) -> Any:
        result = call()
        self._safely(self._on_exchanged, *args[:1])
        return result

    def _call_update(self, call: Callable[[], Any], trainer: Any, args: Any) -> Any:
        self._safely(self._on_update, trainer)
        try:
            result = call()
        finally:
            self._safely(self._on_update_end, trainer)
        self._safely(self._recorder.stop_if_due)  # a stop is no `Exception`, so it gets out
        return result

    def _safely(self, method: Callable[..., None], *arguments: Any) -> None:
        if self._recorder.active:
            with self._recorder.timed("following MXNet"):
                method(*arguments)

    # The forward pass

    def _on_call(self, layer: Any, args: tuple[Any, ...]) -> None:
        self._depth += 1
        if self._depth > 1:
            return
        self._block = None
        if isinstance(layer, gluon.loss.Loss):
            self._begin_loss(args)
        elif layer in self.models or (not self.models and autograd.is_recording()):
            self.models.add(layer)
            self._begin_model(layer, args)

    def _on_return(self, layer: Any, args: tuple[Any, ...], output: Any) -> None:
        """Record a layer's output: None if it has raised, and a symbol while it is hybridized."""
        self._depth = max(self._depth - 1, 0)
        block = self._block
        outputs = list(_arrays_in(output))
        is_open = block in (self._recorder.inference, self._recorder.train)
        if block is None or not is_open or not outputs:
            return
        if self.tap.open:
            for role, values in ("input", args), ("output", outputs):
                for value in _arrays_in(values):
                    self.tap.offer(role, layer, value)
        if isinstance(layer, gluon.loss.Loss):
            self._end_loss(block, outputs[0])
            return
        self._record_outputs(block, layer, outputs)
        if self._depth == 0:  # only by now do parameters with deferred shapes exist
            self._record_weights(block, layer.collect_params().values())

    def _begin_model(self, model: Any, args: tuple[Any, ...]) -> None:
        mode = self._recorder.forced_mode or ("train" if autograd.is_recording() else "eval")
        if mode == "train":
            block = self._block = self._recorder.begin_train(self)
        else:
            block = self._block = self._recorder.begin_inference(mode)
        self._recorder.enter("forward")
        for position, value in enumerate(_arrays_in(args)):
            self._record(block, f"inputs/{position}", value)
            if position == 0:
                block.samples += len(value)
        is_hybridized = getattr(model, "_active", False)
        if is_hybridized:
            self._recorder.note("Layer outputs inside a hybridized block are not recorded.")

    def _begin_loss(self, args: tuple[Any, ...]) -> None:
        """Record the target, which is a loss's second argument."""
        block = self._block = self._recorder.inference or self._recorder.train
        if block is not None:
            self._recorder.enter("forward")
            for target in _arrays_in(args[1:2]):
                self._record(block, "inputs/target", target)

    def _end_loss(self, block: StepBlock, per_sample: Any) -> None:
        if "losses" in block.collections and not block.loss_named:
            mean = per_sample.asnumpy().astype(float).mean()
            arrays.record(self._recorder, block, "losses/loss", mean)
        self._recorder.enter("backward" if block.mode == "train" else "forward")

    def _record_outputs(self, block: StepBlock, layer: Any, outputs: list[Any]) -> None:
        activation = getattr(layer, "_act_type", "")
        kind = _ACTIVATIONS.get(activation, type(layer).__name__)
        for position, value in enumerate(outputs):
            suffix = f":{position}" if len(outputs) > 1 else ""
            self._record(block, f"outputs/{layer.name}{suffix}", value, module_type=kind)

    # The update

    def _on_exchange(self, trainer: Any) -> None:
        block = self._recorder.begin_train(self)
        group = self._group(trainer)
        self._recorder.data_group = group or self._recorder.data_group
        self._replicas.update((parameter.name, group) for parameter in trainer._params)
        self._record_weights(block, trainer._params)
        for parameter in _trained(trainer).values():
            on_each_device = parameter.list_grad()
            for gradient in on_each_device:
                self._record(block, f"local_gradients/{parameter.name}", gradient)
            self.tap.offer("gradient", parameter, on_each_device[0])
        self._recorder.enter("sync" if group else "optimizer")

    def _on_update(self, trainer: Any) -> None:
        block = self._recorder.train
        if block is None:
            return
        if _exchanges_in_update(trainer) and self._group(trainer):
            self._unexchanged = _trained(trainer)
            return
        for parameter in _trained(trainer).values():
            self._record_exchanged(block, parameter, by_horovod=_is_horovods(trainer))
        self._recorder.enter("optimizer")

    def _on_exchanged(self, index: int | list[int]) -> None:
        """Record the gradients that Horovod's optimizer has just exchanged, and will apply."""
        block = self._recorder.train
        if block is None or not self._unexchanged:
            return
        for each in index if isinstance(index, list | tuple) else [index]:
            if each in self._unexchanged:
                self._record_exchanged(block, self._unexchanged.pop(each), by_horovod=True)
        if not self._unexchanged:
            self._recorder.enter("optimizer")

    def _on_update_end(self, trainer: Any) -> None:
        self._unexchanged = {}
        counts = self._recorder.counter.optimizer_stepped(trainer)
        if counts and self._recorder.train is not None:
            self._recorder.end_step()

    def _record_exchanged(self, block: StepBlock, parameter: Any, by_horovod: bool) -> None:
        """Record a gradient. Only Horovod's are replicas: a key-value store may keep the sum."""
        replicas = self._replicas.get(parameter.name, "") if by_horovod else ""
        name = f"gradients/{parameter.name}"
        self._record(block, name, parameter.list_grad()[0], replicas=replicas)

    def _group(self, trainer: Any) -> str:
        """The ranks with which a trainer exchanges, through Horovod or a key-value store, or ""."""
        world = self._recorder.start().world
        if world == 1:
            return ""
        for exchanger in (trainer, trainer._optimizer):
            if _is_horovods(exchanger):
                return group_of(getattr(exchanger, "_process_set", None), world)
        return group_of(None, world) if "dist" in getattr(trainer._kvstore, "type", "") else ""

    # Recording

    def _record(self, block: StepBlock, name: str, value: Any, **info: Any) -> None:
        collection = name.partition("/")[0]
        if collection in block.collections:
            arrays.record(self._recorder, block, name, value.asnumpy(), **info)

    def _record_weights(self, block: StepBlock, parameters: Iterable[Any]) -> None:
        """Record each parameter once in a block, as it is when the block first meets it."""
        if block.serial != self._serial:
            self._serial = block.serial
            self._weights.clear()
        declared = self._recorder.declared_group
        for parameter in parameters:
            is_initialised = parameter._data is not None
            if parameter.name in self._weights or not is_initialised:
                continue
            self._weights.add(parameter.name)
            value = parameter.list_data()[0]
            self.tap.offer("parameter", parameter, value)
            if block.mode == "train" and _is_trained(parameter):
                name = f"weights/{parameter.name}"
                group = declared or self._replicas.get(parameter.name, "")
                self._record(block, name, value, requires_grad=True, replicas=group)


def _wrapping(around: Callable[..., Any]) -> patching.Wrap:
    """While there is an adapter, `around(adapter, call, self, args)` takes a method's place."""

    def wrap(original: patching.Function) -> patching.Function:
        def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
            call = functools.partial(original, self, *args, **kwargs)
            return around(_adapter, call, self, args) if _adapter else call()

        return wrapper

    return wrap


def _exchanges_in_update(trainer: Any) -> bool:
    """Whether Horovod's optimizer will exchange the gradients inside the trainer's update.

    It won't if a key-value store holds the optimizer, since the store has called it already.
    """
    return _is_horovods(trainer._optimizer) and not trainer._update_on_kvstore


def _trained(trainer: Any) -> dict[int, Any]:
    """A trainer's trainable parameters, by the index under which the optimizer knows each."""
    return {index: each for index, each in enumerate(trainer._params) if _is_trained(each)}


def _is_horovods(thing: Any) -> bool:
    return any(cls.__module__.startswith("horovod.") for cls in type(thing).__mro__)


def _arrays_in(value: Any) -> Iterator[Any]:
    if isinstance(value, nd.NDArray):
        yield value
    elif isinstance(value, list | tuple):
        for member in value:
            yield from _arrays_in(member)


def _is_trained(parameter: Any) -> bool:
    return bool(parameter.grad_req != "null")
