"""Reads from a stored run how often its ranks read the tensors that take turns."""

from __future__ import annotations

import numpy as np
import pyarrow.compute as pc

from ..events.rows import Array
from ..store.run import Run

_COLUMNS = {
    "outputs": ("budget", "outputs_every"),
    "weights": ("more_signals", "weights_every"),
    "gradients": ("more_signals", "weights_every"),
}
"""For each collection that may be read in rotation, the table and column of its period."""


def periods(
    run: Run, collection: str, attempt: int | None = None, steps: range | None = None
) -> tuple[Array, Array]:
    """The training steps at which a collection was read in rotation, and each one's period.

    Steps are in order. Where ranks or attempts differ, the longest period counts.
    """
    if collection not in _COLUMNS:
        return np.zeros(0, np.int64), np.zeros(0, np.int64)
    table, column = _COLUMNS[collection]
    rows = run.table(table, ["attempt", "mode", "step", column], steps=steps)
    is_wanted = (pc.field("mode") == "train") & (pc.field(column) > 1)
    if attempt is not None:
        is_wanted &= pc.field("attempt") == attempt
    longest = rows.filter(is_wanted).group_by("step").aggregate([(column, "max")]).sort_by("step")
    return longest["step"].to_numpy(), longest[f"{column}_max"].to_numpy()
