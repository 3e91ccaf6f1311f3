"""A classifier that is wrecked in mid-run, under one of several set-ups.

    wrecked.py SET_UP FOLDER FAULT...

The faults come `SPACING` steps apart, counted from the last return. The job slows down while it is
wrecked, so that a busy machine has time to mend it. It never loads a checkpoint. Each rank leaves
an account of its states in FOLDER.
"""

import hashlib
import json
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

SET_UP, FOLDER, *FAULTS = sys.argv[1:]
SPACING, MAX_STEPS, BATCH = 70, 1500, 32


def local(tensor):
    return (tensor.to_local() if hasattr(tensor, "to_local") else tensor).detach()


def digest(tensors):
    return hashlib.sha256(b"".join(local(t).numpy().tobytes() for t in tensors)).hexdigest()[:16]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.centres = torch.randn(4, 16)
        self.body = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 4))
        self.optimizer = None
        self.weights = []
        self.faults, self.next_fault, self.is_wrecked = list(FAULTS), SPACING, False
        self.account = {"states": [], "returns": [], "faults": []}

    @property
    def rank(self):
        return int(os.environ.get("HOROVOD_RANK") or dist.get_rank())

    @property
    def is_done(self):
        steps = len(self.account["states"])
        is_mended = not self.faults and not self.is_wrecked
        return steps >= MAX_STEPS or (is_mended and steps >= self.next_fault)

    def make_optimizer(self):
        self.weights = list(self.parameters())
        self.optimizer = torch.optim.SGD(self.weights, 0.02, momentum=0.9)
        return self.optimizer

    def forward(self, labels):
        step = len(self.account["states"])
        self.note_state(step)
        noise = torch.randn(BATCH, 16, generator=torch.manual_seed(step * 8 + self.rank))
        x, factor = self.centres[labels] + 2 * noise, 1.0
        if step == self.next_fault and self.faults and not self.is_wrecked:
            fault, self.is_wrecked = self.faults.pop(0), True
            self.account["faults"].append(step)
            if self.rank == 1 and fault == "nan":
                x[3, 3] = torch.nan
            elif self.rank == 1 and fault == "flip":
                self.body[2].bias.data[0] += 1e-3
            elif self.rank == 1 and fault == "spike":
                factor = 3e4
        time.sleep(0.05 if self.is_wrecked else 0.005)
        return {"loss": factor * F.cross_entropy(self.body(x), labels)}

    def note_state(self, step):
        states = self.account["states"]
        momentum = [each["momentum_buffer"] for each in self.optimizer.state.values()]
        state = digest(self.weights + momentum)
        if self.is_wrecked and state in states[: self.account["faults"][-1] + 1]:
            self.account["returns"].append([states.index(state), step])
            self.is_wrecked, self.next_fault = False, step + SPACING
        states.append(state)
        with Path(FOLDER, f"{self.rank}.log").open("a") as log:  # which a kill leaves whole
            print(digest(self.weights), file=log)


def labels():
    return torch.arange(BATCH) % 4


def by_hand(net, model, optimizer):
    while not net.is_done:
        optimizer.zero_grad()
        model(labels())["loss"].backward()
        optimizer.step()
        step = len(net.account["states"]) - 1
        if SET_UP == "ddp" and net.rank == 0 and step in (SPACING - 1, SPACING):
            torch.save(net.state_dict(), Path(FOLDER, f"step-{step}.pt"))


def ddp(net):
    dist.init_process_group("gloo")
    by_hand(net, nn.parallel.DistributedDataParallel(net), net.make_optimizer())


def fsdp(net):
    from torch.distributed.fsdp import fully_shard

    dist.init_process_group("gloo")
    fully_shard(net.body[0])
    by_hand(net, fully_shard(net), net.make_optimizer())


def horovod(net):
    import horovod.torch as hvd

    hvd.init()
    net.optimizer = hvd.DistributedOptimizer(net.make_optimizer(), net.named_parameters())
    by_hand(net, net, net.optimizer)


def trainer(net):
    from transformers import Trainer, TrainerCallback, TrainingArguments

    class Ending(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_training_stop = net.is_done

    settings = {"max_steps": MAX_STEPS, "per_device_train_batch_size": BATCH, "use_cpu": True}
    settings |= {"save_strategy": "no", "report_to": "none", "disable_tqdm": True}
    arguments = TrainingArguments(FOLDER, ddp_find_unused_parameters=False, **settings)
    data = [{"labels": index % 4} for index in range(64 * BATCH)]
    more = {"callbacks": [Ending()], "optimizers": (net.make_optimizer(), None)}
    Trainer(net, arguments, train_dataset=data, **more).train()


def lightning(net):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = net

        def training_step(self, batch, index):
            return net(batch)["loss"]

        def on_train_batch_end(self, *_):
            self.trainer.should_stop = net.is_done

        def configure_optimizers(self):
            return net.make_optimizer()

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    fitting = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=1, **quiet)
    fitting.fit(Module(), (labels() for _ in range(MAX_STEPS)))


if __name__ == "__main__":
    net = Net()
    try:
        globals()[SET_UP](net)
    finally:
        Path(FOLDER, f"{net.rank}.json").write_text(json.dumps(net.account))
    if dist.is_initialized():
        dist.barrier()
        time.sleep(0.3)  # Gloo's worker needs the GIL to free the barrier
        dist.destroy_process_group()
