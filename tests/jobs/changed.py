"""Trains a small model under DDP for 8 steps, anew for each change that is named.

A change is made at step 4, and on rank 1 where one rank can have it.
"""

import sys
import time

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

AT, STEPS = 4, 8


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.gate, self.head = nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 3)

    def forward(self, x):
        return self.head(self.gate(self.stem(x)))


def train(change):
    torch.manual_seed(0)
    net = Net()
    if change == "weights":
        net.head.bias.data[0] += 1e-6
    model = nn.parallel.DistributedDataParallel(net)
    optimizer = torch.optim.SGD(net.parameters(), 0.05)

    def exchange(_, bucket):
        narrow = change == "exchange" and step >= AT
        return (default_hooks.bf16_compress_hook if narrow else default_hooks.allreduce_hook)(
            None, bucket
        )

    model.register_comm_hook(None, exchange)
    torch.manual_seed(1 + dist.get_rank())
    for step in range(STEPS):
        now = change if step == AT and (dist.get_rank() == 1 or change == "optimizer") else ""
        x, label = torch.randn(32, 8), torch.randint(3, (32,))
        if now == "inputs":
            x = x.flip(0)
        if now == "forward":
            net.gate.approximate = "tanh"
        if now == "backward":
            net.stem.weight.register_hook(lambda gradient: gradient * 1.001)
        if now == "optimizer":
            optimizer.param_groups[0]["lr"] = 0.051
        optimizer.zero_grad()
        F.cross_entropy(model(x), label).backward()
        optimizer.step()


dist.init_process_group("gloo")
for change in sys.argv[1:]:
    train(change)
dist.barrier()
time.sleep(0.3)  # Gloo's worker needs the GIL to free the barrier, or teardown can deadlock
dist.destroy_process_group()
