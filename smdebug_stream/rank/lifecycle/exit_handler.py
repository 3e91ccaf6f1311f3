"""Closes the recorder as the process exits, and finds out why it is exiting.

It installs no signal handler. A rank that a signal kills sends no exit event, which is how the bus
knows that it was killed.
"""

from __future__ import annotations

import atexit
import multiprocessing.util
import operator
import sys
import time
import traceback
from collections.abc import Callable
from typing import Any

from ...errors import STOPPED_STATUS, TrainingStopped
from .. import patching
from ..crash.exceptions import format_error
from ..crash.stacks import format_stack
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
        patching.call_before("python.exit", _on_sys_exit)
        patching.call_before("python.excepthook", _on_uncaught_exception)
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
            self._reason = {
                "how": "exception",
                "error": format_error(error, MAX_ERROR_LENGTH),
                "stack": format_stack(traceback.walk_tb(error.__traceback__))[-MAX_FRAMES:],
                "at": time.time(),
            }


def _record_error(error: BaseException) -> None:
    """Tell every handler that the process is about to exit with a status other than 0."""
    if stopping.armed:
        stopping.armed.has_own_status = True
    for exit_handler in list(_pending):
        exit_handler.raised(error)


def _on_sys_exit(status: Any = None) -> None:
    if status not in (None, 0):
        # torch.multiprocessing catches a worker's exception, and calls sys.exit(1).
        _record_error(sys.exc_info()[1] or SystemExit(status))


def _on_uncaught_exception(kind: object, error: BaseException, trace: object) -> None:
    is_interactive = hasattr(sys, "ps1")
    if not is_interactive:
        _record_error(error)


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
