"""A DDP job in which rank 1 falls out of step, in the ways that the arguments name."""

import datetime
import sys

import torch
import torch.distributed as dist
from torch import nn

FAULTS = sys.argv[1:]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.text, self.vision = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x, has_picture):
        return self.text(x) + (self.vision(x) if has_picture else 0)


def train():
    for step in range(20):
        due = {"skip": 5, "unused": 10, "alone": 10, "finally": 10, "nan": 10}
        now = {fault for fault in FAULTS if due[fault] == step and dist.get_rank() == 1}
        if "alone" in now:
            dist.barrier()
        if "finally" in now:
            raise KeyError("a bad sample")
        optimizer.zero_grad()
        loss = model(
            torch.randn(8, 4) * (torch.nan if "nan" in now else 1), "unused" not in now
        ).sum()
        if loss.isnan():
            raise ValueError("the loss is not a number")
        if "skip" not in now:
            loss.backward()
            optimizer.step()


dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=10))
torch.manual_seed(dist.get_rank())
model = nn.parallel.DistributedDataParallel(Net())
optimizer = torch.optim.SGD(model.parameters(), 0.01)
try:
    train()
finally:
    if "finally" in FAULTS:
        dist.barrier()
