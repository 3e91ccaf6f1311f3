"""Where smdebug's users import `Rule` from."""

from ..compat.rule import Rule

__all__ = ["Rule"]
