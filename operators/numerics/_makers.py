"""Finds whose code made a non-finite value, if the first layer that shows it only passed it on."""

from __future__ import annotations

import numpy as np

from smdebug_stream import Step


def enclosing_maker(step: Step, output: str, rank: int) -> str | None:
    """The output of the innermost module around that layer whose own input was finite."""
    row = int(np.searchsorted(step.ranks, rank))
    collection, _, name = output.partition("/")
    path = name.partition(":")[0]
    if collection != "outputs" or step.outputs_every[row] > 1 or not _got_them(step, path, row):
        return None
    outputs = step.select("outputs/*")
    is_later = outputs.order[row] > step[output].order[row]
    later = outputs.names[is_later][np.argsort(outputs.order[row][is_later])]
    for candidate in later:
        outer = candidate.partition("/")[2].partition(":")[0]
        if path.startswith(f"{outer}.") and not _got_them(step, outer, row):
            return str(candidate)
    return str(later[-1]) if len(later) else None  # the model itself returns last


def _got_them(step: Step, path: str, row: int) -> bool:
    name = f"layer_inputs/{path}"
    return name in step and bool(step[name].non_finite[row])
