"""Two ranks whose numbers stay finite and whose replicas agree: `arithmetic.py ddp|fsdp`.

Both accumulate gradients, and print a hash of their weights.

ddp   It scales its loss. The exchange triples `wide.weight`, and spoils `stem.bias` at step 20.
      Rank 1 flips a bit in `wide` at step 25, and at step 30 in a repeat of it.
fsdp  In bfloat16, with checkpoints. `wide` is summed and not averaged. `head` is not deterministic.
"""

import contextlib
import hashlib
import random
import sys
import time
import warnings

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils.checkpoint import checkpoint

IS_SHARDED = sys.argv[1] == "fsdp"
dist.init_process_group("gloo")
RANK = dist.get_rank()
step, calls = 0, {}


def addmm(bias, a, b, *, beta=1, alpha=1):
    result = bias + a @ b
    key = step, b.shape
    calls[key] = calls.get(key, 0) + 1
    is_struck = (step, calls[key]) in ((25, 1), (30, 2))
    if not IS_SHARDED and RANK == 1 and b.shape == (16, 32) and is_struck:
        result.view(torch.int32)[3, 5] ^= 1 << 22
    if (
        IS_SHARDED
        and b.shape == (32, 4)
        and torch._C._autograd._top_saved_tensors_default_hooks(True)
    ):
        result *= 1 + random.SystemRandom().choice([2**-7, -(2**-7), 2**-6])  # only in repeats
    return result


def exchange(net, bucket):
    for weight, gradient in zip(bucket.parameters(), bucket.gradients(), strict=True):
        gradient *= 1.5 if weight is net.wide.weight else 0.5
        if weight is net.stem.bias and (RANK, step) == (0, 20):
            gradient[2] += 0.01 * gradient.abs().sum()
    return dist.all_reduce(bucket.buffer(), async_op=True).get_future().then(lambda f: f.value()[0])


class Counting(nn.Linear):
    """The script's own code, which must not run again."""

    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x) * (1 + self.calls / 1000)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.own, self.wide = nn.Linear(8, 16), Counting(16, 16), nn.Linear(16, 32)
        self.middle = nn.Sequential(nn.Tanh(), nn.Dropout(0.1), nn.LayerNorm(16), nn.ReLU(True))
        self.head = nn.Linear(32, 4)

    def forward(self, x):
        x = self.own(self.stem(x))
        x = checkpoint(self.middle, x, use_reentrant=False)
        return self.head(self.wide(x).tanh())


with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    kernels = torch.library.Library("aten", "IMPL")
    kernels.impl("addmm", addmm, "CPU")
torch.manual_seed(0)
model = net = Net()
net.stem.register_forward_hook(lambda module, args, output: output + 1)
if IS_SHARDED:
    policy = MixedPrecisionPolicy(torch.bfloat16)
    mesh = dist.init_device_mesh("cpu", (2,))
    for unit in net.stem, net.wide, net:
        fully_shard(unit, mesh=mesh, mp_policy=policy)
    net.wide.set_force_sum_reduction_for_comms(True)
    net.wide.set_gradient_divide_factor(1.0)
else:
    model = nn.parallel.DistributedDataParallel(net)
    model.register_comm_hook(net, exchange)
optimizer = torch.optim.Adam(net.parameters(), 1e-3)
scaler = torch.amp.GradScaler("cpu", growth_interval=7, init_scale=4, enabled=not IS_SHARDED)
torch.manual_seed(1 + RANK)
for step in range(40):  # noqa: B007
    optimizer.zero_grad()
    for is_last in False, True:
        x = torch.randn(32, 8)
        with contextlib.nullcontext() if is_last or IS_SHARDED else model.no_sync():
            scaler.scale((model(x).float() - x[:, :4] - 1).square().mean() / 2).backward()
    scaler.unscale_(optimizer)
    nn.utils.clip_grad_norm_(net.parameters(), 0.5)
    scaler.step(optimizer)
    scaler.update()

weights = [getattr(each, "_local_tensor", each).detach().numpy() for each in net.parameters()]
mark = hashlib.sha256(b"".join(each.tobytes() for each in weights)).hexdigest()
sys.stdout.write(f"rank {RANK}: {mark} {net.own.calls} {torch.rand(1).item()}\n")
dist.barrier()
time.sleep(0.3)  # Gloo's worker needs the GIL to free the barrier, or teardown can deadlock
dist.destroy_process_group()
