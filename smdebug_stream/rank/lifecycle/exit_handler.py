"""Closes the recorder as the process exits, and finds out why it is exiting.

It installs no signal handler. A rank that a signal kills sends no exit event, and the bus tells
from that that it was killed.
"""

from __future__ import annotations

import atexit
import contextlib
import multiprocessing.util
import operator
import sys
import time
import traceback
from collections.abc import Callable
from typing import Any

from ... import PACKAGE_FOLDER
from ...errors import STOPPED_STATUS, TrainingStopped
from ...masking import masked
from .. import patching
from . import stopping

MAX_ERROR_LENGTH = 2000
MAX_FRAMES = 30
FINALIZER_PRIORITY = 100
"""High, so that `multiprocessing` runs our finalizer before most others."""

_pending: set[ExitHandler] = set()


class ExitHandler:
    """Runs one recorder's `close` on any kind of exit, and keeps the reason for the exit event."""

    def __init__(self, close: Callable[[], None], close_at_once: Callable[[], None]) -> None:
        _pending.add(self)
        self.close_at_once = close_at_once
        self.stopped_exit: stopping.StoppedExit | None = None
        self._reason: dict[str, Any] = {}
        self._close = close
        atexit.register(close)
        # A forked worker skips atexit.
        self._finalizer = multiprocessing.util.Finalize(
            None, close, exitpriority=FINALIZER_PRIORITY
        )
        patching.apply("python.exit", _noting_status)
        patching.apply("python.excepthook", _noting_exception)
        patching.apply("python.os_exit", _closing_first)

    def cancel(self) -> None:
        """Unregister, so that a closed recorder isn't kept alive until the process ends."""
        _pending.discard(self)
        atexit.unregister(self._close)
        self._finalizer.cancel()
        if self.stopped_exit:
            self.stopped_exit.close()

    def clear_reason(self) -> None:
        """Forget the last exception. Training went on, so the script has caught it."""
        self._reason = {}
        stopping.disarm_unless(self.stopped_exit)

    def stopped(self) -> None:
        self._reason = {"how": "stopped"}
        if self.stopped_exit:
            self.stopped_exit.arm()

    def reason(self) -> dict[str, Any]:
        return self._reason or {"how": "finished"}

    def raised(self, error: BaseException) -> None:
        if isinstance(error, TrainingStopped):
            self.stopped()
        elif isinstance(error, KeyboardInterrupt):
            self._reason = {"how": "interrupted"}
        else:
            text = masked(traceback.format_exception_only(error)[0].strip())
            self._reason = {
                "how": "exception",
                "error": text[:MAX_ERROR_LENGTH],
                "stack": masked(_stack_of(error)[-MAX_FRAMES:]),
                "at": time.time(),
            }


def _stack_of(error: BaseException) -> list[str]:
    frames = traceback.extract_tb(error.__traceback__)
    return [
        f"{frame.filename}:{frame.lineno} in {frame.name}"
        for frame in frames
        if not frame.filename.startswith(PACKAGE_FOLDER)
    ]


def _record_error(error: BaseException) -> None:
    """Tell every handler that the process is about to exit with a status other than 0."""
    if stopping.due:
        stopping.due.has_own_status = True
    for exit_handler in list(_pending):
        exit_handler.raised(error)


def _noting_status(original: patching.Function) -> patching.Function:
    def exit(status: Any = None, /) -> Any:
        with contextlib.suppress(Exception):
            if status not in (None, 0):
                # torch.multiprocessing catches a worker's exception, and calls sys.exit(1).
                being_handled = sys.exc_info()[1]
                _record_error(being_handled or SystemExit(status))
        return original(status)

    return exit


def _closing_first(original: patching.Function) -> patching.Function:
    def _exit(status: int) -> Any:
        status = operator.index(status)
        try:
            if status:
                _record_error(sys.exc_info()[1] or SystemExit(status))
            for exit_handler in list(_pending):
                exit_handler.close_at_once()
            if stopping.finish():
                status = STOPPED_STATUS
        finally:
            original(status)

    return _exit


def _noting_exception(original: patching.Function) -> patching.Function:
    def excepthook(kind: type[BaseException], error: BaseException, trace: Any, /) -> Any:
        is_interactive = hasattr(sys, "ps1")
        with contextlib.suppress(Exception):
            if not is_interactive:
                _record_error(error)
        return original(kind, error, trace)

    return excepthook
