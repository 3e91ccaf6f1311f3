"""Prints messages and progress bars on standard error.

All text is escaped, so that a user's text, such as a layer's name, can't control the terminal.
"""

from __future__ import annotations

import codecs
import contextlib
import io
import os
import re
import sys
from collections.abc import Iterable, Iterator
from typing import TextIO, TypeVar

from ..events.one_line import on_one_line
from ..events.records import Alert
from . import wording

T = TypeVar("T")

PREFIX = "smdebug-stream"
_CONTROL = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]")
"""Control characters but the newline, and those that break a line or change its direction."""
_COLOURS = {"critical": "1;31", "warning": "1;33", "info": "36", "resolved": "32"}
"""ANSI codes: bold red, bold yellow, cyan and green."""
_PLAINER = str.maketrans("▁▂▃▄▅▆▇█░×◀✓·…", "_.,-=+*#:x<+|~")
"""ASCII substitutes for the characters that `watch` draws with."""


def show_any_character() -> None:
    """Make stdout and stderr substitute any character that their encoding lacks."""

    def replace(error: UnicodeError) -> tuple[str, int]:
        assert isinstance(error, UnicodeEncodeError)
        lacking = error.object[error.start : error.end].translate(_PLAINER)
        return lacking.encode("ascii", "backslashreplace").decode(), error.end

    codecs.register_error(PREFIX, replace)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors=PREFIX)


def printable(text: str) -> str:
    """Spell out each control character but the newline, as in a Python string."""
    return _CONTROL.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def printable_line(text: str) -> str:
    """Like `printable`, with line breaks spelt out too. It is for text that holds users' names."""
    return printable(on_one_line(text))


def alert_text(alert: Alert, stream: TextIO) -> str:
    """An alert with its severity and rule, in colour if `stream` is a terminal."""
    level = wording.level(alert)
    label = printable_line(f"{level.upper()} {alert.rule}")
    if stream.isatty() and not os.environ.get("NO_COLOR"):
        label = f"\x1b[{_COLOURS.get(level, '0')}m{label}\x1b[0m"
    attempt = f" (attempt {alert.attempt})" if alert.attempt else ""
    return f"{label}{attempt}: " + printable(wording.message(alert)).replace("\n", "\n    ")


def _write(text: str) -> None:
    with contextlib.suppress(OSError, ValueError):  # a closed pipe must not stop the monitor
        sys.stderr.write(f"{PREFIX}: {text}\n")
        sys.stderr.flush()


def say(text: str) -> None:
    """Print a message of one line."""
    _write(printable_line(text))


def show(lines: list[str]) -> None:
    """Print several lines as one message, with all but the first indented."""
    _write("\n  ".join(map(printable_line, lines)))


def show_alert(alert: Alert) -> None:
    _write(alert_text(alert, sys.stderr))


def track(items: Iterable[T], what: str, total: int | None = None) -> Iterator[T]:
    """Yield the items, with a progress bar if standard error is a terminal."""
    if not sys.stderr.isatty():
        yield from items
        return
    from rich.console import Console
    from rich.progress import Progress

    # What is printed meanwhile goes above the bar, unless it is meant for a pipe.
    redirect = sys.stdout.isatty()
    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=redirect) as bar:
        yield from bar.track(items, total, description=what)
