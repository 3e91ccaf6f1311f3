"""The reference transformer on short batches, wrecked now and then: `wrecked_steps.py FILE`.

It writes when each step began, which steps were wrecked, and its memory, all by its own measure.
"""

from __future__ import annotations

import json
import sys
import time
from pathlib import Path

import torch
from torch_steps import transformer

HEALTHY_STEPS, SPACING, FAULTS = 1500, 70, ["nan", "spike"] * 3
BATCH, LENGTH, WORDS_IN_USE = 4, 16, 16

model, _ = transformer()
optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
faults = {HEALTHY_STEPS + SPACING * number: kind for number, kind in enumerate(FAULTS)}
starts = []
for step in range(HEALTHY_STEPS + SPACING * len(FAULTS)):
    starts.append(time.monotonic())
    tokens = torch.randint(WORDS_IN_USE, (BATCH, LENGTH))
    targets = (tokens + torch.randint(2, tokens.shape)).flatten()
    optimizer.param_groups[0]["lr"] = 0.3 if faults.get(step) == "spike" else 1e-4
    optimizer.zero_grad()
    loss = torch.nn.functional.cross_entropy(model(tokens).flatten(0, 1), targets)
    (loss * (torch.nan if faults.get(step) == "nan" else 1)).backward()
    optimizer.step()

moments = [each for state in optimizer.state.values() for each in state.values()]
shared_kilobytes = Path("/proc/self/status").read_text().split("RssShmem:")[1].split()[0]
account = {"starts": starts, "faults": faults, "shared": 1024 * int(shared_kilobytes)}
account["state"] = sum(each.nbytes for each in [*model.parameters(), *moments])
Path(sys.argv[1]).write_text(json.dumps(account))
