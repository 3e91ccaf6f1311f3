"""How soon a job's first step reaches a subscriber, and how much memory the monitor takes."""

from __future__ import annotations

import json
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import psutil

import smdebug_stream as ss

from .common import JOBS, Row, family, memory, monitored, spread, started, wait_for_bus

STARTS = 5
SETTLING_SECONDS = 3.0


def measure(folder: Path) -> Iterator[Row]:
    first_step, delay, megabytes = np.array([_start(folder / str(n)) for n in range(STARTS)]).T
    yield Row(
        "From the job's first step to a subscriber's, 2 ranks",
        spread(delay, " s", 2),
        f"the job's own comes after {spread(first_step, ' s', 1)}",
    )
    yield Row("Memory of all of the monitor's processes", spread(megabytes, " MB", 0))


def _start(folder: Path) -> tuple[float, float, float]:
    folder.mkdir()
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--master-addr", "127.0.0.1"]
    job = [*torchrun, "--nproc-per-node", 2, JOBS / "first_steps.py", folder]
    out, began = folder / "run", time.time()
    with started(monitored(out, job), folder / "log") as process:
        wait_for_bus(out)
        with ss.subscribe(out, start=0) as feed:
            next(item for item in feed if isinstance(item, ss.Step))
        seen = time.time()
        time.sleep(SETTLING_SECONDS)
        marks = list(folder.glob("rank-*.json"))
        ranks = [json.loads(mark.read_text()) for mark in marks]
        launcher = psutil.Process(ranks[0]["pid"]).parent()
        assert launcher
        of_the_job = {launcher, *launcher.children(recursive=True)}
        taken = memory([each for each in family(process) if each not in of_the_job])
        marks[0].unlink()
        process.wait(120)
    ended = max(rank["ended"] for rank in ranks)
    return ended - began, seen - ended, taken / 1e6
