"""Wraps a built-in function, such as `sys.exit`, so that it still behaves as one.

A Python function would not do: as a class's attribute it would be passed `self`.
"""

from __future__ import annotations

import copyreg
import pkgutil
from collections.abc import Callable
from types import BuiltinFunctionType
from typing import Any

import wrapt

_replaced: list[BuiltinFunctionType] = []


class _Builtin(wrapt.CallableObjectProxy):
    """A proxy that equals a built-in function and has its attributes, but calls our wrapper."""

    def __init__(self, original: BuiltinFunctionType, wrapper: Callable[..., Any]) -> None:
        super().__init__(original)
        self._self_wrapper = wrapper

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._self_wrapper(*args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _reduce(self.__wrapped__)

    def __copy__(self) -> _Builtin:
        return self

    def __deepcopy__(self, memo: Any) -> _Builtin:
        return self

    def __repr__(self) -> str:
        return repr(self.__wrapped__)


def proxy_for(original: BuiltinFunctionType, wrapper: Callable[..., Any]) -> Callable[..., Any]:
    """Make the proxy that replaces a built-in function.

    The script may hold a reference to the original. Pickle would refuse it, since its name now
    leads to the proxy, so a reducer is registered for it.
    """
    _replaced.append(original)
    copyreg.pickle(BuiltinFunctionType, _reduce)
    return _Builtin(original, wrapper)


def _reduce(function: BuiltinFunctionType) -> Any:
    """Pickle a built-in by its name alone, so that it loads where this package is absent."""
    if any(function is original for original in _replaced):
        return pkgutil.resolve_name, (f"{function.__module__}:{function.__name__}",)
    return function.__reduce__()
