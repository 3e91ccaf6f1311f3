"""What it costs a step to gather `Signals`."""

from __future__ import annotations

import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from .common import JOBS, Row, monitored, spread

MODELS = {"small": ("the model of 50 layers", 600), "transformer": ("the reference job", 30)}
WARM_UP = 4


def measure(folder: Path) -> Iterator[Row]:
    for model, (name, steps) in MODELS.items():
        job = monitored(folder / model, [sys.executable, JOBS / "timed_signals.py", model, steps])
        done = subprocess.run(list(map(str, job)), check=True, capture_output=True, timeout=600)
        times = 1000 * np.array(done.stdout.split()[WARM_UP:], float)
        yield Row(f"Gathering the signals, in {name}", spread(times, " ms", 2))
