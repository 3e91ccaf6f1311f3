"""Fine-tunes ResNet-18 on digits: a new head alone, and then all of it from that checkpoint."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from common import SCRATCH, digits, leave_group, replicated, scaled
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
from transformers import ResNetForImageClassification

dist.init_process_group("gloo")
torch.manual_seed(0)
pictures, labels = map(torch.from_numpy, digits())
pictures = F.interpolate(pictures, 32, mode="bilinear").expand(-1, 3, -1, -1)
examples = TensorDataset(pictures, labels)


def resnet():
    options = {"num_labels": 10, "ignore_mismatched_sizes": True}
    return ResNetForImageClassification.from_pretrained("microsoft/resnet-18", **options).train()


def train(net, epochs, rate):
    sampler = DistributedSampler(examples)
    loader = DataLoader(examples, 24, sampler=sampler, drop_last=True)
    model = replicated(net)
    trained = [each for each in net.parameters() if each.requires_grad]
    optimizer = torch.optim.SGD(trained, rate, momentum=0.9, weight_decay=5e-4)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, rate, epochs * len(loader))
    for epoch in range(epochs):
        sampler.set_epoch(epoch)
        for batch, target in loader:
            shifted = batch.roll(torch.randint(-3, 4, (2,)).tolist(), (2, 3))
            optimizer.zero_grad()
            model(shifted, labels=target).loss.backward()
            optimizer.step()
            schedule.step()


first = resnet()
first.resnet.requires_grad_(False)
train(first, scaled(6), 0.02)
if dist.get_rank() == 0:
    torch.save(first.state_dict(), SCRATCH / "head.pt")
dist.barrier()
del first

second = resnet()
second.load_state_dict(torch.load(SCRATCH / "head.pt"))
train(second, scaled(8), 0.005)
leave_group()
