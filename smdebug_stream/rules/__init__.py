"""The rule engine: the `Operator` base class, running rules, configuration and alert actions.

Nothing here imports Ray.
"""

from typing import TYPE_CHECKING

from .. import lazy_exports

__all__ = ["Rule", "invoke_rule"]

# smdebug's two names are imported on first use: they bring in the store, which a rank doesn't need.
if TYPE_CHECKING:
    from .rule import Rule
    from .rule_invoker import invoke_rule
else:
    __getattr__, __dir__ = lazy_exports(
        globals(), {".rule": ("Rule",), ".rule_invoker": ("invoke_rule",)}
    )
