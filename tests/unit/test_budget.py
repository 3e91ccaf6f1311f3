"""The choice of how often layers' outputs are read, on a made-up host and device."""

import pytest

from smdebug_stream.events.serialization import from_builtins, to_builtins
from smdebug_stream.protocol.capture import Capture
from smdebug_stream.rank.step.budget import FIRST_ROUND, ROUND, Budget, timed_by
from smdebug_stream.rank.step.phases import HostClock

STEP = 1.0
LAYERS = 64


class Device:
    """A clock that only the work given to it moves."""

    name = "cuda"

    def __init__(self):
        self.now = 0.0
        self.marks = 0

    def stamp(self, reuse=None):
        self.marks += 1
        return self.now

    def passed(self, stamp):
        return True

    def between(self, first, last):
        return last - first

    def work(self, stopwatch, seconds):
        with timed_by(stopwatch):
            self.now += seconds


class Job:
    """A cost is a pair: that of all else, and that of all outputs. The last layer is half of it."""

    def __init__(self, host=(0, 0), device=(0, 0), on_gpu=True, **capture):
        self.host, self.on_device = host, device
        self.device = Device()
        self.clock = self.device if on_gpu else HostClock()
        self.capture = Capture(**capture)
        self.budget = Budget()
        self.step = 0
        self.heads = []

    def train(self, steps):
        """Returns the period of the last."""
        for _ in range(steps):
            account = self.budget.begin_step(True, self.capture, self.clock)
            self.device.work(account.device_for_rest, self.on_device[0])
            for layer in range(self.step % account.outputs_every, LAYERS, account.outputs_every):
                share = 0.5 if layer == LAYERS - 1 else 0.5 / (LAYERS - 1)
                self.device.work(account.device_for_outputs, share * self.on_device[1])
                account.host_for_outputs += self.host[1] / LAYERS
            assert account.ready()
            self.heads.append(account.settle(self.host[0] + account.host_for_outputs, STEP))
            self.step += 1
        return account.outputs_every


@pytest.mark.parametrize(
    ("host", "device", "period"),
    [
        ((0.005, 0.01), (0.005, 0.01), 1),  # each is held to the budget by itself
        ((0.005, 0.001), (0.01, 0.06), 8),
        ((0.013, 0.018), (0.001, 0.03), 4),
        ((0.01, 0.0095), (0.001, 0.001), 2),  # 1 would just fit, with nothing to spare
        ((0.03, 0.01), (0.001, 0.001), 64),
        ((0.03, 0.0), (0.03, 0.0), 1),  # no output takes turns, so none is said to
    ],
)
def test_it_settles_on_the_shortest_period_that_fits(host, device, period):
    job = Job(host, device)
    assert job.train(FIRST_ROUND) == 1
    assert [job.train(ROUND) for _ in range(4)] == [period] * 4


def test_the_devices_time_stays_within_the_budget_and_is_reported():
    job = Job(device=(0.01, 0.06))
    job.train(FIRST_ROUND)
    reported = [head["device_cost"] for head in job.heads if head["device_cost"] is not None]
    assert reported == pytest.approx([0.07] * 4)
    began, marks = job.device.now, job.device.marks
    job.train(8 * ROUND)
    assert 0.015 < (job.device.now - began) / (8 * ROUND) <= 0.02
    assert (job.device.marks - marks) / (8 * ROUND) < 1


def test_it_follows_a_change_in_cost_both_ways():
    job = Job(host=(0.01, 0.24))
    assert job.train(FIRST_ROUND + ROUND) == 32
    job.host = 0.01, 0.015
    assert job.train(2 * ROUND) == 2
    job.host = 0.01, 0.12
    assert job.train(2 * ROUND) == 16


@pytest.mark.parametrize(
    ("settings", "period"),
    [
        ({"budget": 0.06}, 2),
        ({"budget": 1}, 1),
        ({"every": {"outputs": 1}}, 1),
        ({"every": {"outputs": 10}, "budget": 0.001}, 1),
        ({"every": {"weights": 10}}, 8),
        ({"on_gpu": False}, 1),
        ({"on_gpu": False, "budget": 0.02}, 8),
    ],
)
def test_the_settings(settings, period):
    assert Job(host=(0.01, 0.06), **settings).train(FIRST_ROUND + 1) == period


def test_an_evaluation_takes_the_period_and_has_no_say_in_it():
    job = Job(host=(0.01, 0.06))
    job.train(FIRST_ROUND + 1)
    for _ in range(2 * ROUND):
        account = job.budget.begin_step(False, job.capture, job.clock)
        assert account.settle(5.0, 0.1) == {"outputs_every": 8, "device_cost": None}
    assert job.train(ROUND) == 8


def test_a_budget_reaches_the_ranks_as_it_was_set_or_not_set():
    assert from_builtins(to_builtins(Capture()), Capture).budget is None
    assert from_builtins(to_builtins(Capture(budget=0.1)), Capture).budget == 0.1
