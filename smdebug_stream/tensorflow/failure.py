"""Reads from an exception what Keras was doing: the layer, the batch and the sample.

An eager call leaves our wrapper's frame in the traceback, for each layer that was running. A graph
leaves only its failed operation's name, which begins with that layer's name scope.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf

from ..events.failure import BadSample, Failure, InputShape
from ..rank.crash import chain
from ..rank.crash.batch import InputShapes, Shape, sample_of
from .forward import ForwardHooks, model_arguments
from .items import input_items
from .state import AdapterState
from .updates import OptimizerHooks

_NODE = re.compile(r"Detected at node '?([^\s']+)|\{\{node ([^\s}]+)")
_BAD_LABEL = re.compile(
    r"label value of (-?\d+) which is outside the valid range of \[0, (\d+)\)"
    r"\.\s+Label values: ([-\d ]+)"
)
_BAD_INDEX = re.compile(r"indices\[(\d+)[\d,]*\] = (-?\d+) is not in \[0, (\d+)\)")


def explain(state: AdapterState, scopes: Mapping[str, str], error: BaseException) -> Failure:
    """The fields of an exception's evidence that only the TensorFlow adapter can fill."""
    error = chain.origin_of(error)
    text, failure = chain.text_of(error), Failure()
    calls = _variables_of(ForwardHooks.call_layer, error)
    if calls:
        names = [call["layer"].name for call in calls]
        failure["layer"] = "/".join(names[1:]) or names[0]
    elif node := _NODE.search(text):
        name = f"/{node[1] or node[2]}"
        if around := [scope for scope in scopes if f"/{scope}/" in name]:
            failure["layer"] = scopes[max(around, key=len)]
        if "/gradient_tape/" in name:
            failure["phase"] = "backward"
    recent, block = state.emitter.input_shapes, state.recorder.train
    given = _shapes_of(calls[0]["args"], calls[0]["kwargs"]) if calls else {}
    inputs = recent.compare("train", block.serial if block else None, given)
    if inputs := inputs or _inputs_of_graph(recent, error):
        failure["inputs"] = inputs
    samples = next((each["shape"][0] for each in inputs if each["shape"]), 0)
    if sample := _bad_sample(text, samples or recent.usual_samples()):
        failure["sample"] = sample
    return failure


def _variables_of(wrapper: Callable[..., Any], error: BaseException) -> list[dict[str, Any]]:
    """The local variables of each call of our wrapper that the exception has ended."""
    return [frame.f_locals for frame in chain.frames_of(error) if frame.f_code is wrapper.__code__]


def _shapes_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Shape]:
    items = input_items(model_arguments(args, kwargs))
    return {
        each.name: each.tensor.shape for each in items if not tf.is_symbolic_tensor(each.tensor)
    }


def _inputs_of_graph(recent: InputShapes, error: BaseException) -> list[InputShape]:
    """Take a graph's first argument for the model's: it may fail before our operation runs."""
    for call in _variables_of(OptimizerHooks.call_function, error)[:1]:
        args = call["args"]
        if len(args) == 1 and isinstance(args[0], tuple):  # Keras passes (x, y) as one argument
            args = args[0]
        inputs = recent.compare("train", None, _shapes_of(args[:1], {}))
        return [
            each for each in inputs if len(each["usual"] or each["shape"]) == len(each["shape"])
        ]
    return []


def _bad_sample(text: str, samples: int) -> BadSample | None:
    """TensorFlow's kernels for the CPU quote the labels, and the place of a bad index."""
    if found := _BAD_INDEX.search(text):
        row, value, limit = map(int, found.groups())
        return BadSample(tensor="input", sample=row, value=value, limit=limit)
    if found := _BAD_LABEL.search(text):
        result = BadSample(tensor="target", value=int(found[1]), limit=int(found[2]))
        labels = found[3].split()
        if found[1] in labels:
            sample = sample_of(labels.index(found[1]), len(labels), min(samples, len(labels)))
            if sample is not None:
                result["sample"] = sample
        return result
    return None
