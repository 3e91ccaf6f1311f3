"""The Operator contract, its runner, the configuration, and actions. No Ray."""

import importlib
from typing import Any

_MODULES = {"Rule": "rule", "invoke_rule": "rule_invoker"}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    """smdebug's two names, on first use: they bring in the store, which a rank does without."""
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
