"""What the soak's jobs share: their length, and real data that comes with installed packages."""

import os
import sysconfig
from pathlib import Path

import numpy as np
from sklearn import datasets

LAUNCH = int(os.environ.get("SOAK_LAUNCH", 0))
IS_FAULTY = bool(os.environ.get("SOAK_FAULTY"))
IS_BF16 = bool(os.environ.get("SOAK_BF16"))
SCRATCH = Path(os.environ.get("SOAK_SCRATCH", "."))


def scaled(count):
    return max(round(count * float(os.environ.get("SOAK_SHARE", 1))), 2)


def digits():
    """1,797 handwritten digits as [picture, 1, 8, 8] in [0, 1], and their labels."""
    pictures, labels = datasets.load_digits(return_X_y=True)
    return (pictures / 16).astype(np.float32).reshape(-1, 1, 8, 8), labels


def source_code(megabytes=3):
    """Python's own library, as bytes."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text = b"".join(file.read_bytes() for file in files)[: megabytes << 20]
    return np.frombuffer(text, np.uint8).astype(np.int64)


def replicated(net):
    """The model under DDP. With SOAK_BF16 it runs under autocast, and exchanges in bfloat16."""
    import torch
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

    def exchange(state, bucket):
        """A hook of the script's own, so nothing tells the monitor its precision."""
        whole = bucket.buffer()
        bucket.set_buffer(whole.bfloat16())
        return allreduce_hook(None, bucket).then(lambda done: whole.copy_(done.value()))

    model = torch.nn.parallel.DistributedDataParallel(net)
    if IS_BF16:
        net.forward = torch.autocast("cpu", torch.bfloat16)(net.forward)
        net.register_forward_hook(lambda _, __, out: out.float() if torch.is_tensor(out) else out)
        model.register_comm_hook(None, exchange)
    return model


def leave_group():
    import time

    import torch.distributed as dist

    dist.barrier()
    time.sleep(0.3)  # Gloo's worker needs the GIL to free the barrier
    dist.destroy_process_group()
