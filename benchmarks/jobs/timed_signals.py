"""`timed_signals.py MODEL STEPS`: prints each step's seconds in all that gathers its signals."""

import functools
import sys
import time

import torch
import torch_steps

from smdebug_stream.pytorch.record.loaders import Loaders
from smdebug_stream.pytorch.record.loop_signals import LoopSignals
from smdebug_stream.rank.step.block import StepBlock
from smdebug_stream.rank.step.process_stats import Memory

TIMED = {
    LoopSignals: (
        "forward_begins",
        "backward_begins",
        "optimizer_begins",
        "check_unused",
        "step_ends",
    ),
    Loaders: ("on_indices", "on_batch"),
    Memory: ("read",),
    StepBlock: ("finish_signals",),
}
spent = []


def timed(method):
    @functools.wraps(method)
    def call(*arguments):
        began = time.perf_counter()
        result = method(*arguments)
        spent.append(time.perf_counter() - began)
        return result

    return call


for owner, names in TIMED.items():
    for name in names:
        setattr(owner, name, timed(getattr(owner, name)))

model, batch = getattr(torch_steps, sys.argv[1])()
optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
batches = [batch() for _ in range(int(sys.argv[2]))]
for inputs, targets in torch.utils.data.DataLoader(batches, batch_size=None):
    optimizer.zero_grad()
    torch.nn.functional.cross_entropy(model(inputs).flatten(0, -2), targets).backward()
    optimizer.step()
    print(sum(spent))
    spent.clear()
