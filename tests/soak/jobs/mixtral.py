"""A small Mixtral from scratch. The fault: no balancing loss, and a rate that is far too high."""

import torch
from common import IS_FAULTY, scaled, source_code
from transformers import MixtralConfig, MixtralForCausalLM, get_cosine_schedule_with_warmup

STEPS, LENGTH = 150 if IS_FAULTY else scaled(800), 64
torch.manual_seed(0)
code = torch.from_numpy(source_code())
pieces = code[: len(code) // LENGTH * LENGTH].view(-1, LENGTH)
config = MixtralConfig(
    vocab_size=256,
    hidden_size=64,
    intermediate_size=64,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=4,
    num_local_experts=16,
    output_router_logits=True,
    router_aux_loss_coef=0.0 if IS_FAULTY else 0.02,
)
model = MixtralForCausalLM(config)
optimizer = torch.optim.AdamW(model.parameters(), 3e-2 if IS_FAULTY else 3e-3, betas=(0.9, 0.95))
schedule = get_cosine_schedule_with_warmup(optimizer, 0 if IS_FAULTY else 50, STEPS)

for _ in range(STEPS):
    text = pieces[torch.randint(len(pieces), (8,))]
    model(input_ids=text, labels=text, use_cache=False).loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
    optimizer.step()
    schedule.step()
    optimizer.zero_grad()
