"""Reads a TOML file, within limits that are far above any real configuration's."""

from __future__ import annotations

import codecs
import re
import sys
from typing import Any

from ..errors import Error

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

MAX_MEGABYTES = 1
MAX_LEVELS = 50
MAX_DIGITS = 100
TOO_DEEP = f"keys, tables and lists may nest at most {MAX_LEVELS} deep"
TOO_LARGE = f"a whole number may have at most {MAX_DIGITS} digits"

_KEY_PART = r"""[\w-]+|"(?:[^"\\\n]|\\.)*"|'[^'\n]*'"""
_DEEP_KEY = re.compile(rf"(?:\.[ \t]*(?:{_KEY_PART})[ \t]*){{{MAX_LEVELS}}}")
"""The parser's time and memory grow with the square of a key's parts, so it must not see one."""


def read(path: str) -> dict[str, Any]:
    text = _text(path)
    if deep := _DEEP_KEY.search(text):
        line = text.count("\n", 0, deep.start()) + 1
        raise Error(f"line {line}: {TOO_DEEP}")
    try:
        tables = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise Error(f"is not valid TOML: {error}") from None
    except RecursionError:
        raise Error(TOO_DEEP) from None
    except ValueError:  # Python has a limit of its own on a number's digits
        raise Error(TOO_LARGE) from None
    _check_limits(tables, ())
    return tables


def _text(path: str) -> str:
    most_bytes = MAX_MEGABYTES << 20
    try:
        with open(path, "rb") as file:
            raw = file.read(most_bytes + 1)
    except OSError as error:
        raise Error(f"can't be read: {error.strerror}") from None
    if len(raw) > most_bytes:
        raise Error(f"a configuration may have at most {MAX_MEGABYTES} MB")
    is_wide = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = raw.decode("utf-16" if is_wide else "utf-8-sig")
    except UnicodeError as error:
        raise Error(f"is not UTF-8 text: {error}") from None
    return re.sub(r"\r\n?", "\n", text)


def _check_limits(value: Any, keys: tuple[str, ...]) -> None:
    if len(keys) > MAX_LEVELS:
        raise Error(TOO_DEEP)
    if isinstance(value, dict | list):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        for key, item in items:
            _check_limits(item, (*keys, str(key)))
    elif isinstance(value, int) and abs(value) >= 10**MAX_DIGITS:
        raise Error(f"{'.'.join(keys)}: {TOO_LARGE}")
