"""Installs the process-wide PyTorch hooks, and names the handler that each one calls.

Global hooks are used where torch has them, and patched functions where it doesn't. Nothing is put
on a module, so a model pickles and copies as it always did. Hooks on single tensors are registered
in `record/parameters.py` and `record/activations.py`.

The hooks are installed once and never removed, but a process may make several recordings. So each
hook looks up its handler, as it is called, in the `Handlers` of the current one.
"""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils.hooks import RemovableHandle

from ..rank import patching
from . import guard, skipping
from .backward_pass import BackwardPass
from .compile import inductor
from .compile.outputs import CompiledOutputs
from .compiler import not_compiled
from .forward_pass import ForwardPass
from .loop import Loop
from .parallel import RESOLVERS
from .record.gradients import Gradients
from .record.loaders import Loaders
from .steps import Steps
from .tensors import streams
from .update import Update


@dataclass(frozen=True, slots=True)
class Handlers:
    """The parts of one recording that hooks call.

    Its methods stand for the handlers that end a step. Each has a fallback for errors, since a step
    that never ended would look like a hang.
    """

    loop: Loop
    forward: ForwardPass
    compiled: CompiledOutputs
    backward: BackwardPass
    gradients: Gradients
    update: Update
    steps: Steps
    loaders: Loaders

    def on_backward_end(self, /, *_: Any, **__: Any) -> None:
        try:
            self.backward.on_backward_end()
        except Exception:
            self.backward.end_after_error()
            raise

    def on_optimizer_end(self, optimizer: Optimizer, *_: Any) -> None:
        try:
            self.update.on_optimizer_end(optimizer)
        except Exception:
            self.update.end_after_error(optimizer)
            raise

    def on_engine_step_end(self, engine: Any, /, *_: Any, **__: Any) -> None:
        try:
            self.update.on_engine_step_end(engine)
        except Exception:
            self.update.end_after_error(engine)
            raise


Lookup = Callable[[Handlers], guard.Handler]
"""Picks a hook's handler, as in `lambda h: h.backward.on_scale`."""

_current: Handlers | None = None


def connect(handlers: Handlers) -> None:
    """Send all hooks to these handlers, in place of an earlier recording's."""
    global _current
    _current = handlers
    _install()


@functools.cache
def _install() -> None:
    warnings.filterwarnings(
        "ignore", r"Using `torch.compile\(module\)` when there are global hooks"
    )
    module_hooks = [
        register_module_forward_pre_hook(_before_module),
        register_module_forward_hook(_after_module, with_kwargs=True, always_call=True),
    ]
    register_optimizer_step_pre_hook(_optimizer_hook(lambda h: h.update.on_optimizer))
    register_optimizer_step_post_hook(_optimizer_hook(lambda h: h.on_optimizer_end))
    inductor.install(_hook(lambda h: h.compiled.on_tap))
    patching.apply("torch.export", functools.partial(_without_hooks, module_hooks))
    for name, wrap in WRAPPERS.items():
        with guard.error_guard(f"wrapping {name}"):
            patching.apply(name, wrap)


def hook_optimizer_class(optimizer: Optimizer) -> None:
    """Wrap `synchronize` of a Horovod optimizer, whose class is made at run time."""
    if any(resolver.exchanges_in_step(optimizer) for resolver in RESOLVERS):
        wrap = _waiting(after=lambda h: h.gradients.read_final)
        with guard.error_guard("wrapping Horovod's optimizer"):
            patching.apply_to(type(optimizer), "torch.horovod_synchronize", wrap)


# These two run for every module of the process, so they skip all that they can.


@not_compiled
def _before_module(*arguments: Any) -> None:
    if not torch.compiler.is_compiling() and _current:
        if id(arguments[0]) not in _current.loop.untracked:
            guard.run(_current.forward.on_call, arguments)


@not_compiled
def _after_module(*arguments: Any) -> None:
    if not torch.compiler.is_compiling() and _current:
        if id(arguments[0]) not in _current.loop.unsampled:
            guard.run(_current.forward.on_return, arguments)


def _hook(lookup: Lookup) -> Callable[..., None]:
    not_compiled(lookup)

    @not_compiled
    def smdebug_stream_hook(*arguments: Any) -> None:
        if not torch.compiler.is_compiling() and _current:
            guard.run(lookup(_current), arguments)

    return smdebug_stream_hook


def _optimizer_hook(lookup: Lookup) -> Callable[..., Any]:
    """Like `_hook`, for an optimizer's step.

    Under `--skip-non-finite` it breaks torch.compile's graph, so that the handler also runs for a
    compiled optimizer. The handler then gets `args` as a list, which it may change.
    """
    hook = _hook(lookup)

    @torch.compiler.disable
    def uncompiled(optimizer: Optimizer, args: Any, keywords: Any) -> Any:
        if skipping.protected and streams.HAS_CUDA and streams.is_capturing():
            skipping.protected.cannot_skip("an optimizer inside a CUDA graph")
        arguments = list(args)
        hook(optimizer, arguments, keywords)
        return tuple(arguments), keywords

    @not_compiled
    def smdebug_stream_hook(*arguments: Any) -> Any:
        return hook(*arguments) if skipping.protected is None else uncompiled(*arguments)

    return smdebug_stream_hook


def _around(
    before: Lookup | None = None, always: Lookup | None = None, after: Lookup | None = None
) -> patching.Wrap:
    """Make a wrapper that calls handlers around a function, with that function's arguments.

    `always` is called however the function ends, and `after` only if it has returned.
    """
    for lookup in filter(None, (before, always, after)):
        not_compiled(lookup)

    def wrap(original: patching.Function) -> patching.Function:
        @not_compiled
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            _call(before, args, kwargs)
            try:
                result = original(*args, **kwargs)
            finally:
                _call(always, args, kwargs)
            _call(after, args, kwargs)
            return result

        return wrapper

    return wrap


def _with_result(lookup: Lookup) -> patching.Wrap:
    """Like `_around(after=lookup)`. The handler gets the function's result first."""
    not_compiled(lookup)

    def wrap(original: patching.Function) -> patching.Function:
        @not_compiled
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            _call(lookup, (result, *args), kwargs)
            return result

        return wrapper

    return wrap


def _waiting(after: Lookup | None = None) -> patching.Wrap:
    """Make a wrapper for a function in which this rank waits for the others."""
    return _around(lambda h: h.backward.on_wait, lambda h: h.backward.on_wait_end, after)


@not_compiled
def _call(lookup: Lookup | None, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
    if not torch.compiler.is_compiling() and lookup and _current:
        guard.run(lookup(_current), arguments, keywords)


WRAPPERS: dict[str, patching.Wrap] = {
    "torch.add_param_group": _around(after=lambda h: h.update.on_optimizer_grew),
    "torch.backward": _around(
        before=lambda h: h.backward.on_backward, always=lambda h: h.on_backward_end
    ),
    "torch.scale": _around(after=lambda h: h.backward.on_scale),
    "torch.unscale": _around(before=lambda h: h.gradients.read_final),
    "torch.scaler_step": _around(
        before=lambda h: h.update.on_scaler_step, after=lambda h: h.update.on_scaler_step_end
    ),
    "torch.graph_replay": _around(after=lambda h: h.steps.on_graph_replay),
    "torch.loader_indices": _with_result(lambda h: h.loaders.on_indices),
    "torch.loader_batch": _around(after=lambda h: h.loaders.on_batch),
    # Distributed training
    "torch.ddp_join": _around(after=lambda h: h.update.on_joined_step),
    "torch.fsdp_wait": _waiting(),
    "torch.fsdp_reduce": _waiting(after=lambda h: h.gradients.on_changed),
    "torch.collective_wait": _waiting(),
    "torch.pipeline_wait": _waiting(),
    "torch.pipeline_stage": _around(before=lambda h: h.forward.on_stage),
    "deepspeed.backward": _around(before=lambda h: h.backward.on_engine_backward),
    "deepspeed.step": _around(
        before=lambda h: h.update.on_engine_step, after=lambda h: h.on_engine_step_end
    ),
    "deepspeed.wait": _waiting(),
}
"""The wrapper for each row of `rank/patching/table.py`, which lists the functions to wrap."""


def _without_hooks(
    handles: list[RemovableHandle], original: patching.Function
) -> patching.Function:
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        with contextlib.ExitStack() as stack:
            for handle in handles:
                stack.enter_context(_temporarily_removed(handle))
            return original(*args, **kwargs)

    return wrapper


@contextlib.contextmanager
def _temporarily_removed(handle: RemovableHandle) -> Iterator[None]:
    """Take a hook off for a while. It returns to its old place among the script's own hooks."""
    hooks = handle.hooks_dict_ref()
    if hooks is None or handle.id not in hooks:
        yield
        return
    order = list(hooks)
    later = order[order.index(handle.id) + 1 :]
    function = hooks.pop(handle.id)
    try:
        yield
    finally:
        hooks[handle.id] = function
        for key in later:
            if key in hooks:
                hooks.move_to_end(key)
