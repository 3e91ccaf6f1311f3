"""The built-in rules, one to a file. They use the public API alone, as anyone's rules do."""

import importlib
import pkgutil

from smdebug_stream import Operator

_RULES = {
    name: value
    for found in pkgutil.iter_modules(__path__)
    if not found.name.startswith("_")
    for name, value in vars(importlib.import_module(f"{__name__}.{found.name}")).items()
    if isinstance(value, type) and issubclass(value, Operator) and value.__module__ == f"{__name__}.{found.name}"
    if not name.startswith("_")
}
globals().update(_RULES)
__all__ = sorted(_RULES)
