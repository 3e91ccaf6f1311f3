"""Reads a process file, and says what it shows about the death of its process."""

from __future__ import annotations

import ast
import contextlib
import re
import signal
import sys
from pathlib import Path
from typing import NamedTuple

from ... import PACKAGE_FOLDER
from ...events.failure import Failure
from ...masking import masked
from ...rank.crash.process_state import ProcessState
from ...rank.crash.stacks import users_line

MAX_FRAMES = 30
FATAL_ERRORS = {
    "Segmentation fault": "SIGSEGV",
    "Bus error": "SIGBUS",
    "Aborted": "SIGABRT",
    "Floating point exception": "SIGFPE",
    "Floating-point exception": "SIGFPE",  # since Python 3.13
    "Illegal instruction": "SIGILL",
}
"""`faulthandler`'s names for the signals."""
ENDED_BY_OTHERS = ("SIGTERM", "SIGINT", "SIGHUP", "SIGPIPE")
_FATAL_ERROR = re.compile(r"^Fatal Python error: (.*)", re.M)
_THREAD = re.compile(r"^(Current thread|Thread) 0x([0-9a-f]+).*\n((?:  .*\n?)*)", re.M)
_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)', re.M)
_ESCAPE = re.compile(r"\\(?:x[0-9a-f]{2}|u[0-9a-f]{4}|U[0-9a-f]{8})")


class ProcessRecord(NamedTuple):
    """The contents of a process file."""

    state: ProcessState
    dump: str
    """What `faulthandler` wrote."""

    @classmethod
    def parse(cls, content: bytes) -> ProcessRecord:
        state: ProcessState = {}
        dump = []
        for line in content.decode(errors="replace").splitlines():
            if line.startswith("{"):
                with contextlib.suppress(SyntaxError, ValueError, TypeError):  # it was cut short
                    state.update(ast.literal_eval(line))
            else:
                dump.append(line)
        return cls(state, "\n".join(dump))

    def death(self) -> Failure:
        """The evidence about a process that has ended, and did not say why."""
        state = self.state
        found: Failure = {"how": "vanished", "host": state["host"], "pid": state["pid"]}
        found.update(state.get("host_errors", {}))
        found.update(_native_crash(self.dump, state["thread"]))
        if (status := state.get("status")) is not None and "signal" not in found:
            found.update({"signal": _signal_name(-status)} if status < 0 else {"status": status})
        if found.get("signal", "SIGKILL") != "SIGKILL":  # the killer's victim was another process
            found.pop("oom_killed", None)
        return found

    def crash(self, is_helper: bool) -> tuple[float, Failure] | None:
        """The time and the data of the "crash" event, if the process has failed and is no rank."""
        state, status = self.state, self.state.get("status")
        if status == 0 or state.get("incarnation") or state.get("has_reported"):
            return None
        is_helper = is_helper and "actor" not in state
        exits_with, failure = state.get("exits_with"), state.get("failure")
        # As one worker exits, its launcher may end it for another's failure.
        if failure and (exits_with is None or status in (None, exits_with, -signal.SIGTERM)):
            found: Failure = {**failure, **state.get("host_errors", {}), "how": "exception"}
            if own_status := exits_with or status:
                found["status"] = own_status
            when = state["failed_at"]
        else:
            found, when = self.death(), state["ended"]
            has_failed = found.get("status") or found.get("signal", "SIGINT") not in ENDED_BY_OTHERS
            if not has_failed or (is_helper and found.get("signal") not in FATAL_ERRORS.values()):
                return None
        if is_helper or _passes_on_a_status(found):
            found["helper"] = True
        if "actor" in state:
            found["actor"] = state["actor"]
        return when, found


def read_record(path: Path) -> ProcessRecord:
    try:
        return ProcessRecord.parse(path.read_bytes())
    except OSError:
        return ProcessRecord({}, "")


def _passes_on_a_status(failure: Failure) -> bool:
    """Whether a launcher's process exits as its worker did, as horovodrun's and DeepSpeed's do."""
    is_bare_exit = re.fullmatch(r"SystemExit: -?\d+", failure.get("error", ""))
    is_in_a_library = any("-packages/" in call for call in failure.get("stack", [])[-1:])
    return bool(is_bare_exit) and is_in_a_library and "line" not in failure


def _native_crash(dump: str, training_thread: int) -> Failure:
    """The signal in a dump, and the stack of the thread that crashed, or else the training one."""
    header = _FATAL_ERROR.search(dump)
    if not header or header[1] not in FATAL_ERRORS:
        return {}
    found: Failure = {"signal": FATAL_ERRORS[header[1]]}
    current, training = [], []
    for label, thread, frames in _THREAD.findall(dump):
        if label == "Current thread":
            current = _stack(frames)
        if int(thread, 16) == training_thread:
            training = _stack(frames)
    if stack := current or training:
        found["stack"] = stack[-MAX_FRAMES:]
        if not current:
            found["native_thread"] = True
        if line := users_line(stack) or users_line(training):
            found["line"] = line
    return found


def _stack(frames: str) -> list[str]:
    lines = [f"{file}:{line} in {name}" for file, line, name in _FRAME.findall(frames)[::-1]]
    lines = [_ESCAPE.sub(_unescaped, line) for line in lines]
    stack: list[str] = masked([line for line in lines if not line.startswith(PACKAGE_FOLDER)])
    return stack


def _unescaped(escape: re.Match[str]) -> str:
    code = int(escape[0][2:], 16)
    return chr(code) if code <= sys.maxunicode and chr(code).isprintable() else escape[0]


def _signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"
