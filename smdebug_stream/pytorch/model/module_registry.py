"""A registry of weak references to all the modules and optimizers of this process.

A forward pass shows a model, but not always all of it: the script may call `model.forward(x)`, call
a container's children one by one, or bypass its DDP. So modules are also noted as they are built,
copied or unpickled.

Under `run` the registry starts as torch is imported, and so misses nothing. It runs in processes
that never train, and imports next to nothing. A hook that is made without `run` starts it late.
Only then is the heap scanned, once, for what the script has made already.
"""

from __future__ import annotations

import gc
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch.nn import Module
from torch.nn.modules.module import (
    register_module_module_registration_hook,
    register_module_parameter_registration_hook,
)
from torch.optim import Optimizer

from ...rank import patching
from ...rank.patching.dynamo import not_compiled

_known: WeakValueDictionary[int, Module | Optimizer] = WeakValueDictionary()
"""By id, since a module need not be hashable."""
_started = False
may_have_missed = False
"""Whether it started late, and `gc.freeze()` had hidden part of the heap."""


def start(late: bool = False) -> None:
    global _started, may_have_missed
    if _started:
        return
    _started = True
    register_module_module_registration_hook(_on_registration)
    register_module_parameter_registration_hook(_on_registration)
    patching.apply("torch.module_registry", _then_add)
    if late:
        may_have_missed = gc.get_freeze_count() > 0
        for item in gc.get_objects():
            if issubclass(type(item), Module | Optimizer):  # isinstance would wake lazy proxies
                add(item)


def add(item: Module | Optimizer) -> bool:
    """Add a module or an optimizer, and return whether it is new."""
    if id(item) in _known:
        return False
    _known[id(item)] = item
    return True


def modules() -> list[Module]:
    return [item for item in _alive() if isinstance(item, Module) and "_modules" in vars(item)]


def optimizers() -> list[Optimizer]:
    return [
        item for item in _alive() if isinstance(item, Optimizer) and "param_groups" in vars(item)
    ]


def _alive() -> list[Module | Optimizer]:
    items = (reference() for reference in _known.valuerefs())  # a copy: other threads may add
    return [item for item in items if item is not None]


@not_compiled
def _on_registration(module: Module, name: str, member: Any) -> None:
    if not torch.compiler.is_compiling():
        _known[id(module)] = module


def _then_add(original: patching.Function) -> patching.Function:
    @not_compiled
    def wrapper(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = original(self, *args, **kwargs)
        if not torch.compiler.is_compiling():
            _known[id(self)] = self
        return result

    return wrapper
