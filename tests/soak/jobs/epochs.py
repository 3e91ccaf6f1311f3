"""A CNN under DDP: many epochs, loader workers, evaluation on one rank, checkpoints, a resume."""

import torch
import torch.distributed as dist
from common import LAUNCH, SCRATCH, digits, leave_group, replicated, scaled
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

EPOCHS = scaled(110)
dist.init_process_group("gloo")
torch.manual_seed(0)
pictures, labels = map(torch.from_numpy, digits())
training = TensorDataset(pictures[:1500], labels[:1500])
sampler = DistributedSampler(training)
loader = DataLoader(training, 16, sampler=sampler, num_workers=1, persistent_workers=True)
held_out = DataLoader(TensorDataset(pictures[1500:], labels[1500:]), 64)

features = nn.Conv2d(1, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 32, 3), nn.ReLU()
net = nn.Sequential(*features, nn.Flatten(), nn.Dropout(0.3), nn.Linear(512, 10))
optimizer = torch.optim.AdamW(net.parameters(), 2e-3)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS * len(loader))
parts, path = {"net": net, "optimizer": optimizer, "schedule": schedule}, SCRATCH / "last.pt"
if LAUNCH:
    for name, state in torch.load(path).items():
        parts[name].load_state_dict(state)
model, criterion = replicated(net), nn.CrossEntropyLoss()

for epoch in range(EPOCHS // 2, EPOCHS) if LAUNCH else range(EPOCHS // 2):
    sampler.set_epoch(epoch)
    model.train()
    for batch, target in loader:
        optimizer.zero_grad()
        criterion(model(batch + 0.1 * torch.randn_like(batch)), target).backward()
        optimizer.step()
        schedule.step()
    if dist.get_rank() == 0:
        net.eval()
        with torch.no_grad():
            print(epoch, sum(criterion(net(batch), target).item() for batch, target in held_out))
        torch.save({name: part.state_dict() for name, part in parts.items()}, path)
    dist.barrier()
leave_group()
