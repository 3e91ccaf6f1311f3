"""Attaches the monitor to a script that `run` started, when and if the script begins to train.

This runs as every Python process of the job starts, so it imports next to nothing.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any


def _quietly(action: Callable[[], object]) -> None:
    try:
        action()
    except Exception as error:
        print(f"smdebug_stream: this process is not monitored: {error!r}", file=sys.stderr)


def _watch_for_optimizers(module: ModuleType) -> None:
    """A PyTorch process trains if it makes or loads an optimizer."""
    attached = False

    def attach() -> None:
        from ..pytorch.hook import attach

        attach()

    def wrap(method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            nonlocal attached
            result = method(*args, **kwargs)
            if not attached:
                attached = True
                _quietly(attach)
            return result

        return wrapper

    for name in ("__init__", "__setstate__"):
        setattr(module.Optimizer, name, wrap(getattr(module.Optimizer, name)))


class _AfterImport:
    """Calls a function as soon as a module has been imported."""

    def __init__(self) -> None:
        self.waiting: dict[str, list[Callable[[ModuleType], object]]] = {}

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in self.waiting:
            return None
        finders = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        if spec is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = _Loader(spec.loader, lambda module: self.fire(name, module))  # type: ignore[assignment]
        return spec

    def fire(self, name: str, module: ModuleType) -> None:
        for action in self.waiting.pop(name, []):
            _quietly(functools.partial(action, module))


class _Loader:
    def __init__(self, loader: Any, done: Callable[[ModuleType], None]) -> None:
        self._loader, self._done = loader, done

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._done(module)


_finder = _AfterImport()


def when_imported(name: str, action: Callable[[ModuleType], object]) -> None:
    """Call `action` with a module once the script has imported it, which may be now or never."""
    _finder.waiting.setdefault(name, []).append(action)
    if name in sys.modules:
        _finder.fire(name, sys.modules[name])
    elif _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)


def install() -> None:
    when_imported("torch.optim.optimizer", _watch_for_optimizers)
