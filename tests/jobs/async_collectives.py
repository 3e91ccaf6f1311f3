"""Two ranks whose collectives return at once, as NCCL's do. Rank 1 first lags, then is alone.

Each wait lasts until the run has one more alert: async_collectives.py RUN.
"""

import os
import sys
import time

import torch
import torch.distributed as dist

import smdebug_stream as ss


def wait_for(rule):
    while rule not in {alert.rule for alert in ss.open_run(sys.argv[1]).alerts()}:
        time.sleep(0.2)


dist.init_process_group("gloo")
is_odd = dist.get_rank() == 1
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.0)
for step in range(4):
    model(torch.randn(3, 2)).sum().backward()
    optimizer.step()
    if step == 2 and is_odd:
        wait_for("hang")
    work = dist.all_reduce(torch.ones(1), async_op=True)
    while not work.is_completed():
        time.sleep(0.01)

if is_odd:
    work = dist.barrier(async_op=True)
else:
    work = dist.all_reduce(torch.ones(1), async_op=True)
wait_for("step_mismatch")
os._exit(0)  # the collectives would keep it
