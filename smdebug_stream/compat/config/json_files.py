"""Parses and validates the values in smdebug's JSON configuration files. No code in them runs."""

from __future__ import annotations

import contextlib
import json
import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from ...errors import Error
from ...rules import binding
from ..exceptions import SMDebugValueError

FOLDER = "/opt/ml/input/config"
"""Where SageMaker puts a job's configuration."""
MAX_BYTES = 1 << 20
MAX_NUMBER = 2**53
"""From here on, a float can't hold every whole number."""
_FLAGS = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False}

Parser = Callable[[Any, str], Any]
"""Converts a JSON value. Its second argument says where the value is, for an error message."""


def located(variable: str, name: str) -> str:
    """The file that a variable names, or where SageMaker puts it."""
    return os.environ.get(variable) or f"{FOLDER}/{name}"


@contextlib.contextmanager
def reading(path: str) -> Iterator[Any]:
    """Parse a JSON file. Any error inside the `with` block is prefixed with the file's path."""
    try:
        with open(path, "rb") as file:
            raw = file.read(MAX_BYTES + 1)
        if len(raw) > MAX_BYTES:
            raise Error(f"a configuration may have at most {MAX_BYTES >> 20} MB")
        yield json.loads(raw)  # it tells UTF-8, -16 and -32 apart, with or without a BOM
    except OSError as error:
        raise SMDebugValueError(f"{path} can't be read: {error.strerror}") from None
    except (json.JSONDecodeError, UnicodeError, RecursionError) as error:
        raise SMDebugValueError(f"{path} is not valid JSON: {error}") from None
    except (Error, ValueError) as error:
        raise SMDebugValueError(f"{path}: {error}") from None


def section(value: Any, keys: Mapping[str, Parser | None], where: str, path: str) -> dict[str, Any]:
    """Convert a JSON object, each value by its key's parser, if it has one.

    Keys may be in any letter case. Nulls and empty strings are left out. So are unknown keys,
    with a warning.
    """
    if not isinstance(value, Mapping | None):
        raise Error(f"{where} must be a JSON object, not {value!r:.60}")
    found = {}
    for given, item in (value or {}).items():
        try:
            key = binding.choose(str(given), keys, "key", where)
        except Error as error:
            warnings.warn(f"{path}: {error} (it is ignored)", stacklevel=2)
            continue
        if item is not None and item != "":
            parse = keys[key]
            found[key] = parse(item, f"{key} in {where}") if parse else item
    return found


# SageMaker writes every value as text, so each parser takes text as well as the JSON type.


def number(value: Any, where: str) -> float:
    with contextlib.suppress(ValueError, TypeError, OverflowError):
        if not isinstance(value, bool) and abs(float(value)) < MAX_NUMBER:
            return float(value)
    raise Error(f"{where} must be a number, not {value!r:.60}")


def whole(value: Any, where: str) -> int:
    with contextlib.suppress(Error):
        if number(value, where).is_integer():
            return int(float(value))
    raise Error(f"{where} must be a whole number, not {value!r:.60}")


def flag(value: Any, where: str) -> bool:
    word = str(value).strip().lower()
    if word not in _FLAGS:
        raise Error(f"{where} must be true or false, not {value!r:.60}")
    return _FLAGS[word]


def text(value: Any, where: str) -> str:
    return str(binding.convert(value, str, where)).strip()


def texts(value: Any, where: str) -> list[str]:
    """Parse a JSON list, or a string with commas."""
    items = value if isinstance(value, list) else str(value).split(",")
    return [str(item).strip() for item in items if str(item).strip()]


def wholes(value: Any, where: str) -> list[int]:
    return [whole(item, where) for item in texts(value, where)]


def one_of(*choices: str) -> Parser:
    return lambda value, where: binding.choose(str(value), choices, "value", where)
