"""A small DDP job, which writes down when its first step ended, and trains until a file is gone."""

import json
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

dist.init_process_group("gloo")
layers = nn.Sequential(nn.Linear(256, 512), nn.ReLU(), nn.Linear(512, 1))
model = nn.parallel.DistributedDataParallel(layers)
optimizer = torch.optim.SGD(model.parameters(), 1e-3)
mark = Path(sys.argv[1], f"rank-{dist.get_rank()}.json")
is_first, running = True, torch.ones(1)
while running:
    optimizer.zero_grad()
    (model(torch.randn(1024, 256)) - torch.randn(1024, 1)).square().mean().backward()
    optimizer.step()
    if is_first:
        mark.write_text(json.dumps({"ended": time.time(), "pid": os.getpid()}))
    is_first, running = False, torch.tensor([float(mark.exists())])
    dist.all_reduce(running, dist.ReduceOp.MIN)
dist.destroy_process_group()
