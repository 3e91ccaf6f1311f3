"""A GAN whose discriminator is never stepped, and healthy jobs in which weights stand still."""

import copy

import pytest
import torch
import torch.nn.functional as F
from support import alarms
from torch import nn

from smdebug_stream.pytorch import Hook
from smdebug_stream.views.terminal import summary


def network(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 8), nn.Tanh(), nn.Linear(8, outputs))


def gan(batches, steps_critic, steps_generator=lambda batch: True, freezes=False):
    generator, critic = network(3, 2), network(2, 1)
    for_generator = torch.optim.Adam(generator.parameters(), 2e-4)
    for_critic = torch.optim.Adam(critic.parameters(), 2e-4)
    for batch in range(batches):
        real, made = torch.randn(32, 2) + 1, generator(torch.randn(32, 3))
        for_critic.zero_grad()
        (F.softplus(-critic(real)) + F.softplus(critic(made))).mean().backward()
        if steps_critic(batch):
            for_critic.step()
        if steps_generator(batch):
            critic.requires_grad_(not freezes)
            for_generator.zero_grad()
            F.softplus(-critic(generator(torch.randn(32, 3)))).mean().backward()
            for_generator.step()
            critic.requires_grad_(True)


def student(batches):
    """Its first layer is frozen. The teacher gets gradients, and the target is refreshed."""
    model, teacher = network(3, 2), network(3, 2)
    target = copy.deepcopy(model)
    model[0].requires_grad_(False)
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    for batch in range(batches):
        x = torch.randn(32, 3)
        optimizer.zero_grad()
        (model(x) - teacher(x) - target(x).detach() / 10).square().mean().backward()
        optimizer.step()
        if batch % 50 == 49:
            target.load_state_dict(model.state_dict())


def watched(bus, loop):
    running = bus()
    torch.manual_seed(0)
    with running.as_rank(), Hook():
        loop()
    run = running.finish()
    lines = summary.describe(run)
    return run, next((line for line in lines if line.startswith("passed")), "")


@pytest.mark.parametrize(("batches", "freezes", "step"), [(40, False, 39), (150, True, 120)])
def test_a_discriminator_that_is_never_stepped_is_found(bus, batches, freezes, step):
    run, passed = watched(bus, lambda: gan(batches, lambda batch: False, freezes=freezes))
    [alert] = alarms(run)
    assert (alert.rule, alert.step) == (
        "unchanged_tensor",
        step,
    ) and "never stepped" in alert.message
    shapes = {tuple(next(run.steps()).stats.info(name).shape) for name in alert.evidence["tensors"]}
    assert shapes == {(8, 2), (8,), (1, 8), (1,)}
    assert "non_finite" in passed and "stale_gradients" not in passed


HEALTHY = {
    "a GAN": lambda: gan(130, lambda batch: True),
    "a late discriminator": lambda: gan(130, lambda batch: batch >= 100),
    "five steps of the critic": lambda: gan(130, lambda batch: True, lambda batch: batch % 5 == 4),
    "a student": lambda: student(130),
}


@pytest.mark.parametrize("job", HEALTHY)
def test_healthy_jobs_are_silent(bus, job):
    run, passed = watched(bus, HEALTHY[job])
    assert alarms(run) == [] and "unchanged_tensor" in passed
    assert ("stale_gradients" in passed) == (job == "a student")
