"""The choice of how often outputs and weights are read, on a made-up host and device."""

import itertools

import pytest

from smdebug_stream.events.serialization import from_builtins, to_builtins
from smdebug_stream.protocol.capture import OUTPUT_PERIODS, Capture
from smdebug_stream.rank.step.budget import FIRST_ROUND, ROUND, Budget, Turn, timed_by
from smdebug_stream.rank.step.phases import HostClock
from smdebug_stream.rules import config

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
    """A cost is the seconds of all else, of all outputs and, if given, of all weights.

    On the device, the last layer is half of its group.
    """

    def __init__(self, host=(0, 0), device=(0, 0), on_gpu=True, seconds=1.0, small=(), **capture):
        self.host, self.on_device = host, device
        self.seconds, self.small = seconds, small
        self.device = Device()
        self.clock = self.device if on_gpu else HostClock()
        self.capture = Capture(**capture)
        self.budget = Budget()
        self.step = 0
        self.heads = []

    def train(self, steps):
        """Returns the last step's period for outputs."""
        for _ in range(steps):
            account = self.budget.begin_step(self.step, True, self.capture, self.clock, self.small)
            self.device.work(account.device_for_rest, self.on_device[0])
            turns = account.outputs, account.weights
            for turn, host, device in zip(turns, self.host[1:], self.on_device[1:] * 2):  # noqa: B905
                for layer in range(turn.due, LAYERS, turn.every):
                    share = 0.5 if layer == LAYERS - 1 else 0.5 / (LAYERS - 1)
                    self.device.work(turn.device, share * device)
                    turn.host += host / LAYERS
            assert account.ready()
            host = self.host[0] + sum(turn.host for turn in turns)
            self.heads.append(account.settle(host, self.seconds))
            self.weights_every = account.weights.every
            self.step += 1
        return account.outputs.every


# Of a GPU's 20 ms, the host plans for 8 and the device for 18, and the rotation has 2.5 at least.
@pytest.mark.parametrize(
    ("host", "device", "period"),
    [
        ((0.002, 0.005), (0.005, 0.01), 1),  # each is held to the budget by itself
        ((0.005, 0.001), (0.01, 0.06), 8),
        ((0.003, 0.018), (0.001, 0.03), 4),
        ((0.001, 0.001), (0.01, 0.0095), 2),  # 1 would just fit, with nothing to spare
        ((0.03, 0.009), (0.001, 0.001), 4),  # no period would fit, and it doesn't go blind for that
        ((0.03, 1.0), (0.001, 0.001), 64),
        ((0.03, 0.0), (0.03, 0.0), 1),  # no output takes turns, so none is said to
    ],
)
def test_it_settles_on_the_shortest_period_that_fits(host, device, period):
    job = Job(host, device)
    assert job.train(FIRST_ROUND) == 1
    assert [job.train(ROUND) for _ in range(4)] == [period] * 4


@pytest.mark.parametrize(
    ("outputs", "weights", "periods"),
    [(0.1, 0.002, (32, 1)), (0.1, 0.01, (32, 4)), (0.001, 0.01, (1, 2))],
)
def test_weights_and_outputs_share_the_room(outputs, weights, periods):
    job = Job(host=(0.001, outputs, weights))
    assert (job.train(FIRST_ROUND + ROUND), job.weights_every) == periods
    assert outputs / periods[0] + weights / periods[1] <= 0.007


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
    job = Job(host=(0.001, 0.2))
    assert job.train(FIRST_ROUND + ROUND) == 32
    job.host = 0.001, 0.012
    assert job.train(2 * ROUND) == 2
    job.host = 0.001, 0.1
    assert job.train(2 * ROUND) == 16


@pytest.mark.parametrize(
    ("settings", "periods"),
    [
        ({}, (8, 8)),
        ({"budget": 0.07}, (2, 2)),
        ({"budget": 1}, (1, 1)),
        ({"every": {"outputs": 1}}, (1, 8)),
        ({"every": {"outputs": 10}, "budget": 0.001}, (1, 64)),
        ({"every": {"weights": 10}}, (8, 8)),
        ({"every": {"weights": 10, "gradients": 1}}, (8, 1)),
        ({"on_gpu": False}, (2, 4)),
        ({"on_gpu": False, "budget": 0.02}, (8, 8)),
        ({"small": ["outputs"]}, (1, 8)),
        ({"small": ["weights", "gradients"]}, (8, 1)),
        ({"small": ["outputs"], "budget": 0.02}, (8, 8)),
    ],
)
def test_the_settings(settings, periods):
    job = Job(host=(0.001, 0.02, 0.02), **settings)
    assert (job.train(FIRST_ROUND + 1), job.weights_every) == periods


def test_the_default_budget_is_never_under_half_a_millisecond():
    quick = {"host": (0, 0.00019), "on_gpu": False, "seconds": 0.001}
    assert Job(**quick).train(FIRST_ROUND + 1) == 1
    assert Job(**quick, budget=0.05).train(FIRST_ROUND + 1) == 16


def test_it_reads_everything_for_the_steps_that_are_asked_for():
    job = Job(host=(0.001, 0.02, 0.02))
    job.budget.read_all(20, 3)
    job.budget.read_all(22, 2)
    periods = [(job.train(1), job.weights_every) for _ in range(30)]
    assert periods[FIRST_ROUND:] == [(8, 8)] * 8 + [(1, 1)] * 4 + [(8, 8)] * 6


def test_a_longer_period_reads_part_of_what_a_shorter_one_does_and_leaves_nothing_out():
    def due(step, every):
        return set(range(Turn.at(step, every).due, 100, every))

    for step in range(300):
        for shorter, longer in itertools.pairwise(OUTPUT_PERIODS):
            assert due(step, longer) < due(step, shorter)
            later = (due(step + more, longer) for more in range(longer + 1))
            assert set().union(*later) == set(range(100))
    assert set().union(*(due(step, 2) for step in range(0, 128, 2))) == set(range(100))


def test_an_evaluation_takes_the_period_and_has_no_say_in_it():
    job = Job(host=(0.001, 0.05))
    job.train(FIRST_ROUND + 1)
    for batch in range(2 * ROUND):
        account = job.budget.begin_step(batch, False, job.capture, job.clock)
        assert account.settle(5.0, 0.1) == {"outputs_every": 8, "device_cost": None}
    assert job.train(ROUND) == 8


def test_one_number_sets_every_default_collection(tmp_path):
    (path := tmp_path / "a.toml").write_text("capture.every = 1")
    every = config.load(str(path)).capture.every
    assert every == dict.fromkeys(Capture().due(0), 1) and "outputs" in every


def test_a_budget_reaches_the_ranks_as_it_was_set_or_not_set():
    assert from_builtins(to_builtins(Capture()), Capture).budget is None
    assert from_builtins(to_builtins(Capture(budget=0.1)), Capture).budget == 0.1
