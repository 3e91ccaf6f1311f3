"""Keeps the names in an alert's message from breaking its lines.

The first line of a message is its verdict. A layer may be called anything, and a line break in its
name would cut the verdict short, or begin a line that the rule did not write.
"""

from __future__ import annotations

import re
from collections.abc import Iterable

_BREAK = re.compile("[\n\r\v\f\x1c-\x1e\x85\u2028\u2029]")
"""Every character at which `str.splitlines` splits."""
_SEPARATOR = re.compile("[/.:]")


def on_one_line(text: str) -> str:
    """Escape each line break, as in a Python string."""
    return _BREAK.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def with_names_on_one_line(message: str, names: Iterable[str]) -> str:
    """Escape the line breaks of these names in a message, also of their parts, such as a layer."""
    broken = sorted(filter(_BREAK.search, names), key=len, reverse=True)
    parts = [part for name in broken for part in _SEPARATOR.split(name) if part.strip()]
    for name in (*broken, *parts):
        message = message.replace(name, on_one_line(name))
    return message
