"""Trains adapters beside frozen 4-bit weights, which are stored in bfloat16 as FSDP needs.

It does so under FSDP 1, with flat and with original parameters, and then under FSDP 2.
"""

import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

WIDTH, STEPS = 8, 3
NAN_STEP = 3 * STEPS


class Linear4bit(nn.Module):
    """It has the attributes of bitsandbytes' layer, and its first two codes read as a NaN."""

    def __init__(self):
        super().__init__()
        codes = torch.randint(256, (WIDTH * WIDTH // 2,), dtype=torch.uint8)
        codes[:2] = 255
        self.quant_state, self.quant_storage = object(), torch.bfloat16
        self.weight = nn.Parameter(codes.view(torch.bfloat16)[:, None], requires_grad=False)

    def forward(self, x):
        codes = self.weight.detach().flatten().view(torch.uint8)
        weight = torch.cat([codes >> 4, codes & 15]).reshape(WIDTH, WIDTH).bfloat16() / 64
        return x @ weight


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.base = Linear4bit()
        self.adapter = nn.Linear(WIDTH, WIDTH, dtype=torch.bfloat16)

    def forward(self, x):
        return self.base(x) + self.adapter(x)


def fsdp_1(**options):
    model, cpu = Net(), torch.device("cpu")
    model.adapter = FullyShardedDataParallel(model.adapter, device_id=cpu, **options)
    return FullyShardedDataParallel(model, device_id=cpu, **options)


def fsdp_2():
    return fully_shard(Net(), mesh=init_device_mesh("cpu", (dist.get_world_size(),)))


def train(model, steps):
    optimizer = torch.optim.SGD([each for each in model.parameters() if each.requires_grad], 0.1)
    for step in steps:
        x = torch.randn(4, WIDTH, dtype=torch.bfloat16)
        if step == NAN_STEP and dist.get_rank() == 1:
            x[0, 0] = torch.nan
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()


dist.init_process_group("gloo")
torch.manual_seed(dist.get_rank())
train(fsdp_1(), range(STEPS))
train(fsdp_1(use_orig_params=True), range(STEPS, 2 * STEPS))
train(fsdp_2(), range(2 * STEPS, NAN_STEP + 1))
dist.barrier()
time.sleep(0.3)  # closing Gloo straight after a collective can deadlock
dist.destroy_process_group()
