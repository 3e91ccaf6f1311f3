"""Ranks with an explicit hook that train until they are stopped: stopped.py FOLDER.

Rank 0 catches the stop and has nothing to save. Rank 1 saves last of all, in an exit handler.
"""

import atexit
import os
import sys
import time
from pathlib import Path

import torch

import smdebug_stream as ss
from smdebug_stream.pytorch import Hook

FOLDER, RANK = Path(sys.argv[1]), int(os.environ["RANK"])
log = (FOLDER / f"{RANK}.log").open("w")  # it is never closed


@atexit.register
def save():
    time.sleep(3 * RANK)
    print("saved", file=log)


torch.distributed.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
optimizer = torch.optim.SGD(model.parameters(), 0.0)
try:
    with Hook(FOLDER / "run"):
        while True:
            model(torch.randn(3, 2)).sum().backward()
            optimizer.step()
            time.sleep(0.05)
except ss.TrainingStopped:
    if RANK == 1:
        raise
finally:
    print("finally", file=log)
    torch.distributed.destroy_process_group()
