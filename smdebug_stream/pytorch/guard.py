"""Makes the functions that torch calls. Each raises one named event, for the adapter to handle.

This is what keeps the adapter harmless. Such a function does nothing while torch compiles or
traces, or once the recording is over, and it lets no error of ours out.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Container, Iterator, Mapping
from threading import get_ident
from typing import Any

import torch
import torch._dynamo
from torch._C import _DisableTorchDispatch, _get_tracing_state, _len_torch_dispatch_stack

from ..rank import patching
from ..rank.recorder import Recorder
from .compiler import not_compiled
from .tensors import streams

Handler = Callable[..., None]
_NO_KEYWORDS: dict[str, Any] = {}
_dynamos_callback = getattr(torch._C._dynamo.eval_frame, "get_eval_frame_callback", object)
"""Gives None outside compiled functions, where a hook can spare itself the cost of `disable`."""

_recorder: Recorder | None = None
_handlers: Mapping[str, Handler] = {}
_shortcut: Callable[[Any, Any], bool] | None = None
_passed_over: dict[str, Container[int]] = {"call": (), "return": ()}


def connect(recorder: Recorder, handlers: Mapping[str, Handler]) -> None:
    """Send the events to these handlers, in place of an earlier recording's."""
    global _recorder, _handlers
    _recorder, _handlers = recorder, handlers
    pass_over()
    offer_gradients_to(None)


@contextlib.contextmanager
def muted() -> Iterator[None]:
    """No event is raised inside this."""
    global _recorder
    recorder, _recorder = _recorder, None
    try:
        yield
    finally:
        _recorder = recorder


def pass_over(calls: Container[int] = (), returns: Container[int] = ()) -> None:
    """From now on, the modules with these ids raise no event as they are called, or return."""
    _passed_over["call"], _passed_over["return"] = calls, returns


def module_hook(event: str) -> Callable[..., None]:
    """Like `hook`, for "call" and "return". Most modules of a large model are passed over."""

    @not_compiled
    def smdebug_stream_hook(*arguments: Any) -> None:
        if not torch.compiler.is_compiling() and id(arguments[0]) not in _passed_over[event]:
            handle = _handle if _dynamos_callback() is None else _handle_uncompiled
            handle(event, arguments, _NO_KEYWORDS)

    return smdebug_stream_hook


def hook(event: str, *first: Any) -> Callable[..., None]:
    """A hook for torch. The event's handler gets `first`, and then torch's arguments."""

    @not_compiled
    def smdebug_stream_hook(*arguments: Any) -> None:
        if not torch.compiler.is_compiling():
            handle = _handle if _dynamos_callback() is None else _handle_uncompiled
            handle(event, first + arguments, _NO_KEYWORDS)

    return smdebug_stream_hook


def offer_gradients_to(shortcut: Callable[[Any, Any], bool] | None) -> None:
    """A gradient for which it returns True raises no event. It must run no operation of torch's."""
    global _shortcut
    _shortcut = shortcut


def gradient_hook(parameter: Any) -> Callable[..., None]:
    """Like `tensor_hook`, for the event "gradient"."""
    raise_event = hook("gradient", parameter)

    @not_compiled
    def smdebug_stream_hook(tensor: torch.Tensor) -> None:
        if torch.compiler.is_compiling():
            return
        shortcut, recorder = _shortcut, _recorder
        if shortcut and recorder and _dynamos_callback() is None:
            is_timed = recorder.own_time.start()
            try:
                is_taken = shortcut(parameter, tensor)
            except Exception:  # the event's handler meets it too, and reports it
                is_taken = False
            finally:
                if is_timed:
                    recorder.own_time.stop()
            if is_taken:
                return
        raise_event(tensor)

    return torch.utils.hooks.unserializable_hook(smdebug_stream_hook)


def error_guard(where: str) -> contextlib.AbstractContextManager[Any]:
    """For our code that torch runs outside any event."""
    return _recorder.error_guard(where) if _recorder else contextlib.suppress(Exception)


def tensor_hook(event: str, *first: Any) -> Callable[..., None]:
    """Like `hook`, and torch.save leaves it out without a warning."""
    return torch.utils.hooks.unserializable_hook(hook(event, *first))


def around(before: str = "", always: str = "", after: str = "") -> patching.Wrap:
    """For `patching.apply`: raise events around a function, with that function's arguments.

    `always` comes however the function ends, and `after` only if it has returned.
    """

    def wrap(original: patching.Function) -> patching.Function:
        @not_compiled
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            _raise_event(before, args, kwargs)
            try:
                result = original(*args, **kwargs)
            finally:
                _raise_event(always, args, kwargs)
            _raise_event(after, args, kwargs)
            return result

        return wrapper

    return wrap


def with_result(event: str) -> patching.Wrap:
    """Like `around(after=event)`. The handler gets the function's result first."""

    def wrap(original: patching.Function) -> patching.Function:
        @not_compiled
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            _raise_event(event, (result, *args), kwargs)
            return result

        return wrapper

    return wrap


@not_compiled
def _raise_event(event: str, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
    if event and not torch.compiler.is_compiling():
        handle = _handle if _dynamos_callback() is None else _handle_uncompiled
        handle(event, arguments, keywords)


def _handle(event: str, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
    recorder = _recorder
    if recorder is None or not recorder.session.active or _get_tracing_state():
        return
    handler = _handlers[event]
    # Another thread's events hold up no step, unless autograd runs them.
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


_handle_uncompiled = torch.compiler.disable(_handle)
"""Dynamo would compile any frame that begins inside a compiled function, at a graph break."""
