"""Two ranks, of which rank 1 is late for the first step: slow_start.py WHERE HOW [TIMEOUT]."""

import datetime
import os
import subprocess
import sys
import threading
import time

import torch
import torch.distributed as dist
import torch.multiprocessing as mp

WHERE, HOW = sys.argv[1:3]
TIMEOUT = datetime.timedelta(seconds=float(sys.argv[3]) if sys.argv[3:] else 600)
WORK = "import time\nend = time.monotonic() + 12\nwhile time.monotonic() < end: pass"


def be_late(rank, where):
    if (rank, where) != (1, WHERE):
        return
    if HOW == "works":  # in a helper that inherits RANK, while this process sleeps
        subprocess.run([sys.executable, "-c", WORK], check=True)
    else:
        threading.Event().wait(200)  # stuck


class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        if index == 0:
            be_late(dist.get_rank(), "dataset")
        return torch.randn(8, 2)


def main(rank, address):
    be_late(rank, "rendezvous")
    dist.init_process_group("gloo", address, TIMEOUT, 2, rank)
    be_late(rank, "barrier")
    dist.barrier()
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for rows in torch.utils.data.DataLoader(Rows(), None):
        optimizer.zero_grad()
        model(rows).square().mean().backward()
        optimizer.step()
    dist.barrier()
    time.sleep(0.3)  # Gloo's worker needs the GIL to free the barrier
    dist.destroy_process_group()


if __name__ == "__main__":
    if "RANK" in os.environ:
        main(int(os.environ["RANK"]), "env://")
    else:
        mp.spawn(main, (f"tcp://127.0.0.1:{os.environ['PORT']}",), nprocs=2)
