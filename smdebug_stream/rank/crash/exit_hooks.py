"""Notes in the process file why a process that is not a rank ends with an error.

The hooks are installed as each process starts, and import nothing until one fails. A rank has
`lifecycle/exit_handler.py` for this.
"""

from __future__ import annotations

import _thread
import atexit
import contextlib
import errno
import os
import sys
import time
from typing import TYPE_CHECKING, Any

from .. import patching
from ..patching.after_import import when_imported
from . import process_file
from .process_file import state

if TYPE_CHECKING:
    from ...events.failure import ChildExit

MAX_CHILDREN = 32
NO_SCRIPT_STATUS = 2
FINALIZER_PRIORITY = 100
_HOROVOD_FAILURE = r"Process name: (\d+)\nExit code: (-?\d+)"


def install() -> None:
    is_default = sys.excepthook is sys.__excepthook__
    patching.call_before("crash.excepthook", _on_excepthook)
    if is_default:  # libraries compare the two, and a script's own hook may call the second
        sys.__excepthook__ = sys.excepthook
    patching.call_before("python.exit", _on_sys_exit)
    patching.call_before("crash.os_exit", _on_exit)
    atexit.register(_note_uncaught_exception)  # for a script that has replaced the hook
    when_imported("multiprocessing.util", _watch_process_target)
    _note_missing_script()


def _note_missing_script() -> None:
    """Python is about to say that it can't open the script, and will call no hook."""
    script = sys.argv[0]
    if script and not script.startswith("-") and not os.path.exists(script):
        error = FileNotFoundError(errno.ENOENT, "can't open file", script)
        _note(error, NO_SCRIPT_STATUS, has_stack=False)


def _watch_process_target(util: Any) -> None:
    """`multiprocessing` catches its target's exception, but runs finalizers as that passes."""

    def register(_: object = None) -> None:
        util.Finalize(None, _on_target_end, exitpriority=FINALIZER_PRIORITY)

    register()
    util.register_after_fork(_on_target_end, register)


def _on_target_end() -> None:
    if isinstance(error := sys.exc_info()[1], Exception):
        _note(error, 1)


def _on_excepthook(*_: object) -> None:
    _note_uncaught_exception()


def _note_uncaught_exception() -> None:
    """Only Python sets `last_value`. A script may call the hook itself, to log an exception."""
    error = getattr(sys, "last_value", None)
    is_noted = state.get("failure") and state.get("exits_with") is None
    if error and not is_noted and not hasattr(sys, "ps1"):
        _note(error)


def _on_sys_exit(argument: object = None) -> None:
    if _thread.get_ident() == state.get("thread"):  # elsewhere it ends only the thread
        _on_exit(argument)


def _on_exit(argument: object) -> None:
    status = 0 if argument is None else argument & 0xFF if isinstance(argument, int) else 1
    error = sys.exc_info()[1]
    if not status:
        if state.get("exits_with"):
            process_file.note({"failure": None, "exits_with": None})
    elif error and not isinstance(error, SystemExit):
        _note(error, status)
    elif status != state.get("exits_with"):  # `multiprocessing` exits again, outside the `except`
        _note(SystemExit(_usage_error() or argument), status)


def _usage_error() -> str | None:
    """What argparse has printed, if it is the caller of `sys.exit`."""
    frame: Any = sys._getframe()
    while frame and frame.f_globals.get("__name__") != "argparse":
        frame = frame.f_back
    return frame and frame.f_locals.get("message")


def _note(error: BaseException, exits_with: int | None = None, has_stack: bool = True) -> None:
    is_a_rank = state.get("incarnation") or state.get("has_reported")
    if not state or is_a_rank or isinstance(error, KeyboardInterrupt):
        return
    now = time.time()
    with contextlib.suppress(Exception):
        from .exceptions import describe

        failure = describe(error)
        if not has_stack:
            failure["stack"] = []
        if children := _children(error):
            failure["children"] = children[:MAX_CHILDREN]
        process_file.note({"failure": failure, "failed_at": now, "exits_with": exits_with})
        if (rank := process_file.rank_in_environment()) is not None:  # it may have set its own
            process_file.note({"rank": rank})


def _children(error: Any) -> list[ChildExit]:
    """How the workers ended, by the error of torchrun, `mp.spawn` or horovodrun."""
    import re

    if type(error).__name__ == "ChildFailedError":
        failures = sorted(error.failures.items(), key=lambda item: item[1].timestamp)
        return [
            {"rank": int(rank), "pid": int(each.pid), "status": int(each.exitcode)}
            for rank, each in failures
        ]
    if type(error).__name__ == "ProcessExitedException":  # its index is no rank, on a second host
        return [{"pid": int(error.error_pid), "status": int(error.exit_code)}]
    if found := re.search(_HOROVOD_FAILURE, str(error)):
        return [{"rank": int(found[1]), "status": int(found[2])}]
    return []
