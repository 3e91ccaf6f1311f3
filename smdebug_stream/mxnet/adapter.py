"""The adapter for MXNet Gluon.

`layers.py` follows the forward pass and `trainers.py` the update. Both record through `tensors.py`.
Gluon calls a layer a "block". Here a *layer* is Gluon's, and a *block* is the recorder's.

Its tap offers NDArrays:

    input, output         one of a layer's, with the layer as its source
    parameter, gradient   the first device's, with the parameter as its source
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from ..rank import patching, process
from ..rank.recorder import Recorder
from ..rank.step.tap import Tap
from .layers import Layers
from .tensors import Tensors
from .trainers import Trainers

_adapter: MXNetAdapter | None = None
"""The one that the wrappers call. They are put in place once, and stay."""


def attach() -> None:
    """Watch this process for the run that started it."""
    if recorder := process.recorder():
        recorder.adapter(MXNetAdapter)


class MXNetAdapter:
    framework = "mxnet"

    def __init__(self, recorder: Recorder) -> None:
        self.tap = Tap()
        self.recorder = recorder
        tensors = Tensors(recorder, self)
        self.layers = Layers(recorder, tensors)
        self.trainers = Trainers(recorder, tensors)

    def attach(self) -> None:
        global _adapter
        _adapter = self
        patching.apply("mxnet.block", _wrapping(_call_layer))
        patching.apply("mxnet.exchange", _wrapping(_exchange))
        patching.apply("mxnet.update", _wrapping(_update))
        patching.apply("mxnet.horovod_optimizer", _wrapping(_exchange_in_update))

    def weights_finite(self) -> bool:
        return self.trainers.weights_finite()

    def flush(self) -> None:
        """Each step is reported as it ends."""

    def close(self) -> None:
        global _adapter
        if _adapter is self:
            _adapter = None

    def safely(self, method: Callable[..., None], *arguments: Any) -> None:
        if self.recorder.active:
            with self.recorder.timed("following MXNet"):
                method(*arguments)


def _wrapping(around: Callable[..., Any]) -> patching.Wrap:
    """While there is a recording, `around(adapter, call, self, args)` takes a method's place."""

    def wrap(original: patching.Function) -> patching.Function:
        def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
            call = functools.partial(original, self, *args, **kwargs)
            return around(_adapter, call, self, args) if _adapter else call()

        return wrapper

    return wrap


def _call_layer(adapter: MXNetAdapter, call: Callable[[], Any], layer: Any, args: Any) -> Any:
    adapter.safely(adapter.layers.on_call, layer, args)
    output = None
    try:
        output = call()
        return output
    finally:
        adapter.safely(adapter.layers.on_return, layer, args, output)


def _exchange(adapter: MXNetAdapter, call: Callable[[], Any], trainer: Any, args: Any) -> Any:
    adapter.safely(adapter.trainers.on_exchange, trainer)
    return call()


def _exchange_in_update(
    adapter: MXNetAdapter, call: Callable[[], Any], optimizer: Any, args: Any
) -> Any:
    result = call()
    adapter.safely(adapter.trainers.on_exchanged, *args[:1])
    return result


def _update(adapter: MXNetAdapter, call: Callable[[], Any], trainer: Any, args: Any) -> Any:
    adapter.safely(adapter.trainers.on_update, trainer)
    try:
        result = call()
    finally:
        adapter.safely(adapter.trainers.on_update_end, trainer)
    adapter.safely(adapter.recorder.stop_if_due)  # a stop is no `Exception`, so it gets out
    return result
