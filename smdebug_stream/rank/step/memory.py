"""Moved to `process_stats.py`."""

from .process_stats import Memory

__all__ = ["Memory"]
