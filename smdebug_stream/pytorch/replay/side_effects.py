"""Aborts a replay before it repeats a side effect of the model's `forward`, such as a file write.

| Side effect | How it is detected |
|---|---|
| Opening or changing a file, connecting, starting a process | An audit hook |
| Writing to an open file, socket or queue | A profile function, which is the thread's own |
| `print`, whose writes no profile function sees | A replacement, while the replay runs |

An audit hook can't be removed, so it is added by the first replay. Other threads, signal handlers
and imports are left alone. What native code writes by itself is not seen.
"""

from __future__ import annotations

import builtins
import contextlib
import functools
import gc
import io
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from types import CodeType, FrameType, ModuleType
from typing import Any, TypeVar

from .dispatch_mode import ReplayAborted

_Result = TypeVar("_Result")
FILE, NETWORK = "wrote a file", "used the network"
PROCESS, THREAD = "started or signalled a process", "gave work to another thread"
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_CONSOLE = (1, 2)


def _by_name(names: dict[str, str]) -> dict[str, str]:
    return {name: effect for effect, listed in names.items() for name in listed.split()}


_AUDITED = _by_name(
    {
        FILE: """os.remove os.rename os.mkdir os.rmdir os.truncate os.link os.symlink os.chmod
            os.chown os.utime os.setxattr os.removexattr sqlite3.connect syslog.syslog""",
        NETWORK: """socket.connect socket.bind socket.sendto socket.sendmsg socket.getaddrinfo
            socket.gethostbyname socket.gethostbyaddr socket.getnameinfo""",
        PROCESS: """subprocess.Popen os.system os.exec os.fork os.forkpty os.posix_spawn os.kill
            os.killpg""",
    }
)
_CALLED = _by_name(
    {
        FILE: """posix.write posix.writev posix.pwrite posix.pwritev posix.sendfile mmap.write
            _io.write _io.writelines _io.truncate _csv.writerow _csv.writerows _pickle.dump
            marshal.dump numpy.tofile sqlite3.execute sqlite3.executemany sqlite3.executescript
            torch.save safetensors.save_file""",
        NETWORK: """_socket.send _socket.sendall _socket.sendfile _socket.recv _socket.recv_into
            _ssl.write _ssl.read""",
        PROCESS: "_posixsubprocess.fork_exec",
        THREAD: "threading.start queue.put _queue.put _queue.put_nowait multiprocessing.put",
    }
)
"""Functions and methods, each after the top package that defines it."""
_CALLED_NAMES = frozenset(name.partition(".")[2] for name in _CALLED)


class _Replay(threading.local):
    """The state of the replay that is running on this thread, if any."""

    is_running = False
    reason = ""
    """Why it was aborted."""
    is_raising = False
    """Whether the profile function is aborting it at this moment."""


_replay = _Replay()


def without_side_effects(function: Callable[[], _Result]) -> _Result:
    """Call the function, and raise `ReplayAborted` in place of its first effect on the outside."""
    _add_audit_hook()
    profiler: Any = sys.getprofile()
    if profiler and not callable(profiler) and not hasattr(profiler, "enable"):
        raise ReplayAborted("would have stopped the script's profiler")
    collects, own_print = gc.isenabled(), builtins.print
    try:
        gc.disable()  # the finalizers of the script's garbage must not be interrupted
        builtins.print = functools.partial(_print, own_print)
        sys.setprofile(_on_call)
        _replay.is_running, _replay.is_raising, _replay.reason = True, False, ""
        result = function()
    finally:
        _replay.is_running = False
        if profiler is None or callable(profiler):
            sys.setprofile(profiler)
        else:  # cProfile's
            profiler.enable()
        builtins.print = own_print
        if collects:
            gc.enable()
    if _replay.reason:  # the model has caught it
        raise ReplayAborted(_replay.reason)
    return result


@functools.cache
def _add_audit_hook() -> None:
    sys.addaudithook(_on_audit)


def _on_audit(event: str, arguments: tuple[Any, ...]) -> None:
    if not _replay.is_running:
        return
    if event == "sys.setprofile" and _replay.is_raising:
        _replay.is_raising = False
        # Python is about to remove the profile function that has raised. This prevents it.
        raise ReplayAborted(_replay.reason)
    if event == "open" and arguments[2] & _WRITING:
        _abort(FILE)
    elif effect := _AUDITED.get(event):
        _abort(effect)


def _on_call(frame: FrameType, event: str, function: Any) -> None:
    if event == "call" and frame.f_code.co_name in _CALLED_NAMES:
        _check(frame.f_code.co_name, [frame.f_globals.get("__name__", "")])
    elif event == "c_call" and function.__name__ in _CALLED_NAMES:
        owner = function.__self__
        if isinstance(owner, ModuleType):
            _check(function.__name__, [owner.__name__])
        elif not isinstance(owner, io.StringIO | io.BytesIO) and not _is_console(owner):
            _check(function.__name__, [kind.__module__ for kind in type(owner).__mro__])


def _check(name: str, modules: list[str]) -> None:
    for module in modules:
        if effect := _CALLED.get(f"{module.partition('.')[0]}.{name}"):
            _abort(effect, in_profile_function=True)


def _print(own_print: Callable[..., None], *values: Any, file: Any = None, **options: Any) -> None:
    """Replace `print`, and drop console output, which the original call has printed already."""
    if _replay.is_running and _is_replay_code():
        if file in (None, sys.stdout, sys.stderr):
            return
        if not isinstance(file, io.StringIO):
            _abort(FILE)
    own_print(*values, file=file, **options)


def _is_console(file: Any) -> bool:
    with contextlib.suppress(OSError, ValueError):
        return isinstance(file, io.IOBase) and file.fileno() in _CONSOLE
    return False


def _abort(effect: str, in_profile_function: bool = False) -> None:
    if _is_replay_code():
        _replay.reason = _replay.reason or f"was given up before it {effect}"
        _replay.is_raising = in_profile_function
        raise ReplayAborted(_replay.reason)


def _is_replay_code() -> bool:
    """False inside an import or a signal handler, which would not run a second time."""
    handlers = {_code_of(signal.getsignal(number)) for number in signal.valid_signals()}
    for frame, _ in traceback.walk_stack(sys._getframe()):
        code = frame.f_code
        if code is without_side_effects.__code__:
            break
        if code in handlers or code.co_filename.startswith("<frozen importlib"):
            return False
    return True


def _code_of(handler: Any) -> CodeType | None:
    function = handler.func if isinstance(handler, functools.partial) else handler
    return getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
