"""RL with Ray actors in roles. The critic has its own pace, and the generator holds bfloat16.

python roles.py FOLDER healthy|faulty [RAY_ADDRESS]

In the faulty job, the critic's rank 1 gets a NaN, the generator's updates stop, and then it dies.
"""

import os
import signal
import sys
import time

import ray
import torch
import torch.distributed as dist
from tensorboardX import SummaryWriter
from torch import nn

FOLDER, IS_FAULTY = sys.argv[1], sys.argv[2] == "faulty"
STEPS, NAN_AT, STALE_FROM = 70, 20, 16


def network(outputs):
    torch.manual_seed(outputs)
    return nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, outputs))


class Learner:
    def __init__(self, rank, world, outputs):
        meeting = f"file://{FOLDER}/meeting-{outputs}"
        dist.init_process_group("gloo", init_method=meeting, rank=rank, world_size=world)
        self.net = network(outputs)
        self.model = nn.parallel.DistributedDataParallel(self.net)
        self.optimizer = torch.optim.Adam(self.net.parameters(), 1e-2)
        torch.manual_seed(rank)

    def train(self, is_spoilt=False):
        x = torch.randn(32, 8)
        self.optimizer.zero_grad()
        (self.model(x.log() if is_spoilt else x) - x[:, :1].sign()).square().mean().backward()
        self.optimizer.step()

    def weights(self):
        return self.net.state_dict()


@ray.remote(num_cpus=0)
class Policy(Learner):
    pass


@ray.remote(num_cpus=0)
class Generator:
    def __init__(self):
        self.net = network(4).bfloat16()

    def load(self, weights):
        for name, weight in self.net.named_parameters():
            weight.data.copy_(weights[name])

    @torch.no_grad()
    def answer(self):
        return self.net(torch.ones(2, 8).bfloat16()).sum().item()

    def die(self):
        os.kill(os.getpid(), signal.SIGKILL)


if len(sys.argv) > 3:
    variables = ("SMDEBUG_STREAM_BUS", "SMDEBUG_STREAM_TOKEN")
    runtime_env = {
        "worker_process_setup_hook": "smdebug_stream.attach",
        "env_vars": {name: os.environ[name] for name in variables},
    }
    ray.init(sys.argv[3], runtime_env=runtime_env)
else:
    ray.init(num_cpus=1, include_dashboard=False, _node_ip_address="127.0.0.1", _temp_dir=FOLDER)
policy, generator = Policy.remote(0, 1, 4), Generator.remote()
as_critic = Policy.options(runtime_env={"env_vars": {"SMDEBUG_STREAM_ROLE": "critic"}})
critics = [as_critic.remote(rank, 2, 1) for rank in range(2)]
board = SummaryWriter(FOLDER)
for step in range(STEPS):
    if step % 2 == 0 and not (IS_FAULTY and step >= STALE_FROM):
        ray.get(generator.load.remote(policy.weights.remote()))
    ray.get(generator.answer.remote())
    for own_step in (2 * step, 2 * step + 1):
        is_spoilt = IS_FAULTY and own_step == NAN_AT
        ray.get([each.train.remote(is_spoilt and rank == 1) for rank, each in enumerate(critics)])
    ray.get(policy.train.remote())
    board.add_scalar("iteration", step, 1000 * step)
    time.sleep(0.05)
board.close()
if IS_FAULTY:
    ray.get(generator.die.remote())
