"""How late each rank came to one step's gradient exchange, and how much of that is its own."""

from __future__ import annotations

import numpy as np

from smdebug_stream import Step

WORK = ("input", "forward", "backward", "optimizer")
REFERENCE = 0.75
"""Ranks are compared with the one at this quantile of the waits, so most of them may be slow."""

GAP = 0
"""Seconds that the rank waited less than the reference did."""
OWN_GAP = 1
"""What remains of the gap if the scheduler is blamed for all that it could have caused."""
LIMIT = 2
"""The gap above which the rank is late."""
DURATION = 3
DESCHEDULED = 4
OWN_WORK = slice(5, 5 + len(WORK))
USUAL_WORK = slice(OWN_WORK.stop, OWN_WORK.stop + len(WORK))
"""Seconds in each phase of WORK: the rank's, and the median of the ranks that were on time."""
COLUMNS = USUAL_WORK.stop


def measure(step: Step, min_share: float, min_seconds: float) -> np.ndarray:
    """[rank of the world, column]. A rank that is missing, or in no group, has zeros."""
    table = np.zeros((step.world_size, COLUMNS))
    computed = step.phases["forward"] + step.phases["backward"] > 0
    for group in step.data_groups:
        # A rank that ran out of data under DDP.join only shadows the others.
        rows = group[computed[group]] if computed[group].any() else group
        table[step.ranks[rows]] = _in_group(step, rows, min_share, min_seconds)
    return table


def _in_group(step: Step, rows: np.ndarray, min_share: float, min_seconds: float) -> np.ndarray:
    phases = np.stack([step.phases[phase][rows] for phase in WORK], axis=1)
    work = phases.sum(axis=1)
    # The monitor's time counts as waiting, so that no rank is late through it.
    sync = step.phases["sync"][rows]
    wait = sync + np.clip(step.duration[rows] - work - sync, 0, step.cost[rows])
    descheduled = np.nan_to_num(step.descheduled[rows])
    reference = np.argsort(wait)[int(REFERENCE * len(rows))]
    gap = wait[reference] - wait

    # The scheduler widens a gap in two ways. It holds up the late rank's work. And it wakes the
    # reference late, which shows as a wait that the late rank's extra work doesn't account for.
    unaccounted = gap - (work - work[reference])
    woken_late = np.clip(unaccounted, 0, descheduled[reference])

    table = np.empty((len(rows), COLUMNS))
    table[:, GAP] = gap
    table[:, OWN_GAP] = gap - descheduled - woken_late
    table[:, DURATION] = work + wait
    table[:, LIMIT] = np.maximum(min_share * table[:, DURATION], min_seconds)
    table[:, DESCHEDULED] = descheduled
    table[:, OWN_WORK] = phases
    table[:, USUAL_WORK] = np.median(phases[gap <= table[:, LIMIT]], axis=0)
    return table
