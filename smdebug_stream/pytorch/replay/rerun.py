"""Runs a module's call again on a copy of it, to find where its non-finite values came from."""

from __future__ import annotations

import contextlib
import copy
import functools
import random
import sys
import time
import warnings
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn import Module
from torch.utils._pytree import tree_map_only

from .. import guard
from ..model import wrappers
from ..tensors import streams
from ..tensors.dtypes import KNOWN, PLAIN, is_finite
from ..tensors.reader import leaves
from .dispatch_mode import LayerCall, NonFiniteMode, NonFiniteOrigin, ReplayAborted
from .side_effects import without_side_effects

MAX_SECONDS = 10.0
"""The time limit of a replay. The other ranks wait meanwhile, and 30 s would be a hang."""
_BOUND_TO_THE_MODEL = ("forward", "_compiled_call_impl")
_CONTAINERS = (list, dict, set, deque)
MAX_COPIED_DEPTH = 3
"""How deep a module's containers are copied, so that what a replay adds to them is dropped."""
_EXCHANGES_UNSEEN = ("horovod.", "smdistributed.")
"""Libraries whose layers reach other ranks without going through torch's dispatcher."""


class CallContext(NamedTuple):
    """The device, autocast dtype and random state of a call, which its replay must reproduce."""

    gpu: int | None
    autocast: torch.dtype | None
    random_states: tuple[torch.Tensor, ...]
    """The host's, and the GPU's. Empty if they were not taken as the call began."""

    @classmethod
    def now(cls, gpu: int | None, with_random_states: bool) -> CallContext:
        device = "cpu" if gpu is None else streams.GPU
        autocast = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
        return cls(gpu, autocast, _random_states(gpu) if with_random_states else ())


@dataclass(slots=True, kw_only=True)
class ModuleCall:
    """A call of a module in the current step, kept so that it can be replayed."""

    module: Callable[[], Module | None]
    path: str
    args: tuple[Any, ...]
    keywords: dict[str, Any] = field(default_factory=dict)
    context: CallContext
    caller: tuple[str, int]
    batch: int
    first_sample: int
    """The row of the rank's batch at which its micro-batch begins."""
    output_slots: range = range(0)
    """The block's slots for its output, if that is recorded."""
    nodes: range = range(0)
    """The sequence numbers of the autograd nodes that it made."""
    came_out_finite: bool | None = None


class ReplayResult(NamedTuple):
    """The result of a replay: the origin that it found, or why it found none."""

    origin: NonFiniteOrigin | None = None
    is_clean: bool = False
    """Whether it ran to its end, and all came out finite."""
    has_drawn: bool = False
    is_altered: bool = False
    problem: str = ""
    """It completes "the replay …"."""


def replay(call: ModuleCall, backward: bool, deadline: float) -> ReplayResult:
    """Run the call again without side effects, and with `backward` a backward pass too."""
    module = call.module()
    if module is None or not _can_copy(module):
        return ReplayResult(problem="needs weights that this rank doesn't have whole")
    mode = NonFiniteMode(call.batch, deadline, call.caller)
    mode.outermost = sys._getframe()
    try:
        with _isolated(call.context), torch.set_grad_enabled(backward):
            model_copy = ReplayModel(module, call.path)
            results = without_side_effects(lambda: _run(model_copy, call, mode, backward))
            origin = mode.origin_of(results)
            is_clean = all(map(is_finite, results))
    except ReplayAborted as reason:
        return ReplayResult(problem=str(reason))
    except Exception as error:  # its text may quote the data
        return ReplayResult(problem=f"failed with {type(error).__name__}")
    finally:
        mode.outermost = None
    if not mode.operators:
        return ReplayResult(problem="could not watch the operators")
    return ReplayResult(origin, is_clean, mode.has_drawn, model_copy.is_altered)


def deadline_from_now() -> float:
    return time.monotonic() + MAX_SECONDS


def _can_copy(module: Module) -> bool:
    """Whether the module can be replayed here: all its weights are unsharded on this rank now."""
    for _, layer in _layers(module, "", set()):
        if type(layer).__module__.startswith(_EXCHANGES_UNSEEN):
            return False
        if isinstance(layer, torch.jit.ScriptModule):
            return False
        for tensor in _own_parameters(layer).values():
            is_whole = tensor is None or (type(tensor) in PLAIN and _has_cells(tensor))
            if not is_whole:
                return False
    return True


class ReplayModel:
    """A copy of a model that can be run without changing the original.

    It shares the weights' memory, but not their gradients or versions. It has its own buffers,
    lists and counters, and no hook, wrapper or compiled code.
    """

    def __init__(self, module: Module, path: str) -> None:
        layers = list(_layers(module, path, set()))
        self._copies = {id(layer): object.__new__(type(layer)) for _, layer in layers}
        self._tensors: dict[int, torch.Tensor] = {}
        self.is_altered = any(map(_has_additions, module.modules()))
        """Whether the model runs code that the copy doesn't."""
        for _, layer in layers:
            self._fill(self._copies[id(layer)], layer)
        self.model = self._copies[id(wrappers.core(module))]
        self.layers = [(own_path, self._copies[id(layer)]) for own_path, layer in layers]
        self.trained = [each for each in self._tensors.values() if each.requires_grad]

    def _fill(self, own: Module, layer: Module) -> None:
        state = vars(own)
        for name, value in vars(layer).items():
            if _holds_hooks(name):
                state[name] = OrderedDict()
            elif name == "_parameters":
                state[name] = {
                    key: self._like(each) for key, each in _own_parameters(layer).items()
                }
            elif name == "_buffers":
                state[name] = {key: _cloned(each) for key, each in value.items()}
            elif name not in _BOUND_TO_THE_MODEL:
                state[name] = self._like(value)

    def _like(self, value: Any, depth: int = MAX_COPIED_DEPTH) -> Any:
        if isinstance(value, Module):
            return self._copies.get(id(wrappers.core(value)), value)
        if isinstance(value, torch.Tensor) and type(value) in PLAIN:
            if id(value) not in self._tensors:
                self._tensors[id(value)] = value.data.requires_grad_(value.requires_grad)
            return self._tensors[id(value)]
        if not depth:
            return value
        if type(value) in (list, tuple):
            return type(value)(self._like(each, depth - 1) for each in value)
        if type(value) in (dict, OrderedDict, defaultdict):
            own = copy.copy(value)
            own.update((key, self._like(each, depth - 1)) for key, each in value.items())
            return own
        return copy.copy(value) if isinstance(value, _CONTAINERS) else value


def _layers(module: Module, path: str, seen: set[int]) -> Iterator[tuple[str, Module]]:
    core = wrappers.core(module)
    if id(core) not in seen:
        seen.add(id(core))
        yield path, core
        for name, child in wrappers.children(core):
            yield from _layers(child, f"{path}.{name}".strip("."), seen)


def _has_additions(layer: Module) -> bool:
    own = vars(layer)
    is_patched = any(own.get(name) for name in _BOUND_TO_THE_MODEL)
    return is_patched or any(own[name] for name in own if _holds_hooks(name))


def _holds_hooks(name: str) -> bool:
    return name.startswith(("_forward_", "_backward_")) and "hooks" in name


def _own_parameters(layer: Module) -> dict[str, Any]:
    """Under ZeRO 3, `_parameters[name]` would gather one from all ranks."""
    return dict(dict.items(layer._parameters))


def _has_cells(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and tensor.untyped_storage().nbytes() > 0


def _cloned(buffer: torch.Tensor | None) -> torch.Tensor | None:
    return None if buffer is None else buffer.detach().clone()


def _run(
    model_copy: ReplayModel, call: ModuleCall, mode: NonFiniteMode, backward: bool
) -> list[torch.Tensor]:
    """Call the copy under `mode`. Returns the outputs, or with `backward` the gradients."""
    sources = list(model_copy.trained)

    def own_copy(tensor: torch.Tensor) -> torch.Tensor:
        source = tensor.data.requires_grad_(backward and tensor.requires_grad)
        sources.extend([source] * source.requires_grad)
        mode.adopt(copy := source.clone())
        return copy

    args, keywords = tree_map_only(torch.Tensor, own_copy, (call.args, call.keywords))
    for path, layer in model_copy.layers:
        layer.register_forward_pre_hook(functools.partial(_enter, mode, path), with_kwargs=True)
        layer.register_forward_hook(functools.partial(_leave, mode), always_call=True)
        for buffer in filter(torch.is_tensor, layer._buffers.values()):
            mode.adopt(buffer)  # type: ignore[arg-type]
    gpu, autocast, _ = call.context
    device = "cpu" if gpu is None else streams.GPU
    with torch.autocast(device, autocast, autocast is not None, cache_enabled=False), mode:
        output = model_copy.model(*args, **keywords)
    outputs = [tensor for _, tensor in leaves(output) if tensor.is_floating_point()]
    if not backward:
        return outputs
    outputs = [each for each in outputs if each.requires_grad and each.dtype in KNOWN]
    outputs = [each for each in outputs if not each.dim()] or outputs  # a loss, if it gives one
    # The true gradients of the outputs are gone. Equal ones would cancel in a softmax or a norm.
    generator = torch.Generator().manual_seed(0)
    arriving = [
        (0.5 + torch.rand(each.shape, generator=generator)) / each.numel() for each in outputs
    ]
    arriving = [own.to(each) for own, each in zip(arriving, outputs, strict=True)]
    on_this_thread = torch.autograd.set_multithreading_enabled(False)
    with on_this_thread, torch.autocast(device, enabled=False), mode:
        gradients = torch.autograd.grad(outputs, sources, arriving, allow_unused=True)
    return [each for each in gradients if each is not None and not each.is_sparse]


def _enter(mode: NonFiniteMode, path: str, layer: Module, args: Any, keywords: Any) -> None:
    mode.calls.append(LayerCall(path, layer, args, keywords))


def _leave(mode: NonFiniteMode, *_: Any) -> None:
    mode.calls.pop()


def _random_states(gpu: int | None) -> tuple[torch.Tensor, ...]:
    of_host = torch.default_generator.get_state()
    return (of_host,) if gpu is None else (of_host, streams.cuda.get_rng_state(gpu))


def _set_random_states(gpu: int | None, states: tuple[torch.Tensor, ...]) -> None:
    for state in states[:1]:
        torch.default_generator.set_state(state)
    for state in states[1:]:
        streams.cuda.set_rng_state(state, gpu or 0)


@contextlib.contextmanager
def _isolated(context: CallContext) -> Iterator[None]:
    """Run with the call's random state and without our hooks, and then restore the job's state."""
    of_python, of_numpy = random.getstate(), np.random.get_state()
    of_torch = _random_states(context.gpu)
    try:
        _set_random_states(context.gpu, context.random_states)
        with guard.muted(), warnings.catch_warnings(), torch.compiler.set_stance("force_eager"):
            warnings.simplefilter("ignore")
            yield
    finally:
        _set_random_states(context.gpu, of_torch)
        random.setstate(of_python)
        np.random.set_state(of_numpy)
