"""Moved to `rank/full_tensors.py`."""

from ..full_tensors import RING_BYTES, chunks
from .block import Where

__all__ = ["RING_BYTES", "Where", "chunks"]
