"""Post-import hooks, which let us patch a library without importing one that the script has not.

wrapt has such hooks too. But this runs as each Python process of a job starts, and importing wrapt
takes several times as long as starting Python.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

_said: set[str] = set()


def quietly(action: Callable[[], object]) -> None:
    """Run `action`. An error is logged once, and never reaches the script."""
    try:
        action()
    except Exception as error:
        if repr(error) not in _said:
            _said.add(repr(error))
            from ...job_log import log  # not at the top: every process of a job imports this file

            log.warning("smdebug_stream: this process is not monitored: %r", error)


class _AfterImport:
    """A `sys.meta_path` finder that lets the others find a module, and wraps their loader."""

    def __init__(self) -> None:
        self.waiting: dict[str, list[Callable[[ModuleType], object]]] = {}
        self._finding: set[str] = set()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in self.waiting or name in self._finding:
            return None
        self._finding.add(name)  # another finder of this kind may ask us in turn
        try:
            spec = self._ask_the_others(name, path, target)
        finally:
            self._finding.discard(name)
        if spec is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = _Loader(spec.loader, functools.partial(self.fire, name))
        return spec

    def _ask_the_others(self, name: str, path: Any, target: Any) -> Any:
        for finder in sys.meta_path:
            if finder is not self and hasattr(finder, "find_spec"):
                if spec := finder.find_spec(name, path, target):
                    return spec
        return None

    def fire(self, name: str, module: ModuleType) -> None:
        for action in self.waiting.pop(name, []):
            quietly(functools.partial(action, module))


class _Loader:
    """Runs a callback after the real loader has executed a module. The module never sees it."""

    def __init__(self, loader: Any, done: Callable[[ModuleType], None]) -> None:
        self._loader = loader
        self._done = done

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
