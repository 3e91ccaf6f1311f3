"""Trains a small language model on Python's built-in help, until a bug in its schedule wrecks it.

    smdebug-stream run --out runs/wrecked -- python examples/wrecked_language_model.py
    smdebug-stream run --out runs/saved --roll-back -- python examples/wrecked_language_model.py

For three steps the learning rate is 300 times too high. The script knows nothing of the monitor,
and never saves a checkpoint.
"""

import pydoc_data.topics

import torch
from torch import nn

STEPS, BUGGY_STEPS = 700, range(400, 403)
BATCH, LENGTH, WIDTH, BYTES = 32, 32, 64, 256


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.bytes = nn.Embedding(BYTES, WIDTH)
        self.places = nn.Parameter(torch.randn(LENGTH, WIDTH))
        layer = nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, dropout=0.0, batch_first=True)
        self.body = nn.TransformerEncoder(layer, 2)
        self.head = nn.Linear(WIDTH, BYTES)

    def forward(self, text):
        mask = nn.Transformer.generate_square_subsequent_mask(LENGTH)
        return self.head(self.body(self.bytes(text) + self.places, mask, is_causal=True))


torch.manual_seed(0)
words = " ".join(pydoc_data.topics.topics.values()).split()
text = torch.tensor(list(" ".join(words).encode()))
model = LanguageModel()
optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda at: 300 if at in BUGGY_STEPS else 1)

for step in range(STEPS):
    batch = text[torch.randint(len(text) - LENGTH, (BATCH, 1)) + torch.arange(LENGTH + 1)]
    loss = nn.functional.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    schedule.step()
    if step % 100 == 99:
        print(f"step {step}: loss {loss.item():.2f}", flush=True)
