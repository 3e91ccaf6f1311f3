"""Where smdebug's users import `invoke_rule` from."""

from ..compat.rule import invoke_rule

__all__ = ["invoke_rule"]
