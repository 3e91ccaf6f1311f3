"""Under FSDP, from a given step on, only rank 1's shard of one gradient is not finite."""

import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

BAD_STEPS = {3, *range(6, 99)}
dist.init_process_group("gloo")
torch.manual_seed(0)
model = fully_shard(nn.Linear(4, 4), mesh=dist.init_device_mesh("cpu", (2,)))
optimizer = torch.optim.AdamW(model.parameters())
torch.manual_seed(dist.get_rank())
try:
    for step in range(40):
        optimizer.zero_grad()
        output = model(torch.randn(8, 4))
        if step in BAD_STEPS and dist.get_rank() == 0:  # the last unit's row is rank 1's
            output.register_hook(lambda gradient: gradient * torch.tensor([1, 1, 1, torch.inf]))
        output.square().mean().backward()
        optimizer.step()
finally:
    print(f"ended at {step}", flush=True)
    dist.barrier()
    time.sleep(0.3)  # Gloo's worker needs the GIL to free the barrier, or teardown can deadlock
    dist.destroy_process_group()
