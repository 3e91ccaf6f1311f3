"""What `--recheck` catches of seeded bit flips, and what it costs the reference job."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import smdebug_stream as ss

from .common import JOBS, Row, monitored, spread, started
from .turns import WARM_UP, take_turns

STEPS_BY_SHARE = {0.01: 12_000, 0.1: 3000, 1: 600}
ROUNDS = 60


def caught(folder: Path) -> Iterator[Row]:
    for share, steps in STEPS_BY_SHARE.items():
        out, account = folder / str(share), folder / "account.json"
        job = [sys.executable, JOBS / "flipped_bits.py", steps, account]
        with started(monitored(out, job, "--recheck", share), folder / "log") as process:
            assert process.wait(900) == 0
        flips = set(map(tuple, json.loads(account.read_text())))
        found = [event.data for event in ss.open_run(out).events("corruption")]
        own = len(flips & {(each["step"], each["layer"]) for each in found})
        # Flips are independent, so each wait between two catches is as good as a trial of its own.
        waits = np.diff(np.unique([-1, *(each["step"] for each in found)]))
        yield Row(
            f"At a share of {share}: flips caught, and steps to catch the unit",
            f"{own / len(flips):.1%} of {len(flips):,}; {spread(waits, '', 0)}",
            f"{len(waits)} catches in {steps:,} steps",
        )


def cost(folder: Path) -> Iterator[Row]:
    """Means are compared, since a median would leave out the few steps that have a repeat."""
    job = [sys.executable, JOBS / "torch_steps.py", "transformer"]
    shares = ["0", *map(str, STEPS_BY_SHARE)]
    commands = {share: monitored(folder / share, job, "--recheck", share) for share in shares}
    times = take_turns(folder, commands, ROUNDS)
    own = {}
    for share in shares:
        rows = ss.open_run(folder / share).table("steps", ["cost"], steps=range(WARM_UP, 10**6))
        own[share] = rows["cost"].to_numpy().mean()
    for share in shares[1:]:
        gaps = (times[share] - times["0"]) / times["0"].mean()
        yield Row(
            f"Step time at a share of {share}, against none",
            f"{1 + gaps.mean():.3f}x ± {2 * gaps.std() / ROUNDS**0.5:.3f}",
            f"by the monitor's own clock {1 + (own[share] - own['0']) / times['0'].mean():.3f}x",
        )
