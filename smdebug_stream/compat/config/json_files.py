"""Parses and validates the values in smdebug's JSON configuration files. No code in them runs."""

from __future__ import annotations

import contextlib
import json
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping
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


def located(variable: str, name: str) -> str:
    """The file that a variable names, or where SageMaker puts it."""
    return os.environ.get(variable) or f"{FOLDER}/{name}"


@contextlib.contextmanager
def reading(path: str) -> Iterator[Any]:
    """Gives the file's content, and puts its name before any error in using it."""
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


def section(value: Any, known: Iterable[str], where: str, path: str) -> dict[str, Any]:
    """A JSON object, with its keys spelt as they are known.

    Nulls and empty texts are left out. So are unknown keys, with a warning.
    """
    if not isinstance(value, Mapping | None):
        raise Error(f"{where} must be a JSON object, not {value!r:.60}")
    names = list(known)
    found = {}
    for key, item in (value or {}).items():
        try:
            found[binding.choose(str(key), names, "key", where)] = item
        except Error as error:
            warnings.warn(f"{path}: {error} (it is ignored)", stacklevel=2)
    return {key: item for key, item in found.items() if item is not None and item != ""}


# SageMaker writes every value as text, so each of these takes text as well as the JSON type.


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


def listed(value: Any) -> list[str]:
    """From a JSON list, or a text with commas."""
    items = value if isinstance(value, list) else str(value).split(",")
    return [str(item).strip() for item in items if str(item).strip()]
