"""Where smdebug's users import `invoke_rule` from."""

from ..compat.rules.rule import invoke_rule

__all__ = ["invoke_rule"]
