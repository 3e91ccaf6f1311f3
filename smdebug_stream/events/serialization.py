"""Converts typed values to and from JSON, for messages and stored files alike.

msgspec checks the types, but the standard library writes the text. Its dialect has NaN, lone
surrogates and huge integers, as users' values do.
"""

from __future__ import annotations

import functools
import json
from typing import Any

import msgspec
import numpy as np

_ENCODER = json.JSONEncoder(separators=(",", ":"), check_circular=False)


def to_builtins(value: Any) -> Any:
    """Convert a value to the dicts, lists and scalars that JSON can hold."""
    return msgspec.to_builtins(value, enc_hook=from_numpy)


def from_builtins(value: Any, expected: Any) -> Any:
    """Convert parsed JSON to the expected type. Raises `ValueError` if it doesn't fit."""
    try:
        return msgspec.convert(value, expected, strict=False)
    except OverflowError as error:
        raise ValueError(str(error)) from None


def to_json(value: Any) -> bytes:
    return _ENCODER.encode(to_builtins(value)).encode()


def from_json(text: bytes | memoryview, expected: Any) -> Any:
    """Parse JSON as the expected type. Raises `ValueError` if it is malformed or doesn't fit."""
    try:
        return _strict_decoder(expected).decode(text)
    except (ValueError, RecursionError):  # it may be in the standard library's dialect
        return from_builtins(json.loads(bytes(text)), expected)


@functools.cache
def _strict_decoder(expected: Any) -> msgspec.json.Decoder[Any]:
    """A decoder that takes only strict JSON, in a third of the standard library's time."""
    return msgspec.json.Decoder(expected, strict=False)


def from_numpy(value: Any) -> Any:
    """The `enc_hook` with which msgspec encodes NumPy's arrays and scalars."""
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    raise TypeError(f"a {type(value).__name__} can't be sent or stored")
