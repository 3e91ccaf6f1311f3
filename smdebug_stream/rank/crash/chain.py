"""Lists an exception and those that led to it.

Some of those survive only as text. A DataLoader, `tf.data`, Ray and `multiprocessing` raise a new
exception whose message holds the printed traceback of the one in their worker.
"""

from __future__ import annotations

import errno
import os
import re
import sys
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import Any

from ...events.failure import RaisedError
from ...masking import masked

MAX_CHAIN = 8
MAX_TEXT_LENGTH = 2000
MAX_PARSED_LENGTH = 200_000
TRACEBACK = "Traceback (most recent call last):"

_PRINTED_ERROR = re.compile(
    r"^([A-Za-z_][\w.<>]*)(?:: |$)(.*?)(?=^During handling of|^The above exception was|\Z)",
    re.M | re.S,
)
_CLUTTER = re.compile(
    r'\x1b\[[\d;]*m|^ *File ".*", line \d+.*(\n {4}.*)*|^Original $|^Graph execution error:$'
    r"|^Detected at node .* defined at .*|^<stack traces unavailable>|\{\{function_node \S+\}\} ",
    re.M,
)
_ERRNO = re.compile(r"(?:\[Errno |\(os error |\berrno = |Os \{ code: )(\d+)")
_FILENAME = re.compile(r"(?:\[Errno \d+\] [\w /-]+: |name = )'([^'\n]+)'")


def exceptions_of(error: BaseException) -> list[BaseException]:
    """The exception, and then its causes and its group's members, as far as Python would print."""
    found: list[BaseException] = []
    waiting = [error]
    while waiting and len(found) < MAX_CHAIN:
        latest = waiting.pop(0)
        if not any(latest is each for each in found):
            found.append(latest)
            earlier = latest.__cause__ if latest.__suppress_context__ else latest.__context__
            waiting[:0] = [*_members(latest), *([] if earlier is None else [earlier])]
    return found


def origin_of(error: BaseException) -> BaseException:
    """The exception that this one only passes on in other words, or else this one itself."""
    for earlier in exceptions_of(error)[1:]:
        caught_in = earlier.__traceback__ and earlier.__traceback__.tb_frame
        is_reworded = earlier is error.__context__ and frames_of(error)[-1:] == [caught_in]
        is_inside = earlier is error.__cause__ or any(earlier is each for each in _members(error))
        if not (is_reworded or is_inside):
            break
        error = earlier
    return error


def frames_of(error: BaseException) -> list[FrameType]:
    """The frames that the exception has passed through, the outermost first."""
    return [frame for frame, _ in traceback.walk_tb(error.__traceback__)]


def text_of(error: BaseException) -> str:
    """An exception's message, without the middle of a huge one."""
    try:
        return _shorten(str(error), MAX_PARSED_LENGTH)
    except Exception:  # its `__str__` is the script's
        return ""


def raised_errors(error: BaseException) -> list[RaisedError]:
    """Describe each exception of the chain, with secrets masked."""
    return [each for link in exceptions_of(error) for each in _with_printed(link)][:MAX_CHAIN]


def _members(error: BaseException) -> tuple[BaseException, ...]:
    is_group = "BaseExceptionGroup" in _type_names(type(error))  # or its backport
    return tuple(getattr(error, "exceptions", ())[:MAX_CHAIN]) if is_group else ()


def _with_printed(error: BaseException) -> Iterator[RaisedError]:
    own, *printed = masked(text_of(error)).split(TRACEBACK)
    described = _describe(_type_names(type(error)), own)
    if isinstance(error, OSError):
        if isinstance(error.errno, int) and error.errno in errno.errorcode:
            described["errno"] = errno.errorcode[error.errno]
        if isinstance(error.filename, str | bytes | os.PathLike):
            described["filename"] = masked(os.fsdecode(error.filename))[:MAX_TEXT_LENGTH]
    yield described
    for section in reversed(printed):
        if found := _PRINTED_ERROR.search(section):
            yield _describe(_type_names_of_printed(found[1]), found[2])


def _describe(types: list[str], text: str) -> RaisedError:
    text = re.sub(r"\n\s*\n", "\n", _CLUTTER.sub("", text)).strip()
    described = RaisedError(types=types, text=_shorten(text, MAX_TEXT_LENGTH))
    if (number := _ERRNO.search(text)) and int(number[1]) in errno.errorcode:
        described["errno"] = errno.errorcode[int(number[1])]
        if name := _FILENAME.search(text):
            described["filename"] = name[1][:MAX_TEXT_LENGTH]
    return described


def _type_names(kind: type) -> list[str]:
    return [base.__name__ for base in kind.__mro__ if base is not object]


def _type_names_of_printed(dotted: str) -> list[str]:
    """A printed exception's class has known bases only if this process has imported it too."""
    module, _, name = dotted.rpartition(".")
    kind: Any = getattr(sys.modules.get(module or "builtins"), "__dict__", {}).get(name)
    return _type_names(kind) if isinstance(kind, type) else [name]


def _shorten(text: str, length: int) -> str:
    """Cut out the middle, since many libraries say what went wrong only at the end."""
    half = length // 2 - 2
    return text if len(text) <= length else f"{text[:half]}...{text[-half:]}"
