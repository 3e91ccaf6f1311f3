"""Builds a dataclass from a TOML table, with errors that name the key and what is wrong with it.

msgspec checks and converts each value. This module walks the tables and lists around the values,
because a configuration is more lenient than msgspec is: keys may be spelt in any case and with `-`
or `_`, one value stands for a list of one, and a mistyped key gets a hint. A user's rule may have
annotations of any type, and values for the types that TOML lacks are passed on as they are.
"""

from __future__ import annotations

import contextlib
import difflib
import math
import re
import types
import typing
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import MISSING, Field, fields, is_dataclass
from typing import Any, TypeVar

import msgspec

from ..errors import Error

T = TypeVar("T")

MAX_QUOTE_LENGTH = 60
_IN_WORDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}
_TRUTH = {"true": True, "false": False}


def choose(given: str, known: Iterable[str], what: str, where: str = "") -> str:
    """The known name that matches `given`, ignoring case, "-" and "_". Raises if none does."""
    names = {_folded(name): name for name in known}
    if _folded(given) in names:
        return names[_folded(given)]
    if near := difflib.get_close_matches(_folded(given), names, n=1):
        hint = f"did you mean {names[near[0]]!r}?"
    else:
        hint = f"choose from {', '.join(sorted(names.values()))}"
    prefix = f"{where}: " if where else ""
    raise Error(f"{prefix}unknown {what} {_quoted(given)}; {hint}")


def parameters(cls: Any) -> list[Field[Any]]:
    return [field for field in fields(cls) if field.init]


def table(value: Any, known: Iterable[str], where: str, what: str = "key") -> dict[str, Any]:
    """A table with its keys checked and spelt as they are known."""
    names = list(known)
    checked: dict[str, Any] = {}
    for key, item in _as_table(value, where).items():
        name = choose(key, names, what, where)
        if name not in checked:
            checked[name] = item
        elif _can_be_merged(checked[name], item):  # as [rules.a] and [Rules.b] can
            checked[name] = checked[name] | item
        else:
            raise Error(f"{where}: {name} is given twice, in different spellings")
    return checked


def bind(cls: type[T], values: Any, where: str) -> T:
    given = table(values, (field.name for field in parameters(cls)), where)
    for field in parameters(cls):
        has_default = field.default is not MISSING or field.default_factory is not MISSING
        if field.name not in given and not has_default:
            raise Error(f"{where}: {field.name} must be set")
    try:
        hints = typing.get_type_hints(cls)
    except (NameError, TypeError):  # an annotation names what only a type checker imports
        hints = {}
    arguments = {
        name: convert(value, hints.get(name, Any), f"{where}.{name}")
        for name, value in given.items()
    }
    try:
        return cls(**arguments)
    except Exception as error:
        raise refusal(error, where) from None


def refusal(error: Exception, where: str) -> Error:
    """Turn an exception from a configured object into an `Error` that names its table."""
    if isinstance(error, Error):
        return error
    return Error(f"{where}: {error if isinstance(error, ValueError) else repr(error)}")


def convert(value: Any, kind: Any, where: str) -> Any:
    origin = typing.get_origin(kind) or kind
    inner = typing.get_args(kind)
    if origin in (typing.Union, types.UnionType):
        return _first_that_fits(value, inner, where)
    if origin is typing.Literal:
        return value if value in inner else choose(str(value), map(str, inner), "value", where)
    if origin in (tuple, list, Sequence):
        items = _items(value, inner[0] if inner else Any, where)
        return items if origin is list else tuple(items)
    if origin in (dict, Mapping):
        entries = _as_table(value, where).items()
        of_values = inner[1] if inner else Any
        return {key: convert(item, of_values, f"{where}.{key}") for key, item in entries}
    if not isinstance(kind, type):
        return value
    if is_dataclass(kind):
        return bind(kind, value, where)
    return _scalar(value, kind, where) if kind in _IN_WORDS else value


def _scalar(value: Any, kind: type, where: str) -> Any:
    """Convert a bool, number or string.

    msgspec's own lax mode would take "1" for true, and refuse 1e18 as a whole number.
    """
    if kind is bool and isinstance(value, str):
        value = _TRUTH.get(value.lower(), value)
    if kind is int and isinstance(value, float) and value.is_integer():
        value = int(value)
    is_nan = isinstance(value, float) and math.isnan(value)
    if not is_nan:
        with contextlib.suppress(msgspec.ValidationError):
            return msgspec.convert(value, kind)
    raise Error(f"{where} must be {_IN_WORDS[kind]}, not {_quoted(value)}")


def _first_that_fits(value: Any, kinds: Sequence[Any], where: str) -> Any:
    *others, last = (kind for kind in kinds if kind is not types.NoneType)
    for kind in others:
        try:
            return convert(value, kind, where)
        except Error:
            continue
    return convert(value, last, where)


def _items(value: Any, kind: Any, where: str) -> list[Any]:
    items = value if isinstance(value, list | tuple) else [value]
    return [convert(item, kind, f"{where}[{index}]") for index, item in enumerate(items)]


def _as_table(value: Any, where: str) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise Error(f"{where} must be a table, not {_quoted(value)}")
    return value


def _can_be_merged(first: Any, second: Any) -> bool:
    return isinstance(first, dict) and isinstance(second, dict) and first.keys().isdisjoint(second)


def _folded(name: str) -> str:
    return name.strip().lower().replace("-", "").replace("_", "")


def _quoted(value: Any) -> str:
    """Quote a value for an error. Of a URL only the scheme is shown, as it may hold a secret."""
    return re.sub(r"://.*", "://…", repr(value))[:MAX_QUOTE_LENGTH]
