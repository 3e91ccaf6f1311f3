"""What `--roll-back` costs a healthy job, and how soon a harmed one trains soundly again."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import smdebug_stream as ss

from .common import JOBS, Row, monitored, spread, started

NEIGHBOURS = 10
"""A snapshot's cost is its two steps' excess over the median of so many steps on each side."""


def measure(folder: Path) -> Iterator[Row]:
    job = [sys.executable, JOBS / "wrecked_steps.py", folder / "account.json"]
    with started(monitored(folder / "run", job, "--roll-back"), folder / "log") as process:
        assert process.wait(900) == 0
    account, run = json.loads((folder / "account.json").read_text()), ss.open_run(folder / "run")
    starts, faults = np.array(account["starts"]), {int(k): v for k, v in account["faults"].items()}
    durations = np.diff(starts)

    taken = [each.data["snapshot"] for each in run.events("snapshot")]
    taken = [step for step in taken if step < min(faults)]
    around = [durations[max(at - NEIGHBOURS, 0) : at + NEIGHBOURS] for at in taken]
    usual = np.array([np.median(each) for each in around])
    costs = np.array([durations[at : at + 2].sum() for at in taken]) - 2 * usual
    yield Row(
        f"Snapshots' share of the time, in {len(taken) - 1} intervals",
        f"{costs[:-1].sum() / (starts[taken[-1]] - starts[taken[0]]):.2%}",
        f"each takes {spread(1000 * costs, ' ms', 0)}; a step takes {1000 * usual.mean():.0f} ms",
    )
    yield Row(
        "Their memory, relative to the weights and the optimizer's state",
        f"{account['shared'] / account['state']:.3f}x",
        f"of {account['state'] / 1e6:.0f} MB",
    )
    firing = [each for each in run.alerts() if (each.rule, each.state) == ("roll_back", "firing")]
    mended = dict(zip(faults, (each.evidence["last_step"] + 1 for each in firing), strict=True))
    for kind in sorted(set(faults.values())):
        own = [(began, step) for began, step in mended.items() if faults[began] == kind]
        seconds = [starts[step] - starts[began] for began, step in own]
        steps = [step - began for began, step in own]
        yield Row(f"From a {kind} to sound training", spread(seconds, " s", 2), f"{steps} steps")
