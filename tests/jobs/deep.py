"""The benchmarks' 50-layer model under DDP, with faults that don't spoil one another."""

import time

import torch
import torch.distributed as dist
from torch import nn

DIVERGES_AT, DIES_AT, NAN_AT, STEPS = 120, 20, 240, 242
torch.set_num_threads(1)
torch.manual_seed(0)
layers = []
for _ in range(25):
    layers += nn.Linear(192, 192), nn.ReLU()
    nn.init.kaiming_normal_(layers[-2].weight)


class Spoilt(nn.ReLU):
    is_on = False

    def forward(self, x):
        floor = torch.zeros(len(x), 1)
        floor[5] = -1.0 if self.is_on else 0.0
        return super().forward(x) + floor.sqrt()


layers[41] = Spoilt()
dist.init_process_group("gloo")
rank = dist.get_rank()
model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers))
torch.manual_seed(1 + rank)
optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
for step in range(STEPS):
    with torch.no_grad():
        if step == DIVERGES_AT and rank == 2:
            layers[30].weight[3, 4] += 1e-3
        if step == DIES_AT:
            layers[16].bias.fill_(-100)
            layers[18].bias.fill_(0.5)
    layers[41].is_on = step == NAN_AT and rank == 1
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(torch.randn(16, 192)), torch.randint(192, (16,))).backward()
    optimizer.step()
time.sleep(0.3)  # tearing down DDP straight after a collective can deadlock
dist.destroy_process_group()
