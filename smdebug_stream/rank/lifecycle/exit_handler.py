"""Closes the recorder as the process exits, and finds out why it is exiting.

It installs no signal handler. A rank that a signal kills sends no exit event, which is how the bus
knows that it was killed.

An exception's evidence is also sent at once, as a `raised` event, since the exit may hang or be cut
short by the launcher. That event proves no failure: the script may yet go on. Its `how` is "caught"
if the script itself has caught the exception, and printed its traceback.
"""

from __future__ import annotations

import atexit
import contextlib
import multiprocessing.util
import operator
import os
import sys
import threading
import time
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from typing import Any, Protocol

from ...errors import STOPPED_STATUS, TrainingStopped
from ...events.failure import Failure
from .. import patching
from ..crash.stacks import is_users_frame
from . import stopping
from .heartbeat import HeartbeatSource

FINALIZER_PRIORITY = 100
"""High, so that `multiprocessing` runs our finalizer before most others."""
MAX_CAUGHT_SENT = 20
"""A script may catch and log an exception at every step."""

_pending: set[ExitHandler] = set()


class ExitingSession(Protocol):
    """What an exit handler needs of its `Session`."""

    heartbeat: HeartbeatSource

    def close(self) -> None: ...

    def emit(self, kind: str, data: dict[str, Any]) -> None: ...

    def explain(self, error: BaseException) -> Failure: ...


class ExitHandler:
    """Runs one recorder's `close` on any kind of exit, and keeps the reason for the exit event."""

    def __init__(self, session: ExitingSession, close_at_once: Callable[[], None]) -> None:
        _pending.add(self)
        self.close_at_once = close_at_once
        self.stopped_exit: stopping.StoppedExit | None = None
        self._session = session
        self._pid = os.getpid()
        self._reason: dict[str, Any] = {}
        self._latest: dict[str, Any] = {}
        """The evidence of the last exception since a step began, though it may have been caught."""
        self._caught = 0
        self._is_gathering = False
        atexit.register(self._close)
        # A forked worker skips atexit.
        self._finalizer = multiprocessing.util.Finalize(
            None, self._close, exitpriority=FINALIZER_PRIORITY
        )
        patching.call_before("python.exit", on_sys_exit)
        patching.call_before("python.excepthook", on_uncaught_exception)
        patching.call_before("python.thread_excepthook", _on_thread_exception)
        patching.call_before("python.traceback", _on_traceback)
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
        self._reason = self._latest = {}
        stopping.disarm_unless(self.stopped_exit)

    def stopped(self) -> None:
        self._reason = {"how": "stopped"}
        if self.stopped_exit:
            self.stopped_exit.arm()

    def reason(self) -> dict[str, Any]:
        return self._reason or {"how": "finished"}

    def raised(self, error: BaseException) -> None:
        """This exception ends the process. A bare exit with an error is due to the last one."""
        if type(error) is SystemExit:
            error = error.__cause__ or error.__context__ or error
        if isinstance(error, TrainingStopped):
            self.stopped()
        elif isinstance(error, KeyboardInterrupt):
            self._reason = {"how": "interrupted"}
        elif self._pid == os.getpid():
            if not (isinstance(error, SystemExit) and self._latest):
                self._gather(error)
            if self._reason != self._latest:
                self._reason = self._latest
                self._send("exception")

    def caught(self, error: Exception) -> None:
        """The script has caught this exception, and may exit because of it, or train on."""
        is_of_training = self._pid == os.getpid() and self.is_on_training_thread()
        if is_of_training and not self._is_gathering and self._gather(error):
            self._caught += 1
            if self._caught <= MAX_CAUGHT_SENT:
                self._send("caught")

    def is_on_training_thread(self) -> bool:
        return self._session.heartbeat.thread == threading.get_ident()

    def _gather(self, error: BaseException) -> bool:
        """Keep an exception's evidence, and say whether it is new. Its first time is kept."""
        at = time.time()
        self._is_gathering = True  # since that formats the exception too
        try:
            failure = self._session.explain(error)
        finally:
            self._is_gathering = False
        is_new = any(failure.get(key) != self._latest.get(key) for key in ("error", "line"))
        if is_new:
            self._latest = {"phase": self._session.heartbeat.phase, **failure, "at": at}
        return is_new

    def _send(self, how: str) -> None:
        evidence = {key: value for key, value in self._latest.items() if key != "at"}
        self._session.emit("raised", evidence | {"how": how})

    def _close(self) -> None:
        """Close at exit. `multiprocessing`, or a script's own hook, may have hidden the error."""
        error = sys.exc_info()[1] or _uncaught()
        is_success = isinstance(error, SystemExit) and error.code in (None, 0)
        with contextlib.suppress(Exception):
            if error and not is_success and not self._reason:
                self.raised(error)
        self._session.close()


def _uncaught() -> BaseException | None:
    """The exception that has reached the top of the script. Test runners keep others there too."""
    error = getattr(sys, "last_value", None)
    trace = getattr(error, "__traceback__", None)
    return error if trace and not trace.tb_frame.f_back and not _is_interactive() else None


def _is_interactive() -> bool:
    return hasattr(sys, "ps1")


def _record_error(error: BaseException) -> None:
    """Tell every handler that the process is about to exit with a status other than 0."""
    if stopping.armed:
        stopping.armed.has_own_status = True
    for exit_handler in list(_pending):
        exit_handler.raised(error)


def on_sys_exit(status: Any = None) -> None:
    if status not in (None, 0):
        # torch.multiprocessing and Hydra catch an exception, and call sys.exit(1).
        _record_error(sys.exc_info()[1] or _uncaught() or SystemExit(status))


def on_uncaught_exception(kind: object, error: BaseException, trace: object) -> None:
    if not _is_interactive():
        _record_error(error)


def _on_thread_exception(uncaught: Any) -> None:
    if isinstance(uncaught.exc_value, Exception) and not _is_interactive():
        for exit_handler in filter(ExitHandler.is_on_training_thread, list(_pending)):
            exit_handler.raised(uncaught.exc_value)


def _on_traceback(_: object, kind: object = None, error: object = None, *rest: object) -> None:
    """A traceback is being formatted, as by `logging.exception` or `traceback.print_exc`."""
    if error is sys.exc_info()[1] and isinstance(error, Exception) and error.__traceback__:
        catcher = error.__traceback__.tb_frame
        if catcher.f_code is BaseProcess._bootstrap.__code__:  # type: ignore[attr-defined]
            _record_error(error)
        elif _pending and is_users_frame(catcher):
            for exit_handler in list(_pending):
                exit_handler.caught(error)


def _closing_first(original: patching.Function) -> patching.Function:
    def _exit(status: int) -> Any:
        status = operator.index(status)
        try:
            on_sys_exit(status)
            for exit_handler in list(_pending):
                exit_handler.close_at_once()
            if stopping.finish():
                status = STOPPED_STATUS
        finally:
            original(status)

    return _exit
