"""Where smdebug's users import `Rule` from."""

from ..compat.rules.rule import Rule

__all__ = ["Rule"]
