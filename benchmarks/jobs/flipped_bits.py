"""A job whose matrix unit flips a seeded bit now and then: `flipped_bits.py STEPS ACCOUNT`.

The account has the step and layer of each flip in the job's own results.
"""

from __future__ import annotations

import json
import random
import sys
import warnings
from pathlib import Path

import torch
from torch import nn

from smdebug_stream.pytorch import recheck

LAYERS, WIDTH, FLIP_CHANCE = 8, 32, 0.05
BITS = [*range(30), 31]
"""Without the exponent's highest, whose flip soon shows as a NaN."""

dice = random.Random(0)
called: set[int] = set()
"""The addresses of the weights that this step has used."""
flips: list[tuple[int, str]] = []


def addmm(bias: torch.Tensor, a: torch.Tensor, b: torch.Tensor, **_: float) -> torch.Tensor:
    result = bias + a @ b
    if dice.random() < FLIP_CHANCE:
        cells = result.detach().numpy().reshape(-1).view("uint32")
        cells[dice.randrange(len(cells))] ^= 1 << dice.choice(BITS)
        if b.data_ptr() not in called:
            flips.append((step, str(2 * len(called))))
    called.add(b.data_ptr())
    return result


recheck.MAX_REPORTS = 10**9
warnings.simplefilter("ignore")
kernels = torch.library.Library("aten", "IMPL")
kernels.impl("addmm", addmm, "CPU")
torch.manual_seed(0)
pairs = [(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(LAYERS)]
model = nn.Sequential(*(layer for pair in pairs for layer in pair))
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for step in range(int(sys.argv[1])):  # noqa: B007
    called.clear()
    batch = torch.randn(WIDTH, WIDTH)
    optimizer.zero_grad()
    (model(batch) - batch).square().mean().backward()
    optimizer.step()
Path(sys.argv[2]).write_text(json.dumps(flips))
