"""The built-in rules, in folders by subject. They use only the public API, as a user's rules do.

Every public `Operator` class in a file below this package is registered automatically.
"""

import importlib
import pkgutil
from collections.abc import Iterator

from smdebug_stream import Operator


def _find_rules() -> Iterator[tuple[str, type[Operator]]]:
    """Every rule defined below this package, except in files and classes that start with "_"."""
    for found in pkgutil.walk_packages(__path__, f"{__name__}."):
        if "._" in found.name:
            continue
        for name, value in vars(importlib.import_module(found.name)).items():
            is_rule = isinstance(value, type) and issubclass(value, Operator)
            if is_rule and value.__module__ == found.name and not name.startswith("_"):
                yield name, value


_RULES = dict(_find_rules())
globals().update(_RULES)
__all__ = sorted(_RULES)
