"""The processor time that the whole bus spends on one step of a small job."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from .common import Row, served, spread
from .shards import cpu_by_role
from .simulation import Ranks

WORLD, STEP_SECONDS = 2, 0.02
WARM_UP, ROUNDS, STEPS_A_ROUND = 300, 5, 150
FIFTY_LAYERS = {
    "weights": 50,
    "inputs": 1,
    "outputs": 51,
    "losses": 1,
    "local_gradients": 50,
    "gradients": 50,
}
"""The tensors of the 50-layer model, when all are read."""


def measure(folder: Path) -> Iterator[Row]:
    with served(folder / "run") as (bus, link):
        ranks = Ranks(link, WORLD, FIFTY_LAYERS).join()
        began, marks = time.monotonic(), []
        for step in range(WARM_UP + ROUNDS * STEPS_A_ROUND + 1):
            ranks.wait_until(began + step * STEP_SECONDS)
            if step >= WARM_UP and (step - WARM_UP) % STEPS_A_ROUND == 0:
                marks.append(cpu_by_role(bus))
            ranks.step(step, STEP_SECONDS)
        ranks.close()
    totals = np.diff([mark.total() for mark in marks]) / STEPS_A_ROUND * 1e3
    by_role: Counter[str] = marks[-1] - marks[0]
    steps = ROUNDS * STEPS_A_ROUND
    yield Row(
        f"The bus's CPU for a step of {WORLD} ranks, every {STEP_SECONDS * 1e3:.0f} ms",
        spread(totals, " ms", 1),
        ", ".join(f"{role} {used / steps * 1e3:.2f} ms" for role, used in by_role.most_common()),
    )
