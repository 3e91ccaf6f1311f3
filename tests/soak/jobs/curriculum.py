"""A transformer that learns Python from scratch. Its lengths grow, and later its batch doubles."""

import contextlib

import torch
import torch.distributed as dist
import torch.nn.functional as F
from common import leave_group, replicated, scaled, source_code
from torch import nn

STEPS, WIDTH, SHORTEST, LONGEST = scaled(2600), 64, 16, 128


class Writer(nn.Module):
    def __init__(self):
        super().__init__()
        self.bytes, self.places = nn.Embedding(256, WIDTH), nn.Embedding(LONGEST, WIDTH)
        layer = nn.TransformerEncoderLayer(WIDTH, 4, 256, 0, batch_first=True, norm_first=True)
        self.layers = nn.TransformerEncoder(layer, 3, nn.LayerNorm(WIDTH), False)
        self.head = nn.Linear(WIDTH, 256)

    def forward(self, text):
        length = text.shape[1]
        mask = nn.Transformer.generate_square_subsequent_mask(length)
        x = self.bytes(text) + self.places(torch.arange(length))
        return self.head(self.layers(x, mask, is_causal=True))


dist.init_process_group("gloo")
torch.manual_seed(dist.get_rank())
code = torch.from_numpy(source_code())
model = replicated(Writer())
optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
schedule = torch.optim.lr_scheduler.LambdaLR(
    optimizer, lambda step: min(step / 100, 1, 4 * (1 - step / STEPS))
)
for step in range(STEPS):
    length = min(SHORTEST + 8 * (20 * step // STEPS), LONGEST)
    micro_batches = 2 if step > 0.8 * STEPS else 1
    optimizer.zero_grad()
    for micro in range(micro_batches):
        text = code[torch.randint(len(code) - length, (8, 1)) + torch.arange(length + 1)]
        with model.no_sync() if micro + 1 < micro_batches else contextlib.nullcontext():
            loss = F.cross_entropy(model(text[:, :-1]).flatten(0, 1), text[:, 1:].flatten())
            (loss / micro_batches).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1)
    optimizer.step()
    schedule.step()
    if step % 100 == 0:
        dist.all_reduce(total := loss.detach())
        print(step, float(total) / 2)
leave_group()
