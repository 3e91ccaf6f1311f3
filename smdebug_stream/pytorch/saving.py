"""Offers the tensors of registered modules to a hook's collections, under smdebug's names."""

from __future__ import annotations

import functools
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.nn import Module
from torch.nn.parameter import is_lazy

from ..compat.saver import Saver
from .probe import hold


def _tensors(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _tensors(item)


class Saving:
    def __init__(self, saver: Saver) -> None:
        self._saver = saver
        self._roots: WeakKeyDictionary[Module, str] = WeakKeyDictionary()
        self._names: WeakKeyDictionary[Module, str] = WeakKeyDictionary()
        self._parameters: dict[int, str] = {}
        self._counts = Counter[str]()

    def register(self, root: Module) -> None:
        self._roots[root] = type(root).__name__
        for path, module in root.named_modules():
            self._names.setdefault(module, path or self._roots[root])

    def begin(self) -> None:
        """A step begins at which something is saved."""
        self._counts.clear()
        self._parameters.clear()
        for collection in self._saver.now.due:
            for known, side in collection.modules:
                if (module := known()) is not None and module in self._names:
                    collection.include(f"^{re.escape(self._names[module])}_{side}_")
        for root, prefix in self._roots.items():
            for path, parameter in root.named_parameters():
                if not is_lazy(parameter):
                    name = self._parameters[id(parameter)] = f"{prefix}_{path}"
                    self._offer(name, parameter)

    def on_output(self, module: Module, args: Any, output: Any) -> None:
        if self._saver.now.due and (name := self._names.get(module)):
            self.number(f"{name}_input", args)
            self.number(f"{name}_output", output)

    def on_gradient(self, parameter: torch.Tensor) -> None:
        if (name := self._parameters.get(id(parameter))) and parameter.grad is not None:
            self._offer(f"gradient/{name}", parameter.grad)

    def number(self, stem: str, value: Any) -> None:
        """The numbers go on rising if a module is called again in the step."""
        for tensor in _tensors(value):
            self._offer(f"{stem}_{self._counts[stem]}", tensor)
            self._counts[stem] += 1

    def _offer(self, name: str, tensor: torch.Tensor) -> None:
        self._saver.offer(name, functools.partial(hold, tensor))
