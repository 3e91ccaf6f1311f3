"""PPO on Gymnasium's CartPole: rollouts with no gradients, and a rate that falls to zero."""

import gymnasium
import torch
from common import scaled
from torch import nn

ROUNDS, LENGTH, WORLDS, DISCOUNT, TRACE = scaled(250), 64, 8, 0.99, 0.95


class Agent(nn.Module):
    def __init__(self):
        super().__init__()
        self.actor, self.critic = (
            nn.Sequential(
                nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, n)
            )
            for n in (2, 1)
        )

    def forward(self, state):
        return self.actor(state), self.critic(state)[:, 0]


@torch.no_grad()
def roll_out(state):
    moves = []
    for _ in range(LENGTH):
        logits, value = agent(state)
        policy = torch.distributions.Categorical(logits=logits)
        action = policy.sample()
        after, reward, ended, cut_off, _ = worlds.step(action.numpy())
        outcome = torch.tensor(reward).float(), torch.tensor(~(ended | cut_off))
        moves.append((state, action, policy.log_prob(action), value, *outcome))
        state = torch.tensor(after)
    next_value, advantage, rows = agent(state)[1], 0, []
    for seen, action, chance, value, reward, goes_on in reversed(moves):
        surprise = reward + DISCOUNT * next_value * goes_on - value
        advantage, next_value = surprise + DISCOUNT * TRACE * goes_on * advantage, value
        rows.append((seen, action, chance, advantage, advantage + value))
    return state, [torch.cat(column) for column in zip(*rows, strict=True)]


torch.manual_seed(0)
worlds, agent = gymnasium.make_vec("CartPole-v1", WORLDS), Agent()
optimizer = torch.optim.Adam(agent.parameters(), 5e-4, eps=1e-5)
schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, ROUNDS)
state = torch.tensor(worlds.reset(seed=0)[0])
for _ in range(ROUNDS):
    state, columns = roll_out(state)
    for _ in range(4):
        for chosen in torch.randperm(LENGTH * WORLDS).chunk(4):
            seen, action, chance, advantage, worth = (column[chosen] for column in columns)
            logits, value = agent(seen)
            policy = torch.distributions.Categorical(logits=logits)
            ratio = (policy.log_prob(action) - chance).exp()
            advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
            gain = torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage).mean()
            optimizer.zero_grad()
            (
                0.25 * (value - worth).square().mean() - gain - 0.01 * policy.entropy().mean()
            ).backward()
            nn.utils.clip_grad_norm_(agent.parameters(), 0.5)
            optimizer.step()
    schedule.step()
print("mean worth", float(columns[-1].mean()))
