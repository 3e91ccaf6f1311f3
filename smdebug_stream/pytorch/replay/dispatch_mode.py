"""A dispatch mode that follows non-finite values through a replay, and keeps that harmless.

An *origin* is an operator that makes a NaN from no NaN, or an infinity from finite values. A tensor
that is not finite inherits the earliest origin among its inputs. An infinity that the script asked
for, as in a mask, has no origin, so the softmax that turns it into a NaN is the one named.

The replay runs no collective, stops at a deadline, writes only to memory that it has made, and
draws from copies of the script's generators.
"""

from __future__ import annotations

import math
import os
import sys
import time
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch.autograd.function import BackwardCFunction
from torch.nn import Module
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from ... import PACKAGE_FOLDER
from ..tensors.dtypes import KNOWN

MAX_SAMPLES = 100
NOT_THE_SCRIPTS = os.path.dirname(torch.__file__) + os.sep, PACKAGE_FOLDER
"""The folders whose lines are never named."""
_COLLECTIVES = ("c10d", "_c10d_functional", "_c10d_functional_autograd", "c10d_functional")
FINITE, INFINITE, NAN = range(3)


class ReplayAborted(BaseException):
    """Ends a replay early. Its text completes the sentence "the replay …".

    It is a `BaseException`, so that no `except Exception` in the model can swallow it.
    """


class LayerCall(NamedTuple):
    """One call of a layer during a replay, with its arguments."""

    path: str
    layer: Module
    args: tuple[Any, ...]
    keywords: dict[str, Any]


class OperatorSite(NamedTuple):
    """Where an operator ran in the forward pass: its source line, and the layer that called it."""

    operator: str
    file: str
    line: int
    call: LayerCall | None
    """The call of the innermost layer."""


class NonFiniteOrigin(NamedTuple):
    """The operator that first made a NaN or an infinity, and the samples that it affected."""

    number: int
    place: OperatorSite
    is_backward: bool
    samples: list[int]
    operands: list[float]
    """What an element-wise operator got, where its result first is not finite."""


class NonFiniteMode(TorchDispatchMode):
    """Checks the result of every operator, and tracks where each non-finite value came from."""

    def __init__(self, batch: int, deadline: float, caller: tuple[str, int]) -> None:
        """`caller` is the script's line that called the model. It stands for torch's own layers."""
        super().__init__()
        self.calls: list[LayerCall] = []
        """The layers that are running, outermost first."""
        self.operators = 0
        self.has_drawn = False
        """Whether any operator has drawn random numbers."""
        self.outermost: FrameType | None = None
        self._batch = batch
        self._deadline = deadline
        self._caller = caller
        self._origins: dict[int, NonFiniteOrigin] = {}
        """The origin of each non-finite storage, by its address."""
        self._own: set[int] = set()
        """The addresses of the storages that the replay may write to."""
        self._places: dict[int, OperatorSite] = {}
        """Where each operator ran, by the number of its autograd node."""

    def adopt(self, tensor: torch.Tensor) -> None:
        """Allow the replay to write to this tensor."""
        self._own.add(_storage(tensor))

    def origin_of(self, value: Any) -> NonFiniteOrigin | None:
        """The earliest origin among the non-finite tensors in `value`."""
        marked = [each for each in _floats(value) if _storage(each) in self._origins]
        origins = [self._origins[_storage(each)] for each in marked if state_of(each) != FINITE]
        return min(origins, key=lambda origin: origin.number, default=None)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace in _COLLECTIVES:
            raise ReplayAborted("stopped at a collective")
        if time.monotonic() > self._deadline:
            raise ReplayAborted("ran out of time")
        self.operators += 1
        self.has_drawn |= torch.Tag.nondeterministic_seeded in func.tags
        args, kwargs = tree_map_only(torch.Generator, _copy_of, (args, kwargs or {}))
        if torch.is_grad_enabled() or self._places:
            self._note_place(func)
        if func.is_view:
            return func(*args, **kwargs)
        written = _written_by(func, args, kwargs)
        if any(each.numel() and _storage(each) not in self._own for each in written):
            return written[0] if func._schema.returns else None
        given = args, {key: value for key, value in kwargs.items() if key != "out"}
        before = self._look_at(given) if written else None
        result = func(*args, **kwargs)
        self._follow(func, given, result if result is not None else written, before)
        return result

    def _look_at(self, given: Any) -> tuple[NonFiniteOrigin | None, int]:
        """The origin that the inputs pass on, and the worst state among them."""
        numbers = [each for each in tree_leaves(given) if isinstance(each, float)]
        states = [NAN if math.isnan(each) else int(math.isinf(each)) for each in numbers]
        return self.origin_of(given), max([*states, *map(state_of, _floats(given))], default=FINITE)

    def _follow(
        self, func: Any, given: Any, result: Any, before: tuple[NonFiniteOrigin | None, int] | None
    ) -> None:
        is_in_place = before is not None
        foreign = {_storage(each) for each in _tensors(given)} - self._own
        self._own.update({_storage(each) for each in _tensors(result)} - foreign)
        is_blank = "empty" in func.__name__
        for tensor in _floats(result):
            state = FINITE if is_blank else state_of(tensor)
            origin = None
            if state != FINITE:
                origin, worst = before = before or self._look_at(given)
                if origin is None and state > worst:
                    origin = self._new_origin(func, () if is_in_place else given[0], tensor)
            if origin:
                self._origins[_storage(tensor)] = origin
            elif not is_in_place:
                self._origins.pop(_storage(tensor), None)

    def _new_origin(self, func: Any, args: Any, result: torch.Tensor) -> NonFiniteOrigin:
        node = torch._C._current_autograd_node()
        is_bad = result.isnan() if result.isnan().any() else result.isinf()
        samples = bad_samples(is_bad, self._batch)
        if node is None or torch.is_grad_enabled():  # the second: a checkpoint's second run
            operands = _operands(func, args, is_bad)
            return NonFiniteOrigin(self.operators, self._place(func), False, samples, operands)
        place = self._places.get(
            node._sequence_nr(), OperatorSite(node.name(), *self._caller, None)
        )
        if isinstance(node, BackwardCFunction):  # the script's own autograd function
            place = place._replace(operator=node.name().removesuffix("Backward"))
        return NonFiniteOrigin(self.operators, place, True, samples, [])

    def _note_place(self, func: Any) -> None:
        """Remember where this operator ran, under the autograd node that was just made for it."""
        latest = torch.autograd._get_sequence_nr() - 1
        if latest not in self._places:
            self._places[latest] = self._place(func)

    def _place(self, func: Any) -> OperatorSite:
        operator = func.overloadpacket.__name__.strip("_")
        call = self.calls[-1] if self.calls else None
        return OperatorSite(operator, *(scripts_line(self.outermost) or self._caller), call)


def scripts_line(outermost: FrameType | None = None) -> tuple[str, int] | None:
    """The file and line of the innermost frame outside torch and this package."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame is not outermost:
        file = frame.f_code.co_filename
        if not file.startswith(NOT_THE_SCRIPTS):
            return file, frame.f_lineno
        frame = frame.f_back
    return None


def state_of(tensor: torch.Tensor) -> int:
    if tensor.isfinite().all():
        return FINITE
    return NAN if tensor.isnan().any() else INFINITE


def _tensors(value: Any) -> list[torch.Tensor]:
    found = (each for each in tree_leaves(value) if isinstance(each, torch.Tensor))
    return [each for each in found if each.layout == torch.strided]


def _floats(value: Any) -> list[torch.Tensor]:
    known = (each for each in _tensors(value) if each.dtype in KNOWN)
    return [each for each in known if each.is_floating_point() and each.itemsize > 1]


def _storage(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _copy_of(generator: torch.Generator) -> torch.Generator:
    return generator.clone_state()


def _written_by(func: Any, args: Any, kwargs: dict[str, Any]) -> list[torch.Tensor]:
    if not func._schema.is_mutable:
        return []
    parameters = func._schema.arguments
    given = dict(zip((each.name for each in parameters), args, strict=False)) | kwargs
    names = [each.name for each in parameters if each.alias_info and each.alias_info.is_write]
    return _tensors([given.get(name) for name in names])


def bad_samples(is_bad: torch.Tensor, batch: int) -> list[int]:
    """The indices of the samples that have a bad value.

    The batch is the first dimension, or is folded into it, or is the second if that has its size.
    """
    sizes = list(is_bad.shape)
    if not batch or not sizes:
        return []
    if sizes[0] != batch and batch in sizes[1:2]:
        is_bad = is_bad.transpose(0, 1)
    elif sizes[0] % batch:
        return []
    return is_bad.reshape(batch, -1).any(1).nonzero().flatten()[:MAX_SAMPLES].tolist()


def _operands(func: Any, args: Any, is_bad: torch.Tensor) -> list[float]:
    if torch.Tag.pointwise not in func.tags:
        return []
    first = int(is_bad.flatten().to(torch.uint8).argmax())
    values = []
    for each in args:
        if isinstance(each, torch.Tensor) and each.dtype in KNOWN:
            values.append(float(each.broadcast_to(is_bad.shape).flatten()[first]))
        elif isinstance(each, int | float):
            values.append(float(each))
    return values
