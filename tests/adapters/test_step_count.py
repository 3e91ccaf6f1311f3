"""A batch is one step, however many backward passes and optimizers it has."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from smdebug_stream.pytorch import Hook

BATCHES = 12


@pytest.fixture
def steps_of(bus):
    def steps_of(loop, **options):
        running = bus()
        torch.manual_seed(0)
        with running.as_rank(), Hook() as hook:
            loop(hook, **options)
        run = running.finish()
        assert run.events("fault") == []
        return list(run.steps())

    return steps_of


def mlp(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 8), nn.LeakyReLU(), nn.Linear(8, outputs))


def gan(_, steps_critic=True, freezes=False, clips=False, every=1, compiled=False, first="maker"):
    models = {"maker": mlp(4, 2), "critic": mlp(2, 1)}
    names = sorted(models, key=lambda name: name != first)
    optimizers = {name: torch.optim.SGD(models[name].parameters(), 0.01) for name in names}
    maker, critic = models.values()

    def update(name):
        optimizers[name].step()
        optimizers[name].zero_grad()

    if compiled:
        torch._dynamo.reset()
        update = torch.compile(update, backend="eager")
    for batch in range(1, BATCHES + 1):
        made = maker(torch.randn(16, 4))
        F.softplus(-critic(torch.randn(16, 2))).mean().backward()
        F.softplus(critic(made.detach())).mean().backward()
        if steps_critic and batch % every == 0:
            update("critic")
        if clips:
            with torch.no_grad():
                for weight in critic.parameters():
                    weight.clamp_(-0.3, 0.3)
        critic.requires_grad_(not freezes)
        F.softplus(-critic(made)).mean().backward()
        if batch % every == 0:
            update("maker")
        critic.requires_grad_(True)


@pytest.mark.parametrize(
    "habits",
    [
        {"steps_critic": False, "freezes": True},
        {"steps_critic": False, "freezes": True, "first": "critic"},
        {"steps_critic": False, "clips": True},
        {"freezes": True, "every": 3},
        {"freezes": True, "compiled": True},
        {"freezes": True, "clips": True},
    ],
    ids=str,
)
def test_a_gan(steps_of, habits):
    assert len(steps_of(gan, **habits)) == BATCHES // habits.get("every", 1)


def test_a_weight_that_is_clamped_between_micro_batches_ends_no_step(steps_of):
    def loop(_):
        model = mlp(4, 2)
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for batch in range(1, BATCHES + 1):
            model(torch.randn(16, 4)).square().mean().backward()
            with torch.no_grad():
                model[-1].bias.clamp_(-1, 1)
            if batch % 4 == 0:
                optimizer.step()
                optimizer.zero_grad()

    assert [step.signals[0].backward_passes for step in steps_of(loop)] == [4] * 3


def test_an_update_by_hand_ends_a_step(steps_of):
    def loop(hook):
        hook.register_module(model := mlp(4, 2))
        for _ in range(BATCHES):
            model(torch.randn(16, 4)).square().mean().backward()
            with torch.no_grad():
                for weight in model.parameters():
                    weight -= 0.01 * weight.grad
            model.zero_grad()

    assert len(steps_of(loop)) == BATCHES
