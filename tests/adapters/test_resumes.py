"""Real resumes that lose one thing each, and ones that lose nothing or are no resumes."""

import itertools

import pytest
import torch
from support import alarms
from torch import nn
from torch.utils.data import DataLoader

from smdebug_stream.pytorch import Hook

SAVED_AT, ENDS_AT = 50, 55
DATA = torch.randn(6400, 4, generator=torch.Generator().manual_seed(0))


def train(path, first, last, lost="", rate=1e-2, seed=0, loss_factor=1):
    torch.manual_seed(seed)
    net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4))
    optimizer = torch.optim.Adam(net.parameters(), rate)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min((step + 1) / 20, 1))
    parts = {"weights": net, "optimizer": optimizer, "schedule": schedule}
    for name, state in torch.load(path).items() if first else ():
        if name == "weights" and lost == "a layer":
            net.load_state_dict({key: state[key] for key in state if key[0] == "0"}, strict=False)
        elif name not in lost:
            parts[name].load_state_dict(state)
    if lost == "optimizer":
        optimizer.param_groups[0]["lr"] = rate
    for state in optimizer.state.values() if lost == "count" else ():
        state["step"].zero_()
    batches = itertools.islice(DataLoader(DATA, 64), 0 if lost == "data" else first, None)
    for step, batch in zip(range(first, last), batches, strict=False):
        optimizer.zero_grad()
        ((net(batch) - batch).square().mean() * loss_factor).backward()
        optimizer.step()
        schedule.step()
        if step + 1 == SAVED_AT:
            torch.save({name: part.state_dict() for name, part in parts.items()}, path)


def said(run):
    return [alert.message.splitlines()[0].rpartition("has lost ")[2] for alert in alarms(run)]


@pytest.mark.parametrize(
    ("second", "alerts"),
    [
        ({}, []),
        ({"lost": "optimizer"}, ["the optimizer's state"]),
        ({"lost": "count"}, ["the optimizer's state"]),
        ({"lost": "schedule"}, ["its place in the schedule"]),
        ({"lost": "data"}, ["its place in the data"]),
        ({"lost": "weights"}, ["weights"]),
        ({"lost": "weights", "seed": 1}, ["weights"]),
        ({"lost": "a layer"}, ["weights"]),
        ({"lost": "optimizer, schedule", "rate": 1e-3}, []),
        ({"loss_factor": 100}, ["the loss spiked on rank 0 at step 55"]),
    ],
    ids=lambda value: " ".join(map(str, value.values())) if isinstance(value, dict) else "",
)
def test_in_one_process(bus, tmp_path, second, alerts):
    running = bus()
    with running.as_rank(), Hook():
        train(tmp_path / "saved.pt", 0, ENDS_AT)
        train(tmp_path / "saved.pt", SAVED_AT, 65, **second)
    assert said(running.finish()) == alerts


@pytest.mark.parametrize(
    ("first", "lost", "alerts"),
    [
        (SAVED_AT, "", []),
        (SAVED_AT, "optimizer", ["the optimizer's state"]),
        (SAVED_AT, "data", ["its place in the data"]),
        (0, "", []),
    ],
    ids=["right", "optimizer", "data", "the same job again"],
)
def test_in_a_later_launch_from_the_very_last_step(bus, tmp_path, first, lost, alerts):
    for stretch, options in ((0, SAVED_AT), {}), ((first, 65, lost), {"resume": True}):
        running = bus(out=tmp_path / "run", **options)
        with running.as_rank(), Hook():
            train(tmp_path / "saved.pt", *stretch)
        run = running.finish()
    assert said(run) == alerts
