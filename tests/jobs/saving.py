"""Saves checkpoints in each way that PyTorch's scripts do, with no hook.

torchrun --nproc-per-node 2 saving.py ranks FOLDER   # a NaN at step 8, and a kill in a save
python saving.py trainers FOLDER                     # Hugging Face's Trainer, then Lightning
torchrun saving.py zero FOLDER                       # DeepSpeed
"""

import os
import signal
import sys
import time
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import nn, save

import smdebug_stream as ss

FOLDER = Path(sys.argv[2])


class Killer:
    """Kills the process that pickles it, once the run shows that this save has begun."""

    def __reduce__(self):
        deadline = time.monotonic() + 60
        while time.monotonic() < deadline:
            events = ss.open_run(FOLDER / "run").events("checkpoint")
            if any(save["steps"] == 11 for each in events for save in each.data["saves"]):
                break
            time.sleep(0.2)
        os.kill(os.getpid(), signal.SIGKILL)


def ranks():
    import torch.distributed.checkpoint as dcp

    torch.distributed.init_process_group("gloo")
    rank = torch.distributed.get_rank()
    net = nn.Linear(4, 2)
    model, optimizer = nn.parallel.DistributedDataParallel(net), torch.optim.Adam(net.parameters())
    for step in range(11):
        optimizer.zero_grad()
        output = model(torch.randn(8, 4) * (torch.nan if step == 8 else 1))
        output.square().mean().backward()
        optimizer.step()
        state = net.state_dict()
        if step == 0:
            dcp.save(state, checkpoint_id=FOLDER / "sharded")
        if step == 1:
            dcp.async_save(state, storage_writer=dcp.FileSystemWriter(FOLDER / "async")).result()
        if step == 2:
            (FOLDER / "parts").mkdir(exist_ok=True)
            save(state, FOLDER / "parts" / f"{rank}.pt")
        if rank:
            continue
        save({"logits": output.detach(), "step": step}, FOLDER / "predictions.pt")
        if step == 3:
            save_file(state, FOLDER / "model.safetensors")
        if step == 4:
            with open(FOLDER / "open.pt", "wb") as file:
                save({"model": state, "optimizer": optimizer.state_dict()}, file)
        if step in (5, 7):
            save(state, FOLDER / "draft")
            os.replace(FOLDER / "draft", FOLDER / "last.pt")
        if step == 9:
            save(net, FOLDER / "late.pt")
        if step == 10:
            save({"model": state, "last": Killer()}, FOLDER / "last.pt")
    time.sleep(60)


def trainers():
    import lightning
    import transformers

    config = transformers.GPT2Config(n_layer=1, n_head=1, n_embd=8, n_positions=8, vocab_size=16)
    tokens = [{"input_ids": each, "labels": each} for each in torch.randint(16, (64, 8))]
    options = {"max_steps": 6, "save_steps": 2, "save_total_limit": 2, "report_to": []}
    arguments = transformers.TrainingArguments(FOLDER / "hf", use_cpu=True, **options)
    model = transformers.GPT2LMHeadModel(config)
    transformers.Trainer(model, arguments, train_dataset=tokens).train()

    class Regression(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = nn.Linear(4, 1)

        def training_step(self, batch):
            return self.net(batch).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    trainer = lightning.Trainer(max_epochs=1, default_root_dir=FOLDER, logger=False)
    trainer.fit(Regression(), torch.utils.data.DataLoader(torch.randn(64, 4), 8))


def zero():
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # which takes minutes to build
    deepspeed.init_distributed("gloo")
    net = nn.Linear(4, 2)
    config = {"train_micro_batch_size_per_gpu": 8, "zero_optimization": {"stage": 2}}
    optimizer = torch.optim.Adam(net.parameters())
    engine, *_ = deepspeed.initialize(model=net, optimizer=optimizer, config=config)
    for tag in None, "best":
        engine.backward(engine(torch.randn(8, 4)).square().mean())
        engine.step()
        engine.save_checkpoint(FOLDER, tag)


{"ranks": ranks, "trainers": trainers, "zero": zero}[sys.argv[1]]()
