"""The monitor's time is in no phase. The clock here moves only as the test says."""

import time
import types

import pytest
import torch
from torch import nn

from smdebug_stream.pytorch import Hook
from smdebug_stream.rank.step import phases
from smdebug_stream.rank.step.block import StepBlock
from smdebug_stream.rank.step.phases import OverheadTimer, Timeline

SCRIPT = {"input": 0.25, "forward": 2.0, "backward": 4.0, "sync": 0.0, "optimizer": 1.0}
"""Seconds. Besides, the monitor takes one to read a tensor, and one to finish a step."""


@pytest.fixture
def clock(monkeypatch):
    clock = types.SimpleNamespace(now=0.0, ours=0.0, time=time.time)
    clock.perf_counter = lambda: clock.now
    monkeypatch.setattr(phases, "time", clock)
    return clock


def test_phases_are_what_the_script_took(bus, clock, monkeypatch):
    def slowly(function):
        def call(*args, **kwargs):
            clock.now += 1
            clock.ours += 1
            return function(*args, **kwargs)

        return call

    def spend(phase):
        clock.now += SCRIPT[phase]

    for name in ("add", "slot", "slots", "finish"):
        monkeypatch.setattr(StepBlock, name, slowly(getattr(StepBlock, name)))
    running, ours = bus(), []
    with running.as_rank(), Hook() as hook:
        model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        model[1].register_forward_hook(lambda *_: spend("forward"))
        model[0].bias.register_hook(lambda _: spend("backward"))
        optimizer.register_step_pre_hook(lambda *_: spend("optimizer"))
        for _ in range(6):
            spend("input")
            model(torch.randn(8, 4)).square().mean().backward()
            optimizer.step()
            hook.save_scalar("rate", 0.1)
            ours.append(clock.ours)
    run = running.finish()
    for step in run.steps():
        assert {phase: seconds[0] for phase, seconds in step.phases.items()} == SCRIPT
        assert step.duration[0] == sum(SCRIPT.values()) + step.cost[0]
    assert step.cost[0] == ours[-1] - ours[-2] > 5
    spans = [each for each in run.table("spans").to_pylist() if each["category"] == "phase"]
    assert sum(each["duration"] for each in spans) == pytest.approx(6 * sum(SCRIPT.values()))


def test_on_a_device_only_the_wait_for_input_holds_our_time(clock):
    device = types.SimpleNamespace(
        name="cuda", stamp=lambda reuse=None: clock.now, between=lambda first, last: last - first
    )
    own = OverheadTimer()
    timeline = Timeline(device, own)
    clock.now += 1
    own.start()
    clock.now += 2
    timeline.enter("forward")
    clock.now += 4
    own.stop()
    clock.now += 8
    timeline.end()
    assert (timeline.report()["phases"][:2], timeline.cost()) == ([1, 12], 6)
