"""Opens blocks, and records NDArrays in them.

Each is copied to the host to be measured, which waits for MXNet's engine.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from mxnet import nd

from ..rank import arrays
from ..rank.adapter import Adapter
from ..rank.recorder import Recorder
from ..rank.step.block import Block


def arrays_in(value: Any) -> Iterator[Any]:
    if isinstance(value, nd.NDArray):
        yield value
    elif isinstance(value, list | tuple):
        for member in value:
            yield from arrays_in(member)


def is_trained(parameter: Any) -> bool:
    return bool(parameter.grad_req != "null")


class Tensors:
    def __init__(self, recorder: Recorder, adapter: Adapter) -> None:
        self.tap = adapter.tap
        self.replicas: dict[str, str] = {}
        """By a parameter's name, the ranks with which its trainer exchanges."""
        self._recorder = recorder
        self._adapter = adapter
        self._serial = -1
        self._weights: set[str] = set()
        """The parameters that the block with that serial number has met."""

    def begin(self, mode: str) -> Block:
        """The training step, which may be open already, or a new batch of another mode."""
        if mode == "train":
            return self._recorder.begin_train(self._adapter)
        return self._recorder.begin_side(mode)

    def record(self, block: Block, name: str, value: Any, **info: Any) -> None:
        collection = name.partition("/")[0]
        if collection in block.collections:
            arrays.record(self._recorder, block, name, value.asnumpy(), **info)

    def record_weights(self, block: Block, parameters: Iterable[Any]) -> None:
        """Each counts as it was when the block first met it."""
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
            if block.mode == "train" and is_trained(parameter):
                name = f"weights/{parameter.name}"
                group = declared or self.replicas.get(parameter.name, "")
                self.record(block, name, value, requires_grad=True, replicas=group)
