"""Turns an exception into the evidence that any Python process can give, whatever its framework.

It imports only the standard library, since a process may fail before it has imported anything.
"""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import traceback

from ...events.failure import Failure, RaisedError
from ...masking import masked
from . import chain, full_disk
from .stacks import format_stack, parse_stack, users_line

MAX_ERROR_LENGTH = 2000
MAX_FRAMES = 30
MAX_DISK_SECONDS = 3.0


def describe(error: BaseException) -> Failure:
    """Say what an exception is, where it came from, and how full the disk is if that matters.

    It never raises: if memory has run out, say, the fields that could not be filled are absent.
    """
    failure = Failure(
        how="exception", host=os.uname().nodename, pid=os.getpid(), error=type(error).__name__
    )
    with contextlib.suppress(Exception):
        failure["error"] = format_error(error, MAX_ERROR_LENGTH)
    with contextlib.suppress(Exception):
        stack = _stack_of(error)
        failure["stack"] = stack[-MAX_FRAMES:]
        if line := users_line(_stack_of(chain.origin_of(error))) or users_line(stack):
            failure["line"] = line
    with contextlib.suppress(Exception):
        errors = failure["errors"] = chain.raised_errors(error)
        if full_disk.concerns_room(errors):
            failure.update(_room_in_time(error, errors))
    return failure


def format_error(error: BaseException, max_length: int) -> str:
    """An exception's type and message, as a traceback ends, with secrets masked."""
    lines = traceback.format_exception_only(error)
    # A SyntaxError's message comes after indented lines that quote the code.
    message = next((line for line in lines if not line.startswith(" ")), lines[0])
    text: str = masked(message.strip())
    return text[:max_length]


def _stack_of(error: BaseException) -> list[str]:
    """The calls that led to an exception, and then those of a worker, if its text lists them."""
    trace = error.__traceback__
    caller = trace.tb_frame.f_back if trace else sys._getframe()
    outer = list(traceback.walk_stack(caller))[::-1] if caller else []
    printed = chain.text_of(error).rpartition(chain.TRACEBACK)[2]
    if isinstance(error, SyntaxError):
        printed = f'File "{error.filename}", line {error.lineno}, in <module>'
    return format_stack([*outer, *traceback.walk_tb(trace)]) + parse_stack(printed)


def _room_in_time(error: BaseException, errors: list[RaisedError]) -> Failure:
    """Look at the disks from another thread, which a file server that is down may never free."""
    found = Failure()

    def look() -> None:
        with contextlib.suppress(Exception):
            found.update(full_disk.room(error, errors))

    thread = threading.Thread(target=look, name="smdebug-stream-disk", daemon=True)
    thread.start()
    thread.join(MAX_DISK_SECONDS)
    return found
