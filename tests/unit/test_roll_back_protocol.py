"""The real parts of `--roll-back`'s protocol, with made-up ranks and a network that loses mail."""

import random
from collections import deque

import pytest

from smdebug_stream.bus.control import roll_back, snapshots
from smdebug_stream.bus.control.roll_back import RollBackControl
from smdebug_stream.bus.control.snapshots import RunningJob
from smdebug_stream.protocol.capture import Capture
from smdebug_stream.protocol.messages import Configure, KeepSnapshot, TakeSnapshot
from smdebug_stream.protocol.roll_back import HarmReport
from smdebug_stream.rank.lifecycle import returning
from smdebug_stream.rank.lifecycle.returning import OutOfStep, ReturnAgent


class Rank:
    """Its weights are the steps that have updated them."""

    def __init__(self):
        self.step, self.weights, self.held = 0, (), {0: ()}
        self.has_exchanged, self.is_connected = False, True
        self.events = []
        self.cost, self.non_finite = 0.0, ""
        self.inbox, self.outbox = deque(), deque()
        self.agent = ReturnAgent(self._send, lambda: self.step)
        self.agent.first_snapshot_taken(0)

    def _send(self, reply):
        if self.is_connected:
            self.outbox.append(reply.snapshots)

    def disconnect(self):
        self.is_connected = False
        self.inbox.clear()
        self.outbox.clear()

    def connect(self):
        if not self.is_connected:
            self.is_connected = True
            self.agent.on_command(Configure(capture=Capture()))

    def end_step(self):
        if not self.has_exchanged or self.agent._status.promise:  # it would wait at its gate
            return
        if plan := self.agent.plan_for(self.step):
            self.weights = self.held[plan.snapshot]
            self.agent.has_returned()
            data = plan.harm.as_event_data("returned", snapshot=plan.snapshot)
            self.events.append(("roll_back", data))
        self.step, self.has_exchanged = self.step + 1, False
        if self.agent.snapshot_step == self.step:
            kept = self.agent.snapshot_begins(is_first=False)
            self.held = {kept: self.held.get(kept), self.step: self.weights}
            self.agent.snapshot_checked(self.step, self.cost, 0, self.non_finite)


class Job:
    def __init__(self, world=3, bad_steps=(), doubted_steps=()):
        self.ranks = [Rank() for _ in range(world)]
        self.bad_steps, self.doubted_steps = set(bad_steps), set(doubted_steps)
        self.events, self.commands, self.unseen = [], [], deque()
        self.ranks[0].events = self.events
        self.start_bus()

    @property
    def outcomes(self):
        return [data["outcome"] for kind, data in self.events if kind == "roll_back"]

    @property
    def is_harmed(self):
        return bool(self.bad_steps.intersection(self.ranks[0].weights))

    def start_bus(self):
        def tell_all(command):
            self.commands.append(command)
            for number in range(len(self.ranks)):
                self.tell(number, command)

        def lead():
            return max(rank.step for rank in self.ranks) + 3

        job = RunningJob(self.tell, tell_all, lead, lambda: False, lambda *e: self.events.append(e))
        self.bus = RollBackControl(job, 0, len(self.ranks))

    def kill_bus(self):
        for rank in self.ranks:
            rank.disconnect()
        self.start_bus()

    def tell(self, number, command):
        if self.ranks[number].is_connected:
            self.ranks[number].inbox.append(command)

    def exchange(self):
        """The step's all-reduce, which no rank passes before all have come to it."""
        if any(rank.has_exchanged for rank in self.ranks):
            return
        [(step, weights)] = {(rank.step, rank.weights) for rank in self.ranks}
        self.unseen.append((step, min(self.bad_steps.intersection(weights), default=None)))
        for rank in self.ranks:
            rank.weights, rank.has_exchanged = (*weights, step), True

    def run_rules(self):
        if self.unseen:
            step, began = self.unseen.popleft()
            place = {"rule": "test", "attempt": 0, "step": step, "finding": "it is harmed"}
            harms = [] if began is None else [HarmReport(**place, began=began)]
            if step in self.doubted_steps:
                harms.append(HarmReport(**place, began=step, is_certain=False))
            self.bus.rules_have_seen(step, harms)

    def deliver(self, number):
        rank = self.ranks[number]
        if rank.inbox:
            rank.agent.on_command(rank.inbox.popleft())
        if rank.outbox:
            self.bus.hear(number, rank.outbox.popleft())

    def train(self, turns):
        """With nothing late. A turn is a step, unless a rank waits."""
        for _ in range(turns):
            self.exchange()
            self.run_rules()
            for rank in self.ranks:
                rank.end_step()
            while any(rank.inbox or rank.outbox for rank in self.ranks):
                for number in range(len(self.ranks)):
                    self.deliver(number)
        return self


@pytest.mark.parametrize("seed", range(150))
def test_no_loss_of_the_bus_or_of_a_connection_leaves_ranks_on_unequal_weights(seed):
    rng = random.Random(seed)
    job = Job(bad_steps=[rng.randrange(5, 70)])
    for _ in range(4000):
        number = rng.randrange(len(job.ranks))
        rank = job.ranks[number]
        is_returning = any(each.agent._status.promise for each in job.ranks)
        risk = 0.15 if is_returning else 0.01
        choices = {
            job.exchange: 1,  # which fails unless all have the same weights
            rank.end_step: 3,
            job.run_rules: 1,
            lambda number=number: job.deliver(number): 5,
            rank.connect: 1,
            job.bus.tick: 0.05,
            job.kill_bus: risk,
            rank.disconnect: risk,
        }
        rng.choices(list(choices), list(choices.values()))[0]()
    for _ in range(10):
        for rank in job.ranks:
            rank.connect()
        job.train(10).bus.tick()
    assert min(rank.step for rank in job.ranks) > 70
    assert ("returned" in job.outcomes and not job.is_harmed) or "given_up" in job.outcomes


def test_a_healthy_job_is_only_told_to_take_and_keep_snapshots():
    job = Job().train(200)
    assert {type(command) for command in job.commands} == {TakeSnapshot, KeepSnapshot}
    assert job.ranks[0].weights == tuple(range(200))
    kept = [data["snapshot"] for _, data in job.events]
    assert len(kept) > 5 and job.ranks[0].agent._status.sound == kept[-1]


def test_snapshots_take_under_a_hundredth_of_the_time(monkeypatch):
    job = Job()
    monkeypatch.setattr(snapshots.time, "monotonic", lambda: job.ranks[0].step * 0.1)
    job.ranks[1].cost = 0.3
    job.train(3000)
    taken = [command.step for command in job.commands if isinstance(command, TakeSnapshot)]
    assert 0.005 < 0.3 * (len(taken) - 1) / (0.1 * (taken[-1] - taken[0])) < 0.01


def test_a_snapshot_from_doubtful_steps_is_never_returned_to():
    job = Job(bad_steps=[120], doubted_steps=range(60, 120)).train(150)
    [returned] = [data for kind, data in job.events if kind == "roll_back"]
    assert 0 < returned["snapshot"] < 60 - snapshots.SOUND_STEPS


def test_three_returns_that_do_not_help_end_it():
    job = Job(bad_steps=range(50, 500)).train(200)
    assert job.outcomes == ["returned"] * 3 + ["given_up"]


def test_returns_that_help_have_no_limit_and_each_keeps_the_steps_before():
    job = Job(bad_steps=range(50, 500, 50)).train(520)
    assert job.outcomes == ["returned"] * 9 and not job.is_harmed
    returned_to = [data["snapshot"] for kind, data in job.events if kind == "roll_back"]
    assert returned_to == sorted(set(returned_to))


def test_a_snapshot_that_is_not_finite_is_harm_too():
    job = Job().train(50)
    job.ranks[2].non_finite = "the optimizer's state for w"
    job.train(40)
    first = next(data for kind, data in job.events if kind == "roll_back")
    assert first["outcome"] == "returned"
    assert first["finding"].startswith("the optimizer's state for w was not finite on rank 2")


def test_if_one_rank_lacks_the_snapshot_none_returns():
    job = Job(bad_steps=[3]).train(2)
    job.ranks[1].agent.snapshot_begins(is_first=True)
    job.train(10)
    assert job.outcomes == ["given_up"] and job.is_harmed
    assert job.events[-1][1]["why"] == "the snapshot of step 0 is not on rank 1"


def test_a_job_that_began_harmed_has_nothing_to_return_to():
    job = Job().train(2)
    job.bus.rules_have_seen(1, [HarmReport(rule="r", attempt=0, step=0, began=-1, finding="")])
    assert job.train(3).events[-1][1]["why"] == "there is no snapshot from before the harm"


def test_if_one_rank_does_not_answer_none_returns():
    job = Job(bad_steps=[3]).train(2)
    job.ranks[1].disconnect()
    for _ in range(40):
        job.train(2).bus.tick()
    assert job.outcomes == ["postponed", "postponed", "given_up"] and job.is_harmed
    assert job.events[-1][1]["why"] == "rank 1 did not answer"


def test_a_rank_that_was_never_heard_is_named():
    job = Job(bad_steps=[3])
    job.ranks[2].disconnect()
    for _ in range(roll_back.STATUS_TICKS + 2):
        job.train(1).bus.tick()
    assert job.events[-1][1]["why"] == "no snapshot is known of rank 2"


def test_a_rank_that_gets_no_decision_does_not_train_on(monkeypatch):
    monkeypatch.setattr(returning, "MAX_DECISION_SECONDS", 0.01)
    job = Job(bad_steps=[3]).train(2)
    job.ranks[1].disconnect()
    waiting = job.train(5).ranks[0]
    with pytest.raises(OutOfStep):
        waiting.agent.plan_for(waiting.step)
