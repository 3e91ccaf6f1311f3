"""Times the script's saving and loading of checkpoints, in whichever framework."""

from __future__ import annotations

import functools
import io
import threading
import time
from collections import defaultdict
from typing import Any

from . import patching

FIELDS = ("save_seconds", "load_seconds")
MAX_THREADS = 1000

_seconds: dict[tuple[str, int], float] = defaultdict(float)
"""By field of `Signals`, and by thread."""
_thread = threading.local()


def watch() -> None:
    _seconds.clear()
    patching.apply("checkpoint.save", functools.partial(_timed, "save_seconds"))
    patching.apply("checkpoint.load", functools.partial(_timed, "load_seconds"))


def take(thread: int) -> dict[str, float]:
    """The fields of `Signals` since the last call. What other threads do holds up no step."""
    taken = {field: _seconds.get((field, thread), 0.0) for field in FIELDS}
    _seconds.clear()
    return {field: seconds for field, seconds in taken.items() if seconds}


def _timed(field: str, original: patching.Function) -> patching.Function:
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        is_pickling = any(isinstance(each, io.BytesIO) for each in args[:2])  # as tensors do
        if is_pickling or getattr(_thread, "is_timing", False):
            return original(*args, **kwargs)
        _thread.is_timing = True
        began = time.perf_counter()
        try:
            return original(*args, **kwargs)
        finally:
            _thread.is_timing = False
            if len(_seconds) < MAX_THREADS:
                _seconds[field, threading.get_ident()] += time.perf_counter() - began

    return wrapper
