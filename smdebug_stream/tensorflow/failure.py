"""Reads from an exception what Keras was doing: the layer, the batch and the sample.

An eager call leaves our wrapper's frame in the traceback, for each layer that was running. A graph
leaves only its failed operation's name, which begins with that layer's name scope.
"""

from __future__ import annotations

import re
from collections.abc import Mapping

import tensorflow as tf

from ..events.failure import BadSample, Failure
from ..rank.crash import chain
from ..rank.crash.batch import Shape, sample_of
from .forward import ForwardHooks, model_arguments
from .items import input_items
from .state import AdapterState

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
    wrapper = ForwardHooks.call_layer.__code__
    calls = [frame.f_locals for frame in chain.frames_of(error) if frame.f_code is wrapper]
    shapes: dict[str, Shape] = {}
    if calls:
        names = [call["layer"].name for call in calls]
        failure["layer"] = "/".join(names[1:]) or names[0]
        for item in input_items(model_arguments(calls[0]["args"], calls[0]["kwargs"])):
            if not tf.is_symbolic_tensor(item.tensor):
                shapes[item.name] = item.tensor.shape.as_list()
    elif node := _NODE.search(text):
        name = f"/{node[1] or node[2]}"
        if around := [scope for scope in scopes if f"/{scope}/" in name]:
            failure["layer"] = scopes[max(around, key=len)]
        if "/gradient_tape/" in name:
            failure["phase"] = "backward"
    block = state.recorder.train
    inputs = state.emitter.input_shapes.compare("train", block and block.serial, shapes)
    if inputs:
        failure["inputs"] = inputs
    samples = next((each["shape"][0] for each in inputs if each["shape"]), 0)
    if sample := _bad_sample(text, samples or state.emitter.input_shapes.usual_samples()):
        failure["sample"] = sample
    return failure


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
