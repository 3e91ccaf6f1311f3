"""Calls Python with tensors' values: at once in eager code, and by one operation in a graph.

Nothing that the job computes uses such an operation's result, so the job never waits for it. The
next of our operations does use it. That keeps ours in order, also into the branches of a `tf.cond`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from ...events.rows import Array
from ...rank.recorder import Recorder
from . import context

Handler = Callable[[list[Array]], Any]
"""Gets the values, which it must copy to keep."""

_LAST = "_smdebug_stream_last"
"""The attribute of a graph that holds, in a list, the result of our last operation in it."""


def call(recorder: Recorder, handler: Handler, tensors: list[Any]) -> Any:
    """Returns the truth of the handler's answer, which in a graph is a tensor."""
    count = len(tensors)

    def smdebug_stream(*values: Any) -> bool:  # the name shows in TensorFlow's profiles
        answer = False
        if recorder.active:
            with recorder.timed("following TensorFlow"):
                answer = bool(handler([_view(value) for value in values[:count]]))
        return answer

    if tf.executing_eagerly():
        return smdebug_stream(*tensors)
    graph = context.graph()
    arguments = tensors + _last_result(graph)
    with tf.device("/CPU:0"):
        answer = tf.py_function(smdebug_stream, arguments, tf.bool, "smdebug_stream")
    answer.set_shape(())
    setattr(graph, _LAST, [answer])
    return answer


def _last_result(graph: Any) -> list[Any]:
    """A branch or a loop's body is a graph of its own, which goes on from the one around it."""
    while not hasattr(graph, _LAST) and getattr(graph, "is_control_flow_graph", False):
        graph = graph.outer_graph
    return getattr(graph, _LAST, [])


def _view(tensor: Any) -> Array:
    """Its own memory, where `.numpy()` would copy."""
    return np.asarray(tensor._numpy() if hasattr(tensor, "_numpy") else tensor)
