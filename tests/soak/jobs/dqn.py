"""Deep Q-learning on Gymnasium's Acrobot: a replay buffer that fills, and a target network."""

import copy
import random

import gymnasium
import numpy as np
import torch
from common import scaled
from torch import nn

STEPS, FIRST_MOVES, MOVES_A_STEP = scaled(6000), 1000, 3
random.seed(0)
torch.manual_seed(0)
world = gymnasium.make("Acrobot-v1")
net = nn.Sequential(nn.Linear(6, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 3))
target = copy.deepcopy(net)
optimizer, criterion = torch.optim.Adam(net.parameters(), 5e-4), nn.SmoothL1Loss()
state, memory = world.reset(seed=0)[0], []

for move in range(FIRST_MOVES + STEPS * MOVES_A_STEP):
    action = random.randrange(3)
    if random.random() > max(1 - move / STEPS, 0.05):
        with torch.no_grad():
            action = int(net(torch.tensor(state)[None]).argmax())
    after, reward, ended, cut_off, _ = world.step(action)
    memory.append((state, action, np.float32(reward), after, not ended))
    state = world.reset()[0] if ended or cut_off else after
    if move >= FIRST_MOVES and move % MOVES_A_STEP == 0:
        columns = zip(*random.sample(memory, 128), strict=True)
        seen, actions, rewards, afters, goes_on = (torch.tensor(np.array(each)) for each in columns)
        with torch.no_grad():
            worth = rewards + 0.99 * goes_on * target(afters).amax(1)
        optimizer.zero_grad()
        criterion(net(seen).gather(1, actions[:, None])[:, 0], worth).backward()
        optimizer.step()
    if move % 500 == 0:
        target.load_state_dict(net.state_dict())
