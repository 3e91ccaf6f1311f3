"""Wraps a built-in function, such as `sys.exit`, so that it still behaves as one.

A Python function would not do: as a class's attribute it would be passed `self`. Nor would
wrapt's proxy: some built-ins are wrapped as each process starts, where wrapt may be missing.
"""

from __future__ import annotations

import copyreg
from collections.abc import Callable
from types import BuiltinFunctionType
from typing import Any

_replaced: list[BuiltinFunctionType] = []


class _Builtin:
    """A proxy that equals a built-in function and has its attributes, but calls our wrapper."""

    def __init__(self, original: BuiltinFunctionType, wrapper: Callable[..., Any]) -> None:
        self.__wrapped__ = original
        self.__doc__, self.__module__ = original.__doc__, original.__module__
        self._wrapper = wrapper

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return BuiltinFunctionType

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __eq__(self, other: object) -> bool:
        return self.__wrapped__ == other

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._wrapper(*args, **kwargs)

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
        import pkgutil

        return pkgutil.resolve_name, (f"{function.__module__}:{function.__name__}",)
    return function.__reduce__()
