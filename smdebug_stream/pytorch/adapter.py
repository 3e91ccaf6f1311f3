"""The PyTorch adapter: it installs process-wide hooks, and names the handler that each one calls.

Global hooks are used where torch has them, and patched functions where it doesn't. Nothing is put
on a module, so a model pickles and copies as it always did. The hooks are installed once and never
removed, but a process may make several recordings. So each hook finds its handler, as it is called,
on the current adapter. Hooks on single tensors are registered in `record/`.

The adapter's `TensorTap` offers these tensors to `compat/`, except while torch compiles:

| Role | Source | Value |
|---|---|---|
| "input", "output" | any module, as it returns | its positional arguments; its result |
| "gradient" | a parameter of a model | its local gradient |
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from ..rank import logged, patching, process
from ..rank.adapter import TensorTap
from ..rank.patching.dynamo import not_compiled
from ..rank.recorder import Recorder
from ..rank.saved_values import LoggedMetrics
from ..rank.step.block import StepBlock
from . import failure, global_hooks, guard, recheck, skipping, untrained
from .compile import inductor
from .compile.outputs import CompiledOutputs
from .forward_pass import ForwardPass
from .loop import TrainingLoop
from .model import module_registry
from .model.models import Models
from .parallel import horovod
from .record import schedule
from .record.collectives import Collectives
from .tensors import streams
from .tensors.reader import TensorReader

_current: TorchAdapter | None = None


def attach() -> None:
    """Start recording this process, if it belongs to a monitored job."""
    if recorder := process.recorder():
        recorder.adapter(TorchAdapter)


class TorchAdapter:
    """Records PyTorch for one `Recorder`. Hooks call its `forward`, `compiled` and `loop`."""

    framework = "torch"

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self.tap = TensorTap()
        self.models = Models(recorder, _hook_optimizer_class)
        self.reader = TensorReader(recorder)
        self.loop = TrainingLoop(self, recorder, self.models, self.reader)
        self.forward = ForwardPass(self.loop)
        self.compiled = CompiledOutputs(self.loop)
        self.rechecker = recheck.Rechecker(recorder, self.models, self.reader)
        self.logged = LoggedMetrics(recorder, self._add_logged)

    def attach(self) -> None:
        global _current
        recorder = self._recorder
        module_registry.start(late=True)
        guard.connect(recorder)
        recorder.on_restart += [self.loop.forget_step, self.models.regroup, self.loop.keeper.forget]
        recorder.on_begin += [self.loop.rotation.plan, self._hook_for_recheck]
        recorder.on_exception.append(functools.partial(failure.explain, self.loop))
        recorder.heartbeat.pending_collective = Collectives(recorder).pending
        _current = self
        logged.listen(_report_logged)
        _install_hooks()

    def weights_finite(self) -> bool:
        return self.loop.parameters.all_finite()

    def flush(self) -> None:
        self.loop.end_step_if_weights_changed()
        if block := self._recorder.train:
            with self._recorder.error_guard("tracing non-finite values"):
                self.loop.tracer.step_is_abandoned(block)

    def close(self) -> None:
        self.loop.tracer.step_ends()
        self.loop.skipper.close()
        self.models.close()
        self.loop.keeper.close()

    def _hook_for_recheck(self, block: StepBlock) -> None:
        """It is asked at each block, since the bus may send its settings late."""
        if self._recorder.capture.recheck:
            _install_recheck_hook()

    def _add_logged(self, block: StepBlock, entry: int, value: torch.Tensor) -> None:
        self.reader.measure_saved(block, entry, value.detach().clone())


Lookup = Callable[[TorchAdapter], guard.Handler]
"""Picks a hook's handler from the current adapter, as in `lambda a: a.loop.on_scale`."""


@functools.cache
def _install_hooks() -> None:
    untrained.stop()
    global_hooks.add(
        register_module_forward_pre_hook(_before_module),
        register_module_forward_hook(_after_module, with_kwargs=True, always_call=True),
    )
    register_optimizer_step_pre_hook(_optimizer_hook(lambda a: a.loop.on_optimizer))
    register_optimizer_step_post_hook(_optimizer_hook(lambda a: a.loop.on_optimizer_end))
    inductor.install(_in_compiled_code)
    for name, wrap in WRAPPERS.items():
        with guard.error_guard(f"wrapping {name}"):
            patching.apply(name, wrap)


@functools.cache
def _install_recheck_hook() -> None:
    hook = register_module_forward_hook(_recheck_module, with_kwargs=True)
    # It goes first, since any other hook may change the result.
    torch.nn.modules.module._global_forward_hooks.move_to_end(hook.id, last=False)  # type: ignore[attr-defined]
    global_hooks.add(hook)


def _hook_optimizer_class(optimizer: Optimizer) -> None:
    """Wrap `synchronize` of a Horovod optimizer, whose class is made at run time."""
    if horovod.exchanges_in_step(optimizer):
        wrap = _waiting(after=lambda a: a.loop.gradients.read_final)
        with guard.error_guard("wrapping Horovod's optimizer"):
            patching.apply_to(type(optimizer), "torch.horovod_synchronize", wrap)


# The next three run for every module of the process, so they skip all that they can.


@not_compiled
def _before_module(*arguments: Any) -> None:
    if is_dynamo_compiling() or not _current or id(arguments[0]) in _current.loop.untracked:
        return
    if not is_compiling():
        guard.run(_current.forward.on_call, arguments)


@not_compiled
def _after_module(*arguments: Any) -> None:
    if is_dynamo_compiling() or not _current or id(arguments[0]) in _current.loop.unsampled:
        return
    if not is_compiling():
        guard.run(_current.forward.on_return, arguments)


@not_compiled
def _recheck_module(module: Any, args: Any, keywords: Any, output: Any) -> None:
    if is_dynamo_compiling() or not _current or keywords or not recheck.is_stock(type(module)):
        return
    if _current.rechecker.is_due() and not is_compiling():
        guard.run(_current.rechecker.recheck, (module, args, output))


@not_compiled
def _in_compiled_code(*arguments: Any) -> None:
    if not is_compiling() and _current:
        guard.run(_current.compiled.on_probe, arguments)


@not_compiled
def _call(lookup: Lookup | None, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
    if not is_compiling() and lookup and _current:
        guard.run(lookup(_current), arguments, keywords)


def _optimizer_hook(lookup: Lookup) -> Callable[..., Any]:
    """Make a hook for an optimizer's step.

    Under `--skip-non-finite` it breaks torch.compile's graph, so that the handler also runs for a
    compiled optimizer. The handler then gets `args` as a list, which it may change.
    """
    not_compiled(lookup)

    @torch.compiler.disable
    def uncompiled(optimizer: Optimizer, args: Any, keywords: Any) -> Any:
        if skipping.protected and streams.is_capturing():
            skipping.protected.cannot_skip("an optimizer inside a CUDA graph")
        arguments = list(args)
        _call(lookup, (optimizer, arguments, keywords), {})
        return tuple(arguments), keywords

    @not_compiled
    def smdebug_stream_hook(*args: Any) -> Any:
        _refuse_capture()
        if skipping.protected is not None:
            return uncompiled(*args)
        _call(lookup, args, {})
        return None

    return smdebug_stream_hook


@not_compiled
def _refuse_capture() -> None:
    """A step that a CUDA graph replays calls no hook, so nothing could roll it back."""
    if not is_compiling() and _current and streams.is_capturing():
        why = "--roll-back does not work with an optimizer inside a CUDA graph"
        _current.loop.recorder.cannot_roll_back(why, on_all_ranks=False)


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


def _waiting(after: Lookup | None = None) -> patching.Wrap:
    """Make a wrapper for a function in which this rank waits for the others."""
    return _around(lambda a: a.loop.on_wait, lambda a: a.loop.on_wait_end, after)


def _with_result(after: Lookup) -> patching.Wrap:
    """Make a wrapper that calls a handler with a function's result, and then its arguments."""
    not_compiled(after)

    def wrap(original: patching.Function) -> patching.Function:
        @not_compiled
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            _call(after, (result, *args), kwargs)
            return result

        return wrapper

    return wrap


@not_compiled
def _report_logged(numbers: logged.Numbers) -> None:
    _call(_save_logged, (numbers,), {})


@not_compiled
def _save_logged(adapter: TorchAdapter) -> guard.Handler:
    return adapter.logged.save


WRAPPERS: dict[str, patching.Wrap] = {
    "torch.add_param_group": _around(after=lambda a: a.models.on_param_group),
    "torch.backward": _around(lambda a: a.loop.on_backward, lambda a: a.loop.on_backward_end),
    "torch.scale": _around(after=lambda a: a.loop.on_scale),
    "torch.unscale": _around(before=lambda a: a.loop.on_unscale),
    "torch.clip": _around(before=lambda a: a.loop.gradients.clipping.on_clip),
    "torch.scaler_step": _around(
        before=lambda a: a.loop.on_scaler_step, after=lambda a: a.loop.on_scaler_step_end
    ),
    "torch.graph_replay": _around(after=lambda a: a.loop.on_graph_replay),
    "torch.loader_indices": _with_result(lambda a: a.loop.loaders.on_indices),
    "torch.loader_batch": _with_result(lambda a: a.loop.loaders.on_batch),
    "torch.scheduler": _around(after=lambda a: schedule.on_scheduler),
    "transformers.generate": _around(
        lambda a: a.loop.generation.on_generate, lambda a: a.loop.generation.on_generate_end
    ),
    # Distributed training
    "torch.ddp_join": _around(after=lambda a: a.loop.on_joined_step),
    "torch.fsdp_wait": _waiting(),
    "torch.fsdp_reduce": _waiting(after=lambda a: a.loop.gradients.on_changed),
    "torch.collective_wait": _waiting(),
    "torch.pipeline_wait": _waiting(),
    "torch.pipeline_stage": _around(before=lambda a: a.forward.on_stage),
    "deepspeed.backward": _around(before=lambda a: a.loop.on_engine_backward),
    "deepspeed.step": _around(
        before=lambda a: a.loop.on_engine_step, after=lambda a: a.loop.on_engine_step_end
    ),
    "deepspeed.wait": _waiting(),
}
"""The wrapper for each row of `rank/patching/table.py`, which lists the functions to wrap."""
