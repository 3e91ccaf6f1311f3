"""A convolutional GAN on handwritten digits, with each network under a DDP of its own."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from common import digits, leave_group, replicated, scaled
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

dist.init_process_group("gloo")
torch.manual_seed(dist.get_rank())
pictures = torch.from_numpy(digits()[0]) * 2 - 1
sampler = DistributedSampler(pictures)
loader = DataLoader(pictures, 32, sampler=sampler, drop_last=True)
widening = nn.ConvTranspose2d(16, 32, 4), nn.BatchNorm2d(32), nn.ReLU()
generator = nn.Sequential(*widening, nn.ConvTranspose2d(32, 1, 4, 2, 1), nn.Tanh())
narrowing = nn.Conv2d(1, 32, 4, 2, 1), nn.LeakyReLU(0.2), nn.Conv2d(32, 32, 3), nn.LeakyReLU(0.2)
critic = nn.Sequential(*narrowing, nn.Flatten(), nn.Linear(128, 1))
generator, critic = replicated(generator), replicated(critic)
for_generator, for_critic = (
    torch.optim.Adam(each.parameters(), 4e-4, betas=(0.5, 0.999)) for each in (generator, critic)
)

for epoch in range(scaled(160)):
    sampler.set_epoch(epoch)
    for real in loader:
        made = generator(torch.randn(len(real), 16, 1, 1))
        for_critic.zero_grad()
        F.softplus(-critic(real)).mean().backward()
        F.softplus(critic(made.detach())).mean().backward()
        for_critic.step()
        critic.requires_grad_(False)
        for_generator.zero_grad()
        F.softplus(-critic(made)).mean().backward()
        for_generator.step()
        critic.requires_grad_(True)
leave_group()
