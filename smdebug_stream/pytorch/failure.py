"""Reads from an exception's traceback what PyTorch was doing: the layer, the batch and the sample.

The frames still hold their modules and tensors, so a healthy step pays nothing for this. Only
the shape is read of a tensor on a GPU, since every call to CUDA fails after a device-side assert.

Before Python 3.13, reading a frame's variables leaves copies of them on the frame. In a frame that
runs on, those keep tensors alive. So such frames are read only to find a value out of range.
"""

from __future__ import annotations

import linecache
import re
import sys
import traceback
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from ..events.failure import BadSample, Failure
from ..rank.crash import chain
from ..rank.crash.batch import Shape, sample_of
from .loop import TrainingLoop
from .model.layers import Layer
from .record.activations import named_inputs
from .tensors.reader import leaves

MAX_SEARCHED = 1 << 24
"""A tensor with more elements is not searched for a value that is out of range."""
_INDICES = torch.int64, torch.int32
_OUT_OF_RANGE = re.compile(
    r"out of (bounds|range)|Class values must be|device-side assert|Expected idx >= 0"
)
_QUOTED_INDEX = re.compile(r"index (-?\d+) is out of bounds for dimension \d+ with size (\d+)")


class _OutOfRange(NamedTuple):
    """A tensor of labels or tokens, and which of its values are out of range."""

    name: str
    tensor: Tensor
    is_bad: Tensor
    limit: int | None
    may_be_flattened: bool = True


def explain(loop: TrainingLoop, error: BaseException) -> Failure:
    """The fields of an exception's evidence that only the PyTorch adapter can fill."""
    recorder, error = loop.recorder, chain.origin_of(error)
    running = {frame for frame, _ in traceback.walk_stack(sys._getframe())}
    ended = [frame for frame in chain.frames_of(error) if frame not in running]
    calls = [frame.f_locals for frame in ended if _runs_a_module(frame)]
    failure = Failure()
    if layer := _layer_of(loop, [call["self"] for call in calls]) or _updated_layer(loop, ended):
        failure["layer"] = layer
    if any(frame.f_globals.get("__name__") == "torch.autograd" for frame in ended):
        failure["phase"] = "backward"
        if parameter := loop.gradients.last_finished():
            failure["last_gradient"] = parameter.path
    block = recorder.inference or recorder.train
    if block is None:
        return failure
    if calls and block.mode != "train":
        failure["mode"] = block.mode
    inputs = _inputs_of(loop, calls)
    shapes: dict[str, Shape] = {name: tensor.shape for name, tensor in inputs.items()}
    failure["inputs"] = loop.activations.input_shapes.compare(block.mode, block.serial, shapes)
    if found := _out_of_range(error, ended, inputs):
        items = loop.loaders.latest_indices() if block.mode == "train" else []
        first = next((each["shape"] for each in failure["inputs"] if each["shape"]), [])
        sample = failure["sample"] = _locate(found, first, items)
        is_quoted = re.search(rf"(?<!\d){sample['value']}\b", chain.text_of(error))
        if not (is_quoted or recorder.capture.keep_batches):
            del sample["value"]
    return failure


# The layer


def _runs_a_module(frame: FrameType) -> bool:
    is_a_call = frame.f_code.co_name in ("_call_impl", "forward")
    return is_a_call and issubclass(type(frame.f_locals.get("self")), Module)


def _layer_of(loop: TrainingLoop, modules: list[Module]) -> str:
    """The name of the innermost of these. Outside the trained models, a class's name begins it."""
    for module in reversed(modules):
        if layer := loop.models.layer(module):
            return layer.path or layer.module_type
    if not modules:
        return ""
    paths = {id(module): path for path, module in modules[0].named_modules()}
    path = next(paths[id(module)] for module in reversed(modules) if id(module) in paths)
    return f"{type(modules[0]).__name__}.{path}".rstrip(".")


def _updated_layer(loop: TrainingLoop, frames: list[FrameType]) -> str:
    """The layer of the weight that one of torch's optimizers had reached."""
    own = [each for each in frames if each.f_globals.get("__name__", "").startswith("torch.optim.")]
    variables = own[-1].f_locals if own and own[-1] is frames[-1] else {}
    weight = variables.get("param", variables.get("p"))
    for parameter in loop.models.parameters if weight is not None else ():
        if parameter.get() is weight:
            return parameter.path.rpartition(".")[0] or parameter.module_type
    return ""


def _inputs_of(loop: TrainingLoop, calls: list[dict[str, Any]]) -> dict[str, Tensor]:
    """The arguments of the model that raised. Its keyword arguments have reached no hook."""
    for call in calls:
        layer: Layer | None = loop.models.layer(call["self"])
        if layer and isinstance(call.get("args"), tuple) and isinstance(call.get("kwargs"), dict):
            return dict(named_inputs(layer.path, dict(enumerate(call["args"])) | call["kwargs"]))
    return {}


# The sample


def _out_of_range(
    error: BaseException, ended: list[FrameType], inputs: dict[str, Tensor]
) -> _OutOfRange | None:
    text = chain.text_of(error)
    if not _OUT_OF_RANGE.search(text) or chain.TRACEBACK in text:
        return None
    functions = [each for each in ended if each.f_globals.get("__name__") == "torch.nn.functional"]
    if functions:
        return _in_arguments(error, functions[-1], inputs)
    return _on_failed_line(error, text)


def _in_arguments(
    error: BaseException, frame: FrameType, inputs: dict[str, Tensor]
) -> _OutOfRange | None:
    """Search the arguments of a loss or an embedding in `torch.nn.functional`."""
    function, given = frame.f_code.co_name, frame.f_locals
    is_loss = function in ("cross_entropy", "nll_loss")
    if is_loss:
        name, tensor = "target", given["target"]
        limit = given["input"].shape[min(given["input"].dim() - 1, 1)]
    elif function in ("embedding", "embedding_bag"):
        tensor, limit = given["input"], given["weight"].shape[0]
        name = next((name for name, each in inputs.items() if each is tensor), "input")
    else:
        return None
    for values in [tensor] if _is_searchable(tensor) else _host_copies(error, tensor):
        is_bad = (values < 0) | (values >= limit)
        if is_loss:
            is_bad &= values != given["ignore_index"]
        if is_bad.any():
            return _OutOfRange(name, values, is_bad, int(limit), may_be_flattened=is_loss)
    return None


def _host_copies(error: BaseException, tensor: Tensor) -> list[Tensor]:
    """The tensor that a GPU's was copied from, if the script holds just one that it could be."""
    found = {
        id(each): each
        for frame in chain.frames_of(error)
        for _, each in _indices_among(dict(frame.f_locals))
        if each.numel() == tensor.numel()
    }
    return [each.reshape(tensor.shape) for each in found.values()] if len(found) == 1 else []


def _on_failed_line(error: BaseException, text: str) -> _OutOfRange | None:
    """Search the variables that the failed line names: `gather` and `one_hot` have no frame."""
    *_, (frame, number) = traceback.walk_tb(error.__traceback__)
    words = set(re.findall(r"\w+", linecache.getline(frame.f_code.co_filename, number)))
    variables = {name: each for name, each in frame.f_locals.items() if name in words}
    named = [
        (name, tensor)
        for name, tensor in _indices_among(variables)
        if words.issuperset(name.split(":"))
    ]
    if quoted := _QUOTED_INDEX.search(text):
        value, limit = map(int, quoted.groups())
        found = [_OutOfRange(name, each, each == value, limit) for name, each in named]
    elif "Class values" in text:
        extreme = torch.min if "non-negative" in text else torch.max
        found = [_OutOfRange(name, each, each == extreme(each), None) for name, each in named]
    else:
        return None
    found = [each for each in found if each.is_bad.any()]
    return found[0] if len(found) == 1 else None


def _indices_among(variables: dict[str, Any]) -> Iterator[tuple[str, Tensor]]:
    for name, value in variables.items():
        if name[:2] != "__" and type(value) in (Tensor, dict, list, tuple):
            yield from (each for each in leaves(value, name) if _is_searchable(each[1]))


def _is_searchable(tensor: Tensor) -> bool:
    is_plain = type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_nested
    is_on_host = is_plain and tensor.is_cpu and tensor.dtype in _INDICES
    return is_on_host and 0 < tensor.numel() <= MAX_SEARCHED


def _locate(found: _OutOfRange, first_input: Sequence[int], items: list[int]) -> BadSample:
    """Name the first bad value's sample. `items` has the batch's indices in the dataset."""
    tensor = torch.atleast_1d(found.tensor)
    at = int(found.is_bad.reshape(-1).byte().argmax())
    result = BadSample(tensor=found.name.replace(":", "/"), value=int(tensor.reshape(-1)[at]))
    if found.limit is not None:
        result["limit"] = found.limit
    rows, row = len(tensor), at // tensor[0].numel()
    samples = first_input[0] if first_input else rows
    sample: int | None = row if rows == samples else None
    if samples != len(items) > 1 and list(first_input[1:2]) == [len(items)]:  # time comes first
        samples = len(items)
        sample = at % samples if tensor.shape[-1] % samples == 0 else None
    elif sample is None and found.may_be_flattened:
        sample = sample_of(row, rows, samples)
    if sample is not None:
        result["sample"] = sample
        if len(items) in (1, samples):  # a dataset's one item may be a whole batch
            result["item"] = items[sample % len(items)]
    return result
