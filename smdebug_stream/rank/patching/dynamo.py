"""Keeps torch.compile from compiling our own functions."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from types import CodeType, ModuleType
from typing import Any, TypeVar

from .after_import import when_imported

_Function = TypeVar("_Function", bound=Callable[..., Any])
_skipped: set[CodeType] = set()


def not_compiled(function: _Function) -> _Function:
    """Stop Dynamo from compiling this function as a frame of its own. It may still inline it."""
    code = function.__code__
    if code not in _skipped:
        _skipped.add(code)
        when_imported("torch._dynamo", functools.partial(_skip, code))
    return function


def _skip(code: CodeType, dynamo: ModuleType) -> None:
    with contextlib.suppress(AttributeError):
        dynamo.eval_frame.skip_code(code)
