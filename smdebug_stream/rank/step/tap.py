"""Moved to `rank/adapter.py`."""

from ..adapter import Tap, TapListener

__all__ = ["Tap", "TapListener"]
