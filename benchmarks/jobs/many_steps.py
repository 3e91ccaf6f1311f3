"""A very small model, which waits at some steps for the benchmark to remove a file."""

import os
import sys
import time
from pathlib import Path

import torch
from torch import nn

model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1))
optimizer = torch.optim.SGD(model.parameters(), 1e-3)
for step in range(100_001):
    if step in (0, 10_000, 100_000):
        (mark := Path(sys.argv[1], str(step))).write_text(str(os.getpid()))
        while mark.exists():
            time.sleep(0.1)
    optimizer.zero_grad()
    (model(torch.randn(64, 8)) - torch.randn(64, 1)).square().mean().backward()
    optimizer.step()
