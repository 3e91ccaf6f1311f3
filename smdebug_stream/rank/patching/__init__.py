"""Monkey-patches other libraries' functions, as `table.py` lists them.

No other module replaces a function of another library for good.

To wrap something, add a row to the table, and apply it under the row's name:

    def timed(original):
        def wrapper(*args, **kwargs):
            ...
            return original(*args, **kwargs)

        return wrapper

    patching.apply("torch.backward", timed)

A row is applied once, and stays. So a wrapper must pass straight through while nothing is being
recorded, and must let no error of ours out.

A wrapper takes the original's name, signature and source, and pickles by that name. TorchScript
compiles the original in its place. It stays a plain function, since torch.compile and AutoGraph can
follow those and no proxy object.

A target that is missing is never skipped in silence: see `report_missing`.
"""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

from .after_import import when_imported
from .builtin_proxy import proxy_for
from .table import PATCHES

Function = Callable[..., Any]
Wrap = Callable[[Function], Function]
"""Given the original, makes the function that takes its place."""

_ROW = "_smdebug_stream_patch"
"""The attribute of a wrapper that names its row."""
_applied: set[str] = set()
_actions: dict[str, dict[str, Callable[..., object]]] = {}
"""By row, and by their names: as a row is applied once, so each action is added once."""
_missing: dict[str, str] = {}
"""For each target that was not found, the sentence that tells the user."""
_report: Callable[[str], object] | None = None


def apply(name: str, wrap: Wrap, only_if: Callable[[ModuleType], bool] | None = None) -> None:
    """Wrap each of the row's targets once its module is imported, which may be now or never.

    `only_if` gets the module, and may decline it: Keras on another backend, say.
    """
    if name in _applied:
        return
    _applied.add(name)

    def patch(target: str, module: ModuleType) -> None:
        if only_if is None or only_if(module):
            _patch(module, target.partition(":")[2], name, target, wrap)

    for target in PATCHES[name].targets:
        module_name = target.partition(":")[0]
        when_imported(module_name, functools.partial(patch, target))
        package, _, last = module_name.rpartition(".")
        if last.startswith("_"):
            when_imported(package, functools.partial(_check_module, module_name, name, target))


def call_before(name: str, action: Callable[..., object]) -> None:
    """Have each of the row's targets call `action` first, with its positional arguments.

    A row may have several actions. An error in one is ignored, so the target always runs.
    """
    actions = _actions.setdefault(name, {})
    actions.setdefault(action.__qualname__, action)

    def wrap(original: Function) -> Function:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            for each in list(actions.values()):
                with contextlib.suppress(Exception):
                    each(*args)
            return original(*args, **kwargs)

        return wrapper

    apply(name, wrap)


def apply_to(owner: type, name: str, wrap: Wrap) -> None:
    """Wrap the row's methods on a class that is made at run time, and so has no path."""
    for target in PATCHES[name].targets:
        method = target.rpartition(".")[2]
        _patch(owner, method, name, target, wrap)


def function(name: str) -> Function | None:
    """Look up the one target of a row that we call, and don't wrap. Its module must be imported."""
    [target] = PATCHES[name].targets
    module_name, _, path = target.partition(":")
    found = find(sys.modules[module_name], path)
    if found is None and target not in _missing:
        _note_missing(name, target)
    return getattr(*found) if found else None


def report_missing(report: Callable[[str], object] | None) -> None:
    """Have `report` called with a sentence for each missing target, past and future."""
    global _report
    _report = report
    if report:
        for sentence in list(_missing.values()):
            report(sentence)


def is_missing(name: str) -> bool:
    """Whether any target of this row has been found to be missing."""
    return any(target in _missing for target in PATCHES[name].targets)


def find(root: Any, path: str) -> tuple[Any, str] | None:
    """The owner and the name of the function at a target's path, or None if there is none."""
    *steps, choices = path.split(".")
    owner = root
    for step in steps:
        owner = getattr(owner, step, None)
        if owner is None:
            return None
    for attribute in choices.split("|"):
        if _has_function(owner, attribute):
            return owner, attribute
    return None


def _has_function(owner: Any, attribute: str) -> bool:
    if isinstance(owner, type):  # getattr would also find the metaclass's `__call__`
        if not any(attribute in vars(base) for base in owner.__mro__):
            return False
    return callable(getattr(owner, attribute, None))


def _check_module(module_name: str, name: str, target: str, package: ModuleType) -> None:
    """Report a private module that has moved, since its patch would otherwise wait in silence."""
    from importlib.machinery import PathFinder

    if PathFinder.find_spec(module_name, package.__path__) is None:
        _note_missing(name, target)


def _patch(root: Any, path: str, name: str, target: str, wrap: Wrap) -> None:
    found = find(root, path)
    if found is None:
        _note_missing(name, target)
        return
    owner, attribute = found
    original = getattr(owner, attribute)
    if getattr(original, _ROW, None) == name:
        return  # it is wrapped already, or inherited from a class where it is
    if isinstance(original, BuiltinFunctionType):
        setattr(owner, attribute, proxy_for(original, wrap(original)))
        return
    import wrapt  # It takes longer to import than Python takes to start, so not at the top.

    factory: Any = _make_wrapper  # wrapt's types expect a proxy, but it installs any object
    wrapt.wrap_object(owner, attribute, factory, (wrap, name, owner, attribute))


def _note_missing(name: str, target: str) -> None:
    dotted = target.replace(":", ".").replace("|", " or ")
    sentence = f"This version of the library has no {dotted}, so {PATCHES[name].lost}."
    _missing[target] = sentence
    if _report:
        _report(sentence)


def _make_wrapper(
    original: Function, wrap: Wrap, name: str, owner: Any, attribute: str
) -> Function:
    """Build the wrapper, and give it the original's name, signature and source."""
    import inspect

    wrapper: Any = wrap(original)
    functools.update_wrapper(wrapper, original)
    setattr(wrapper, _ROW, name)
    if not hasattr(original, "__wrapped__"):  # which getfullargspec ignores, and signature follows
        with contextlib.suppress(TypeError, ValueError):
            wrapper.__signature__ = inspect.signature(original)
    if not _is_defined_in(owner, attribute, wrapper):
        # Pickle stores a function's name, and checks that the name leads back to the function.
        if isinstance(owner, type):
            wrapper.__module__ = owner.__module__
            wrapper.__qualname__ = f"{owner.__qualname__}.{attribute}"
        else:
            wrapper.__module__ = owner.__name__
            wrapper.__qualname__ = attribute
    elif isinstance(owner, ModuleType) and isinstance(original, FunctionType):
        _keep_picklable(original, wrapper)
    _keep_scriptable(original, wrapper)
    return wrapper


def _keep_picklable(original: FunctionType, wrapper: Any) -> None:
    """Give the original a name that still leads to it, since a script may have imported it.

    In a process that has wrapped nothing, `function.__call__` calls the same function.
    """
    wrapper.__call__ = original
    original.__qualname__ += ".__call__"


def _keep_scriptable(original: Function, wrapper: Any) -> None:
    """TorchScript knows some functions as operators, by their id, and compiles the others."""
    operators = getattr(sys.modules.get("torch.jit._builtins"), "_builtin_table", None) or {}
    if id(original) in operators:
        operators[id(wrapper)] = operators[id(original)]
    vars(wrapper).setdefault("__prepare_scriptable__", lambda: original)


def _is_defined_in(owner: Any, attribute: str, function: Function) -> bool:
    """False if the owner has only inherited or imported the function."""
    home = sys.modules.get(function.__module__)
    return find(home, function.__qualname__) == (owner, attribute)
