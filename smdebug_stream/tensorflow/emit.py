"""Adds ops to the job's graph that record tensors' statistics once they have been computed.

On a CPU, one callback gets the tensors themselves and measures them. With a GPU that would copy
them all to the host. So there the graph measures them, one callback gets only their statistics,
and a second one gets the tensors at the few steps at which something wants them whole.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from ..events.rows import Array
from ..rank import arrays
from ..rank.adapter import TensorTap
from ..rank.crash.batch import InputShapes
from ..rank.recorder import Recorder
from ..rank.step.block import DISCARD, ImplicitZeros, StepBlock
from . import context, statistics
from .items import SCALE, NamedTensor

Slots = list[tuple[NamedTensor, int]]
"""The items that were recorded, each with its slot in the block."""
Begin = Callable[[], StepBlock | None]
Finish = Callable[[StepBlock, Slots], None]
Measure = Callable[[int, int, bool], int]
"""Adds a row to the block, and gives its slot. It takes the row's entry in the catalog, the
tensor's number, and whether the tensor gets a fingerprint."""
Handler = Callable[[list[Array]], Any]
"""A function that gets the tensors' values, which it must copy to keep."""
_LAST_RESULT = "_smdebug_stream_last"
"""The attribute of a graph that holds, in a list, the result of our last operation in it."""


@dataclass
class _EmitRequest:
    """The arguments of one call of `emit`, kept for when the tensors have values."""

    items: list[tuple[NamedTensor, int]]
    """Each item without its tensor, which would keep the graph alive, and the tensor's number.
    Items may share a tensor: a model's output is also its last layer's."""
    begin: Begin
    finish: Finish


class _ShapeAndDtype(NamedTuple):
    """A tensor's shape and dtype at one step."""

    shape: Any
    dtype: str


class Emitter:
    """Records tensors' statistics in the step's block, in eager code and in graphs alike."""

    on_device: bool | None = None
    """Whether to measure tensors where they are. By default, if there is a GPU."""

    def __init__(
        self, recorder: Recorder, tap: TensorTap, group_of: Callable[[NamedTensor], str]
    ) -> None:
        self._recorder = recorder
        self._tap = tap
        self._group_of = group_of
        self.input_shapes = InputShapes()

    # Python time

    def emit(
        self, items: list[NamedTensor], begin: Begin, finish: Finish = lambda *_: None
    ) -> None:
        """At step time, record the items in the block that `begin` gives, then call `finish`."""
        items = [item for item in items if self._is_wanted(item)]
        tensors = list({id(item.tensor): item.tensor for item in items}.values())
        numbers = {id(tensor): number for number, tensor in enumerate(tensors)}
        numbered = [(replace(item, tensor=None), numbers[id(item.tensor)]) for item in items]
        request = _EmitRequest(numbered, begin, finish)
        if self.on_device is None:
            self.on_device = bool(tf.config.get_visible_devices("GPU"))
        if self.on_device and tensors:
            self._emit_rows(request, tensors)
        else:
            self.call(functools.partial(self._take_values, request), tensors)

    def call(self, handler: Handler, tensors: list[Any]) -> Any:
        """Call `handler` with the tensors' values: at once if eager, and by one op in a graph.

        Returns the truth of its result, which in a graph is a tensor. Nothing that the job computes
        uses that tensor, so the job never waits for it. Our next op does use it, which keeps ours
        in order, also inside the branches of a `tf.cond`.
        """
        count = len(tensors)

        def smdebug_stream(*values: Any) -> bool:  # the name shows in TensorFlow's profiles
            answer = False
            if self._recorder.active:
                with self._recorder.timed("following TensorFlow"):
                    answer = bool(handler([_view(value) for value in values[:count]]))
            return answer

        if tf.executing_eagerly():
            return smdebug_stream(*tensors)
        graph = context.graph()
        arguments = tensors + _last_result(graph)
        with tf.device("/CPU:0"):
            answer = tf.py_function(smdebug_stream, arguments, tf.bool, "smdebug_stream")
        answer.set_shape(())
        setattr(graph, _LAST_RESULT, [answer])
        return answer

    def _is_wanted(self, item: NamedTensor) -> bool:
        turned_off = self._recorder.capture.every.get(item.collection) == 0
        return not turned_off or any(self._tap.wants(each.role, each) for each in item.origins)

    def _emit_rows(self, request: _EmitRequest, tensors: list[Any]) -> None:
        hashed = {number for item, number in request.items if _is_hashed(item)}
        rows = [statistics.row(tensor, number in hashed) for number, tensor in enumerate(tensors)]
        dtypes = [tensor.dtype.name for tensor in tensors]
        shapes = [tf.shape(tensor) for tensor in tensors]
        take_rows = functools.partial(self._take_rows, request, dtypes)
        wanted_whole = self.call(take_rows, [tf.stack(rows), *shapes])

        def keep() -> None:
            self.call(functools.partial(self._keep, request), tensors)

        tf.cond(wanted_whole, keep, lambda: None)

    # Step time

    def _take_values(self, request: _EmitRequest, values: list[Array]) -> None:
        block = request.begin()
        if block is None:
            return

        def measure(entry: int, number: int, hashed: bool) -> int:
            return block.add_array(entry, values[number], hashed)

        forms = [_ShapeAndDtype(value.shape, value.dtype.name) for value in values]
        slots = self._record(block, request, forms, measure)
        self._keep(request, values)
        request.finish(block, slots)

    def _take_rows(self, request: _EmitRequest, dtypes: list[str], values: list[Array]) -> bool:
        """Record statistics that the graph computed. Returns whether the tensors are wanted too."""
        block = request.begin()
        if block is None:
            return False
        rows, *shapes = values

        def measure(entry: int, number: int, hashed: bool) -> int:
            slot = block.slot(entry)
            block.rows[slot] = rows[number].view(np.float64)
            return slot

        forms = [_ShapeAndDtype(shape, dtype) for shape, dtype in zip(shapes, dtypes, strict=True)]
        request.finish(block, self._record(block, request, forms, measure))
        return bool(block.wanted) or self._tap.open

    def _record(
        self, block: StepBlock, request: _EmitRequest, forms: list[_ShapeAndDtype], measure: Measure
    ) -> Slots:
        slots: Slots = []
        measured: dict[tuple[int, bool], int] = {}  # slots, so that a tensor is read only once
        for item, number in request.items:
            form = forms[number]
            if item.counts_samples and len(form.shape):
                block.samples += int(form.shape[0])
            if item.name.startswith("inputs/"):
                self.input_shapes.add(block.mode, block.serial, item.name, tuple(form.shape))
            entry = self._entry(block, item, form)
            if entry == DISCARD and item.name != SCALE:  # the scale's row is used, and not sent
                continue
            hashed = _is_hashed(item)
            if (number, hashed) in measured:
                slot = block.add_same(entry, measured[number, hashed])
            else:
                slot = measured[number, hashed] = measure(entry, number, hashed)
                if item.whole_shape:
                    zeros = math.prod(item.whole_shape) - int(np.prod(form.shape, dtype=np.int64))
                    block.pending.append(ImplicitZeros(slot, zeros))
            slots.append((item, slot))
        return slots

    def _entry(self, block: StepBlock, item: NamedTensor, form: _ShapeAndDtype) -> int:
        if item.collection not in block.collections:
            return DISCARD
        shape = item.whole_shape or form.shape
        replicas = self._group_of(item)
        names = self._recorder.names
        return names.entry(item.name, shape, form.dtype, replicas=replicas, **item.info)

    def _keep(self, request: _EmitRequest, values: list[Array]) -> None:
        """Give the whole tensors to whatever wants them."""
        block = self._recorder.inference or self._recorder.train
        if block is None:
            return
        for item, number in request.items:
            if item.whole_shape:
                continue
            if item.collection in block.collections:
                arrays.keep(self._recorder, block, item.name, values[number])
            if self._tap.open:
                for origin in item.origins:
                    self._tap.offer(origin.role, origin, values[number])


def _is_hashed(item: NamedTensor) -> bool:
    return item.name.startswith(arrays.HASHED)


def _last_result(graph: Any) -> list[Any]:
    """The result of our last op in this graph or, for a branch or a loop, in the one around it."""
    while not hasattr(graph, _LAST_RESULT) and getattr(graph, "is_control_flow_graph", False):
        graph = graph.outer_graph
    return getattr(graph, _LAST_RESULT, [])


def _view(tensor: Any) -> Array:
    """The tensor's own memory as an array, where `.numpy()` would copy."""
    return np.asarray(tensor._numpy() if hasattr(tensor, "_numpy") else tensor)
