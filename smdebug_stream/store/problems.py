"""Moving to `manifest`."""

from .manifest import add_problems as add
from .manifest import problems_in as listed_in

__all__ = ["add", "listed_in"]
