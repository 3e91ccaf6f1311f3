"""The process file, in which a process leaves what the host's agent must know if it dies.

Each Python process of a job keeps one in the spool folder, and holds a POSIX lock on it, so a free
lock means that the process is gone. Each line is a dict that updates a `ProcessState`. After a
native crash, `faulthandler` adds its dump. The agent reads the file and removes it.

This runs as every process starts, so it imports next to nothing, and writes with `ascii`.
"""

from __future__ import annotations

import _thread
import _weakref
import contextlib
import faulthandler
import fcntl
import os
import sys
import time
from typing import TYPE_CHECKING, Any

from .. import environment, patching

if TYPE_CHECKING:
    from .process_state import ProcessState

SUFFIX = ".process"
MIN_DESCRIPTOR = 512
"""High, so that a script that closes all its descriptors doesn't get our number for a file."""
MAX_BYTES = 1 << 20
"""A script may catch `SystemExit` without end."""
FATAL_SIGNALS = (4, 6, 7, 8, 11)
"""On Linux, the numbers of SIGILL, SIGABRT, SIGBUS, SIGFPE and SIGSEGV."""
_PLACE_VARIABLES = (*(rank for rank, _ in environment.RANK_VARIABLES), "LOCAL_RANK", "TF_CONFIG")
_CUDA_VARIABLES = ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER")


class _DumpTarget:
    """What `faulthandler` writes to. It holds the only reference, until the script replaces it."""

    def fileno(self) -> int:
        return _descriptor


state: ProcessState = {}
"""This process's own. Empty if it has no file."""
_descriptor = -1
"""It keeps its number for life, since `faulthandler` has that."""
_folder = ""
_file: os.stat_result | None = None
_dump_target: Any = None
"""A weak reference."""
_is_for_a_hook = False


def start(folder: str) -> None:
    """Make the file, as a process starts under `run`."""
    with contextlib.suppress(OSError):
        _open(folder, is_worker="--multiprocessing-fork" in sys.argv)
        _dump_native_crashes()


def joined(folder: str, rank: int, incarnation: str, thread: int) -> None:
    """Note that this process has become a rank. Under an explicit hook, its file begins here."""
    global _is_for_a_hook
    if not state or _is_for_a_hook:
        _is_for_a_hook = True
        start(folder)
    cuda = _variables(_CUDA_VARIABLES)
    note({"incarnation": incarnation, "rank": rank, "thread": thread, "cuda": cuda})
    note({"has_reported": False, "failure": None})


def left(incarnation: str, has_finished: bool) -> None:
    """Note that the rank has made its exit event. If it has finished, it may still fail."""
    if state.get("incarnation") == incarnation:
        note({"incarnation": None, "has_reported": not has_finished})
        if _is_for_a_hook:  # its run, and the agent, may end now
            with contextlib.suppress(OSError):
                _close()


def note(update: ProcessState) -> None:
    with contextlib.suppress(OSError):
        if state and _is_open():
            state.update(update)
            if os.fstat(_descriptor).st_size < MAX_BYTES:
                append(_descriptor, update)


def append(descriptor: int, update: ProcessState) -> None:
    os.write(descriptor, f"\n{update!a}\n".encode())


def rank_in_environment() -> int | None:
    place = environment.rank_and_world()
    return place[0] if place else None


def _open(folder: str, is_worker: bool) -> None:
    global _folder
    _close()
    _folder = folder
    path = os.path.join(folder, f"{os.getpid()}-{os.urandom(4).hex()}")
    _point_descriptor_at(f"{path}.draft", os.O_CREAT | os.O_EXCL)
    first: ProcessState = {
        "pid": os.getpid(),
        "parent": os.getppid(),
        "host": os.uname().nodename,
        "descriptor": _descriptor,
        "started": time.time(),
        "is_worker": is_worker,
        "place": _variables(_PLACE_VARIABLES),
        "cuda": _variables(_CUDA_VARIABLES),
        "rank": rank_in_environment(),
        "thread": _thread.get_ident(),
    }
    fcntl.lockf(_descriptor, fcntl.LOCK_EX)
    append(_descriptor, first)
    os.rename(f"{path}.draft", path + SUFFIX)
    state.update(first)


def _close() -> None:
    state.clear()  # type: ignore[attr-defined]
    if _is_open():
        _point_descriptor_at(os.devnull)


def _point_descriptor_at(path: str, flags: int = 0) -> None:
    global _descriptor, _file
    was_open = _is_open()
    opened = os.open(path, os.O_WRONLY | os.O_APPEND | flags, 0o600)
    try:
        if was_open:
            os.dup2(opened, _descriptor, inheritable=False)
        else:
            _descriptor = fcntl.fcntl(opened, fcntl.F_DUPFD_CLOEXEC, MIN_DESCRIPTOR)
        _file = os.fstat(opened)
    finally:
        os.close(opened)


def _is_open() -> bool:
    """Whether the descriptor is still ours."""
    try:
        return _file is not None and os.path.samestat(os.fstat(_descriptor), _file)
    except OSError:
        return False


def _variables(names: tuple[str, ...]) -> dict[str, str]:
    return {name: os.environ[name] for name in names if name in os.environ}


def _dump_native_crashes() -> None:
    """Enable `faulthandler`, unless the script has, or a library handles these signals.

    A Java virtual machine, for one, recovers from SIGSEGV, and would not under our handler.
    """
    global _dump_target
    if faulthandler.is_enabled() or _has_fatal_signal_handler():
        return
    target = _DumpTarget()
    _dump_target = _weakref.ref(target)
    with contextlib.suppress(RuntimeError):
        faulthandler.enable(target)
        patching.apply("python.faulthandler", _hiding_ours)


def _hiding_ours(original: patching.Function) -> patching.Function:
    return lambda: original() and _dump_target() is None


def _has_fatal_signal_handler() -> bool:
    with contextlib.suppress(OSError, IndexError, ValueError):
        with open("/proc/self/status", "rb") as status:
            caught = int(status.read().partition(b"SigCgt:")[2].split()[0], 16)
        return any(caught >> (number - 1) & 1 for number in FATAL_SIGNALS)
    return False


def _after_fork() -> None:
    """Give a child a file of its own, unless it is a rank's, such as a data loader's worker."""
    with contextlib.suppress(OSError):
        if state and not state.get("incarnation") and not _is_for_a_hook:
            _open(_folder, is_worker=True)
        else:
            _close()


os.register_at_fork(after_in_child=_after_fork)
