"""A small Llama from scratch under FSDP2, with activation checkpoints and sharded checkpoints."""

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from common import IS_BF16, SCRATCH, leave_group, scaled, source_code
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils.data import DataLoader, DistributedSampler
from transformers import LlamaConfig, LlamaForCausalLM, get_cosine_schedule_with_warmup

STEPS, LENGTH = scaled(1200), 64
dist.init_process_group("gloo")
torch.manual_seed(0)
code = torch.from_numpy(source_code())
pieces = code[: len(code) // LENGTH * LENGTH].view(-1, LENGTH)
sizes = {"hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 3}
model = LlamaForCausalLM(LlamaConfig(vocab_size=256, num_attention_heads=4, **sizes))
model.gradient_checkpointing_enable()
mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
for part in (*model.model.layers, model):
    fully_shard(
        part, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16 if IS_BF16 else None)
    )
optimizer = torch.optim.AdamW(model.parameters(), 3e-3, betas=(0.9, 0.95))
schedule = get_cosine_schedule_with_warmup(optimizer, 50, STEPS)
loader = DataLoader(pieces, 8, sampler=DistributedSampler(pieces))

for step, text in zip(range(STEPS), loader, strict=False):
    model(input_ids=text, labels=text, use_cache=False).loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
    optimizer.step()
    schedule.step()
    optimizer.zero_grad()
    if step % 300 == 299:
        dcp.save(model.state_dict(), checkpoint_id=SCRATCH / str(step))
leave_group()
