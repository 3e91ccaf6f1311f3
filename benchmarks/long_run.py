"""A run of 100,000 steps: the memory of its rank and its bus, its files, and its report."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from .common import JOBS, Row, family, memory, monitored, report_row, started, wait_for_bus


def measure(folder: Path) -> Iterator[Row]:
    out, sizes = folder / "run", []
    with started(
        monitored(out, [sys.executable, JOBS / "many_steps.py", folder]), folder / "log"
    ) as job:
        wait_for_bus(out)
        for mark in ("0", "10000", "100000"):
            while not (folder / mark).exists():
                time.sleep(0.2)
            time.sleep(3)
            rank, members = int((folder / mark).read_text()), family(job)
            sizes.append(
                [
                    memory([m for m in members if (m.pid == rank) == own]) / 1e6
                    for own in (True, False)
                ]
            )
            (folder / mark).unlink()
        job.wait(240)
    early, late = np.array(sizes[1:])
    files = len(list(out.glob("stats/*")))
    ours = f"rank {late[0]:.0f} MB, bus {late[1]:.0f} MB; {files} files of `stats`"
    beside = f"after 10,000: {early[0]:.0f} and {early[1]:.0f} MB"
    yield Row("Memory after 100,000 steps", ours, beside)
    yield report_row(out, "100,000 steps")
