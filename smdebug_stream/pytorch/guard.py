"""The error guard that every PyTorch hook runs its handler in, so that it can't harm the job.

`run` lets no exception of ours out. It does nothing while `torch.jit` traces, while a CUDA graph is
captured, or after the recording has ended. Each hook checks `torch.compiler.is_compiling()` before
it calls `run`. Dynamo then sees an empty function, which adds no graph break.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from threading import get_ident
from typing import Any

import torch
import torch._dynamo
from torch._C import _DisableTorchDispatch, _get_tracing_state, _len_torch_dispatch_stack

from ..rank.recorder import Recorder
from .compiler import not_compiled
from .tensors import streams

Handler = Callable[..., None]
_NO_KEYWORDS: dict[str, Any] = {}
_dynamo_callback = getattr(torch._C._dynamo.eval_frame, "get_eval_frame_callback", object)
"""Returns None outside compiled functions, where `torch.compiler.disable` would only cost time."""

_recorder: Recorder | None = None
_gradient_fast_path: Callable[[Any, Any], bool] | None = None


def connect(recorder: Recorder) -> None:
    """Report errors and time to this recorder, in place of an earlier one."""
    global _recorder
    _recorder = recorder
    set_gradient_fast_path(None)


@contextlib.contextmanager
def muted() -> Iterator[None]:
    """No handler runs inside this context."""
    global _recorder
    recorder, _recorder = _recorder, None
    try:
        yield
    finally:
        _recorder = recorder


def error_guard(where: str) -> contextlib.AbstractContextManager[Any]:
    """Contain the errors of our code that torch runs outside any hook."""
    return _recorder.error_guard(where) if _recorder else contextlib.suppress(Exception)


@not_compiled
def run(
    handler: Handler,
    arguments: tuple[Any, ...],
    keywords: dict[str, Any] = _NO_KEYWORDS,
    dynamo_is_off: bool = False,
) -> None:
    """Call the handler, count its time as the monitor's, and report any error as a fault."""
    if _dynamo_callback() is not None and not dynamo_is_off:
        _run_without_dynamo(handler, arguments, keywords, True)
        return
    recorder = _recorder
    if recorder is None or not recorder.session.active or _get_tracing_state():
        return
    # Another thread's hooks hold up no step, unless autograd runs them.
    is_in_step = get_ident() == recorder.heartbeat.thread or torch._C._current_graph_task_id() != -1
    is_timed = is_in_step and recorder.own_time.start()
    try:
        if streams.HAS_CUDA and streams.is_capturing():
            recorder.note(streams.IN_A_GRAPH)
        elif _len_torch_dispatch_stack():
            # The script's dispatch modes must not see our operations: selective checkpointing
            # counts those that it sees, and a FLOP counter adds them up.
            with _DisableTorchDispatch():
                handler(*arguments, **keywords)
        else:
            handler(*arguments, **keywords)
    except Exception as error:
        recorder.fault(f"following PyTorch ({handler.__name__})", error)
    finally:
        if is_timed:
            recorder.own_time.stop()


_run_without_dynamo = torch.compiler.disable(run)
"""Dynamo would compile any frame that begins inside a compiled function, at a graph break."""


def hook(handler: Handler, *first: Any) -> Callable[..., None]:
    """Make a hook for torch, which calls the handler with `first` and then torch's arguments."""

    @not_compiled
    def smdebug_stream_hook(*arguments: Any) -> None:
        if not torch.compiler.is_compiling():
            run(handler, first + arguments)

    return smdebug_stream_hook


def tensor_hook(handler: Handler, *first: Any) -> Callable[..., None]:
    """Like `hook`, for a tensor. `torch.save` leaves it out without a warning."""
    return torch.utils.hooks.unserializable_hook(hook(handler, *first))


def set_gradient_fast_path(fast_path: Callable[[Any, Any], bool] | None) -> None:
    """Let gradient hooks try this function first, and skip their handler if it returns True.

    It runs outside `run`, so it must not call any operator of torch's.
    """
    global _gradient_fast_path
    _gradient_fast_path = fast_path


def gradient_hook(handler: Handler, parameter: Any) -> Callable[..., None]:
    """Like `tensor_hook`, for a parameter's finished gradient. It tries the fast path first."""

    @not_compiled
    def smdebug_stream_hook(tensor: torch.Tensor) -> None:
        if torch.compiler.is_compiling():
            return
        fast_path, recorder = _gradient_fast_path, _recorder
        if fast_path and recorder and _dynamo_callback() is None:
            is_timed = recorder.own_time.start()
            try:
                is_taken = fast_path(parameter, tensor)
            except Exception:  # the handler meets it too, and reports it
                is_taken = False
            finally:
                if is_timed:
                    recorder.own_time.stop()
            if is_taken:
                return
        run(handler, (parameter, tensor))

    return torch.utils.hooks.unserializable_hook(smdebug_stream_hook)
