"""Runs a module's call again, on a stand-in, and says where its non-finite values were born."""

from __future__ import annotations

import contextlib
import functools
import random
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn import Module
from torch.utils._pytree import tree_map_only

from .. import guard
from ..tensors.dtypes import KNOWN, is_finite
from ..tensors.reader import leaves
from .dispatch_mode import Birth, GivenUp, LayerCall, NonFiniteMode
from .model_copy import ModelCopy, can_stand_in_for
from .side_effects import without_side_effects

LONGEST_SECONDS = 10.0
"""The other ranks wait meanwhile, and 30 s would be a hang."""


class Conditions(NamedTuple):
    """What a call's numbers depend on, apart from its arguments."""

    gpu: int | None
    autocast: torch.dtype | None
    random_states: tuple[torch.Tensor, ...]
    """The host's, and the GPU's. Empty if they were not taken as the call began."""

    @classmethod
    def now(cls, gpu: int | None, with_random_states: bool) -> Conditions:
        device = "cpu" if gpu is None else "cuda"
        autocast = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
        return cls(gpu, autocast, _random_states(gpu) if with_random_states else ())


@dataclass(slots=True, kw_only=True)
class ModuleCall:
    module: Callable[[], Module | None]
    path: str
    args: tuple[Any, ...]
    keywords: dict[str, Any] = field(default_factory=dict)
    conditions: Conditions
    caller: tuple[str, int]
    batch: int
    first_sample: int
    """The row of the rank's batch at which its micro-batch begins."""
    came_out_finite: bool | None = None


class Outcome(NamedTuple):
    birth: Birth | None = None
    is_clean: bool = False
    """Whether it ran to its end, and all came out finite."""
    has_drawn: bool = False
    is_altered: bool = False
    problem: str = ""
    """It completes "the replay …"."""


def replay(call: ModuleCall, backward: bool, deadline: float) -> Outcome:
    module = call.module()
    if module is None or not can_stand_in_for(module):
        return Outcome(problem="needs weights that this rank doesn't have whole")
    watching = NonFiniteMode(call.batch, deadline, call.caller)
    watching.outermost = sys._getframe()
    try:
        with _unnoticed(call.conditions), torch.set_grad_enabled(backward):
            stand_in = ModelCopy(module, call.path)
            results = without_side_effects(lambda: _run(stand_in, call, watching, backward))
            birth = watching.birth_in(results)
            is_clean = all(map(is_finite, results))
    except GivenUp as reason:
        return Outcome(problem=str(reason))
    except Exception as error:  # its text may quote the data
        return Outcome(problem=f"failed with {type(error).__name__}")
    finally:
        watching.outermost = None
    if not watching.operators:
        return Outcome(problem="could not watch the operators")
    return Outcome(birth, is_clean, watching.has_drawn, stand_in.is_altered)


def deadline_from_now() -> float:
    return time.monotonic() + LONGEST_SECONDS


def _run(
    stand_in: ModelCopy, call: ModuleCall, watching: NonFiniteMode, backward: bool
) -> list[torch.Tensor]:
    """Returns the outputs, or with `backward` the gradients."""
    sources = list(stand_in.trained)

    def own_copy(tensor: torch.Tensor) -> torch.Tensor:
        source = tensor.data.requires_grad_(backward and tensor.requires_grad)
        sources.extend([source] * source.requires_grad)
        watching.adopt(copy := source.clone())
        return copy

    args, keywords = tree_map_only(torch.Tensor, own_copy, (call.args, call.keywords))
    for path, layer in stand_in.layers:
        layer.register_forward_pre_hook(functools.partial(_enter, watching, path), with_kwargs=True)
        layer.register_forward_hook(functools.partial(_leave, watching), always_call=True)
        for buffer in filter(torch.is_tensor, layer._buffers.values()):
            watching.adopt(buffer)  # type: ignore[arg-type]
    gpu, autocast, _ = call.conditions
    device = "cpu" if gpu is None else "cuda"
    with torch.autocast(device, autocast, autocast is not None, cache_enabled=False), watching:
        output = stand_in.model(*args, **keywords)
    outputs = [tensor for _, tensor in leaves(output) if tensor.is_floating_point()]
    if not backward:
        return outputs
    outputs = [each for each in outputs if each.requires_grad and each.dtype in KNOWN]
    outputs = [each for each in outputs if not each.dim()] or outputs  # a loss, if it gives one
    # The true gradients of the outputs are gone. Equal ones would cancel in a softmax or a norm.
    dice = torch.Generator().manual_seed(0)
    arriving = [(0.5 + torch.rand(each.shape, generator=dice)) / each.numel() for each in outputs]
    arriving = [own.to(each) for own, each in zip(arriving, outputs, strict=True)]
    on_this_thread = torch.autograd.set_multithreading_enabled(False)
    with on_this_thread, torch.autocast(device, enabled=False), watching:
        gradients = torch.autograd.grad(outputs, sources, arriving, allow_unused=True)
    return [each for each in gradients if each is not None and not each.is_sparse]


def _enter(watching: NonFiniteMode, path: str, layer: Module, args: Any, keywords: Any) -> None:
    watching.calls.append(LayerCall(path, layer, args, keywords))


def _leave(watching: NonFiniteMode, *_: Any) -> None:
    watching.calls.pop()


def _random_states(gpu: int | None) -> tuple[torch.Tensor, ...]:
    of_host = torch.default_generator.get_state()
    return (of_host,) if gpu is None else (of_host, torch.cuda.get_rng_state(gpu))


def _set_random_states(gpu: int | None, states: tuple[torch.Tensor, ...]) -> None:
    for state in states[:1]:
        torch.default_generator.set_state(state)
    for state in states[1:]:
        torch.cuda.set_rng_state(state, gpu or 0)


@contextlib.contextmanager
def _unnoticed(conditions: Conditions) -> Iterator[None]:
    """Inside it, the random numbers are the call's. Afterwards they go on as if nothing had run."""
    of_python, of_numpy = random.getstate(), np.random.get_state()
    of_torch = _random_states(conditions.gpu)
    try:
        _set_random_states(conditions.gpu, conditions.random_states)
        with guard.muted(), warnings.catch_warnings(), torch.compiler.set_stance("force_eager"):
            warnings.simplefilter("ignore")
            yield
    finally:
        _set_random_states(conditions.gpu, of_torch)
        random.setstate(of_python)
        np.random.set_state(of_numpy)
