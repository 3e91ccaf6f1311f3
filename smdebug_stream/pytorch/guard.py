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

from ..rank.patching.dynamo import not_compiled
from ..rank.recorder import Recorder
from .tensors import streams

Handler = Callable[..., None]
_NO_KEYWORDS: dict[str, Any] = {}
_dynamo_callback = getattr(torch._C._dynamo.eval_frame, "get_eval_frame_callback", object)
"""Returns None outside compiled functions, where `torch.compiler.disable` would only cost time."""

_recorder: Recorder | None = None


class ScriptException(BaseException):
    """Carries an exception of the script's own past our error guards, as its `__cause__`.

    A signal handler may raise one while a hook waits. `run` raises it again.
    """


def connect(recorder: Recorder) -> None:
    """Report errors and time to this recorder, in place of an earlier one."""
    global _recorder
    _recorder = recorder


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
    if recorder is None or not recorder.active or _get_tracing_state():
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
    except ScriptException as carrier:
        raise (carrier.__cause__ or carrier) from None
    except Exception as error:
        recorder.fault(f"following PyTorch ({handler.__name__})", error)
    finally:
        if is_timed:
            recorder.own_time.stop()


_run_without_dynamo = torch.compiler.disable(run)
"""Dynamo would compile any frame that begins inside a compiled function, at a graph break."""


@not_compiled
def try_fast_path(fast_path: Callable[[Any, Any], bool], first: Any, second: Any) -> bool:
    """Call a function without the checks of `run`, and say whether it has done a handler's work.

    The script's dispatch modes stay on, so it must not call any operator of torch's.
    """
    recorder = _recorder
    if recorder is None or _dynamo_callback() is not None:
        return False
    is_timed = recorder.own_time.start()
    try:
        return fast_path(first, second)
    except Exception:  # the handler meets it too, and reports it
        return False
    finally:
        if is_timed:
            recorder.own_time.stop()


def hook(handler: Handler, *first: Any) -> Callable[..., None]:
    """Make a hook for autograd, which calls the handler with `first` and then its own arguments.

    `torch.save` leaves it out of a tensor without a warning.
    """

    @not_compiled
    def smdebug_stream_hook(*arguments: Any) -> None:
        if not torch.compiler.is_compiling():
            run(handler, first + arguments)

    return torch.utils.hooks.unserializable_hook(smdebug_stream_hook)
