"""One PyTorch model under each way to exchange gradients.

    exchanges.py horovod|adasum|smddp_modules|smddp_backend FOLDER NAN_STEP

Each rank writes its own account of two steps to FOLDER. Rank 1's batch has a NaN at NAN_STEP.
With WRONG_EXCHANGE, one gradient is tripled on its way into the exchange.
"""

import hashlib
import json
import os
import sys
import time
from pathlib import Path

import torch
from torch import nn

way, folder, nan_step = sys.argv[1], Path(sys.argv[2]), int(sys.argv[3])
sys.path.append(str(Path(__file__).with_name("smddp")))
torch.manual_seed(0)
model = net = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 3))
optimizer = torch.optim.SGD(net.parameters(), 0.05)
if way == "horovod":
    import horovod.torch as hvd

    hvd.init()
    rank = hvd.rank()
    optimizer = hvd.DistributedOptimizer(optimizer, net.named_parameters())
    hvd.broadcast_optimizer_state(optimizer, 0)  # it steps the optimizer, and trains nothing
elif way == "adasum":
    import horovod.torch as hvd

    def adasum(tensor, name, op):
        """Horovod's own is built only with MPI. The optimizer around it is the real one."""
        a, b = hvd.allgather(tensor.reshape(1, -1), name=f"both {name}")
        combined = a * (1 - a @ b / (2 * a @ a)) + b * (1 - a @ b / (2 * b @ b))
        return hvd.allreduce_async_(tensor.copy_(combined.view_as(tensor)), name=name)

    hvd.init()
    rank = hvd.rank()
    hvd.optimizer.allreduce_async_ = adasum
    optimizer = hvd.DistributedOptimizer(optimizer, net.named_parameters(), op=hvd.Adasum)
elif way == "smddp_modules":
    import smdistributed.dataparallel.torch.distributed as dist
    from smdistributed.dataparallel.torch.parallel.distributed import DistributedDataParallel

    dist.init_process_group()
    rank = dist.get_rank()
    model = DistributedDataParallel(net)
    del sys.modules["horovod.torch"]  # the stand-in's means must not tell the monitor the rank
    del os.environ["HOROVOD_RANK"]
else:
    import smdistributed.dataparallel.torch.torch_smddp  # noqa: F401
    import torch.distributed as dist

    dist.init_process_group("smddp")
    rank = dist.get_rank()
    model = nn.parallel.DistributedDataParallel(net)


def triple(weight):
    weight.grad *= 3


torch.manual_seed(1 + rank)
values = {}
for step in range(12):
    x = torch.randn(32, 8)
    x[0, 0] = torch.nan if (rank, step) == (1, nan_step) else 0
    copies = {name: p.detach().clone().requires_grad_() for name, p in net.named_parameters()}
    hidden = torch.tanh(nn.functional.linear(x, copies["0.weight"], copies["0.bias"]))
    own = nn.functional.linear(hidden, copies["2.weight"], copies["2.bias"]).square().mean()
    local = torch.autograd.grad(own, copies["0.weight"])[0]
    if step == 1 and os.environ.get("WRONG_EXCHANGE"):  # after the monitor's hook has read it
        net[2].weight.register_post_accumulate_grad_hook(triple)
    optimizer.zero_grad()
    model(x).square().mean().backward()
    optimizer.step()
    if step < 2:
        seen = {
            "inputs/0": x,
            "outputs/1": hidden,
            "losses/loss": own,
            "weights/0.weight": copies["0.weight"],
            "local_gradients/0.weight": local,
            "gradients/0.weight": net[0].weight.grad,
        }
        values[step] = {name: value.tolist() for name, value in seen.items()}

weights = b"".join(p.detach().numpy().tobytes() for p in net.parameters())
digest = hashlib.sha256(weights).hexdigest()
(folder / f"{rank}.json").write_text(json.dumps({"values": values, "digest": digest}))
if way == "smddp_backend":
    # Gloo's worker needs the GIL to free the last collective, or teardown can deadlock.
    time.sleep(0.3)
    dist.destroy_process_group()
