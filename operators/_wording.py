"""Phrases for alerts' messages."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from smdebug_stream import Operator


def and_more(names: Sequence[str] | np.ndarray, what: str = "more") -> str:
    """The first name, and how many others there are."""
    if len(names) == 1:
        return str(names[0])
    return f"{names[0]} and {len(names) - 1} {what}"


def on_ranks(ranks: Sequence[int]) -> str:
    """The phrase " on rank 1", with its leading space, or "" if no rank is blamed."""
    return f" on {Operator.name_ranks(ranks)}" if ranks else ""


def in_ms(seconds: float, decimals: int = 0) -> str:
    return f"{seconds * 1000:.{decimals}f} ms"
