"""Wraps the functions with which frameworks save and load checkpoints, to time and report them.

Only the outermost call counts, so `save_pretrained` is one save, however many files it writes.
"""

from __future__ import annotations

import contextlib
import inspect
import io
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, Protocol

from .. import patching

TIME_FIELDS = ("save_seconds", "load_seconds")
MAX_TIMERS = 1000


class SaveListener(Protocol):
    """What is told of saves. It lets no error out."""

    def saving(self, arguments: Mapping[str, Any]) -> contextlib.AbstractContextManager[list[Any]]:
        """Surrounds a save, which has these arguments by name. The list takes its result."""

    def renamed(self, source: object, target: object) -> None: ...


_listener: SaveListener | None = None
_seconds: dict[tuple[str, int], float] = defaultdict(float)
"""The time in checkpoints since the last step, by field of `Signals` and by thread."""
_thread = threading.local()


def follow_checkpoints(listener: SaveListener) -> None:
    """Start timing saves and loads, and tell this listener of the saves from here on."""
    global _listener
    _listener = listener
    _seconds.clear()
    patching.apply("checkpoint.save", wrap_save)
    patching.apply("checkpoint.load", _wrap_load)


def follow_renames() -> None:
    """Tell the listener of each file or folder that is renamed from here on."""
    patching.apply("checkpoint.rename", _wrap_rename)


def has_used_a_checkpoint() -> bool:
    """Whether any thread has saved or loaded one since the last step ended."""
    return bool(_seconds)


def take_checkpoint_seconds(thread: int) -> dict[str, float]:
    """This thread's checkpoint time since the last call, as fields of `Signals`.

    Other threads' checkpoints are left out, since they delay no step.
    """
    if not _seconds:
        return {}
    taken = {field: _seconds.get((field, thread), 0.0) for field in TIME_FIELDS}
    _seconds.clear()
    return {field: seconds for field, seconds in taken.items() if seconds}


def wrap_save(original: patching.Function) -> patching.Function:
    names = list(inspect.signature(original).parameters)

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if _listener is None or _is_ignored(args):
            return original(*args, **kwargs)
        arguments = dict(zip(names, args, strict=False)) | kwargs
        with _timed("save_seconds"), _listener.saving(arguments) as results:
            results.append(original(*args, **kwargs))
        return results[0]

    return wrapper


def _wrap_load(original: patching.Function) -> patching.Function:
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if _is_ignored(args):
            return original(*args, **kwargs)
        with _timed("load_seconds"):
            return original(*args, **kwargs)

    return wrapper


def _wrap_rename(original: patching.Function) -> patching.Function:
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        paths = [*args, *(kwargs[name] for name in ("src", "dst", "target") if name in kwargs)]
        if _listener is not None:
            _listener.renamed(paths[0], result or paths[1])  # `shutil.move` may pick the name
        return result

    return wrapper


def _is_ignored(args: tuple[Any, ...]) -> bool:
    """Whether a call pickles a tensor, is a part of another save or load, or is being compiled."""
    if any(isinstance(each, io.BytesIO) for each in args[:2]):
        return True
    compiler = sys.modules.get("torch.compiler")
    return bool(compiler and compiler.is_compiling()) or getattr(_thread, "is_timing", False)


@contextlib.contextmanager
def _timed(field: str) -> Iterator[None]:
    _thread.is_timing = True
    began = time.perf_counter()
    try:
        yield
    finally:
        _thread.is_timing = False
        if len(_seconds) < MAX_TIMERS:
            _seconds[field, threading.get_ident()] += time.perf_counter() - began
