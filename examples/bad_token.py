"""Trains a small text classifier, and crashes on a token that its embedding doesn't have.

    smdebug-stream run --out runs/b -- torchrun --nproc-per-node 2 examples/bad_token.py

One of the 4,096 texts was encoded with a larger vocabulary. The script knows nothing of the
monitor, and its own log says only "index out of range in self" and "Connection closed by peer".
"""

from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

VOCABULARY = 1000


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(VOCABULARY, 32)
        self.head = nn.Linear(32, 2)

    def forward(self, tokens):
        return self.head(self.words(tokens).mean(1))


def main():
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    texts = torch.randint(VOCABULARY, (4096, 12))
    data = TensorDataset(texts, (texts.float().mean(1) > VOCABULARY / 2).long())
    texts[2731, 4] = 1207
    net = Classifier()
    model = nn.parallel.DistributedDataParallel(net)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    folder = Path("runs/checkpoints")
    folder.mkdir(parents=True, exist_ok=True)

    loader = DataLoader(data, 16, sampler=DistributedSampler(data, shuffle=False))
    for step, (tokens, labels) in enumerate(loader):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(tokens), labels).backward()
        optimizer.step()
        if step % 40 == 0 and dist.get_rank() == 0:
            torch.save(net.state_dict(), folder / f"step-{step}.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
