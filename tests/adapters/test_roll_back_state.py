"""`--roll-back` restores all of a rank's state in place, or else stops the job at once."""

import copy
import time

import pytest
import torch
from support import alarms, sound_snapshot
from torch import nn
from torch.utils._pytree import tree_leaves

import smdebug_stream as ss
from smdebug_stream.pytorch import Hook, adapter
from smdebug_stream.pytorch.roll_back import host_memory
from smdebug_stream.rank import process
from smdebug_stream.rules import config

ON = "capture.roll_back = true"
MAX_STEPS = 3000


class Plain:
    """Tied weights, batch norm, dropout, a mask, a moving average and a schedule."""

    def __init__(self):
        torch.manual_seed(0)
        layers = nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Dropout(0.1), nn.Linear(8, 8)
        self.model = self.forward = nn.Sequential(*layers)
        self.model[4].weight = self.model[0].weight
        self.model.register_buffer("mask", torch.full((3,), -torch.inf).expand(2, 3))
        self.others = []
        self.optimizers = self.make_optimizers()
        self.schedule = torch.optim.lr_scheduler.ExponentialLR(self.optimizers[0], 0.999)

    def make_optimizers(self):
        self.others = [copy.deepcopy(self.model).requires_grad_(False)]
        return [torch.optim.AdamW(self.model.parameters(), 1e-3)]

    def loss(self, batch):
        return (self.forward(batch).float() - batch.float().roll(1, 1)).square().mean()

    def update(self, batch):
        self.model.zero_grad()
        self.loss(batch).backward()
        for optimizer in self.optimizers:
            optimizer.step()
        for average in self.others:
            for own, weight in zip(average.parameters(), self.model.parameters(), strict=True):
                own.data.lerp_(weight.data, 0.1)

    def state(self):
        parts = [each.state_dict() for each in (self.model, *self.others)]
        parts += [each.state_dict()["state"] for each in self.optimizers]
        parts += [group["params"] for each in self.optimizers for group in each.param_groups]
        leaves = filter(lambda each: each is not None, tree_leaves(parts))
        return [torch.as_tensor(each).detach().clone() for each in leaves]

    def spoil(self, batch):
        batch[0, 0] = torch.nan


class TwoOptimizers(Plain):
    def make_optimizers(self):
        matrix, *rest = self.model.parameters()
        return [torch.optim.Muon([matrix], 1e-3), torch.optim.SGD(rest, 1e-3, momentum=0.9)]


class MasterWeights(Plain):
    def make_optimizers(self):
        self.masters = [each.detach().clone() for each in self.model.parameters()]
        self.model.bfloat16()
        return [torch.optim.Adam(self.masters, 1e-3)]

    def update(self, batch):
        self.model.zero_grad()
        self.loss(batch.bfloat16()).backward()
        pairs = list(zip(self.masters, self.model.parameters(), strict=True))
        for master, weight in pairs:
            master.grad = weight.grad.float()
        self.optimizers[0].step()
        for master, weight in pairs:
            weight.data.copy_(master)


class Scaled(Plain):
    """With a NaN in its weights, the scaler skips each step, and halves its scale."""

    def make_optimizers(self):
        self.scaler = torch.amp.GradScaler("cpu", growth_interval=1000)
        return [torch.optim.Adam(self.model.parameters(), 1e-3)]

    def update(self, batch):
        self.model.zero_grad()
        self.scaler.scale(self.loss(batch)).backward()
        self.scaler.step(self.optimizers[0])
        self.scaler.update()

    def state(self):
        return [*super().state(), *map(torch.tensor, self.scaler.state_dict().values())]

    def spoil(self, batch):
        self.model[0].bias.data[0] = torch.nan


class Closure(Plain):
    """L-BFGS keeps lists and numbers, and replaces its tensors."""

    def make_optimizers(self):
        return [torch.optim.LBFGS(self.model.parameters(), 0.01, max_iter=1, history_size=3)]

    def update(self, batch):
        self.model.zero_grad()
        (loss := self.loss(batch)).backward()
        self.optimizers[0].step(lambda: loss)


class Compiled(Plain):
    def make_optimizers(self):
        torch._dynamo.reset()
        self.graphs = []
        self.forward = torch.compile(self.model, backend=lambda g, _: self.graphs.append(g) or g)
        return super().make_optimizers()


class Overflowed(Plain):
    """An infinite second moment freezes its weight, and shows in no statistic."""

    def spoil(self, batch):
        self.optimizers[0].state[self.model[0].bias]["exp_avg_sq"][0] = torch.inf


class SpoiltBuffer(Plain):
    def spoil(self, batch):
        self.model[1].running_mean[0] = torch.nan


class Gan:
    """The generator's update comes from a graph that was made before the step ended."""

    def __init__(self):
        torch.manual_seed(0)
        self.models = nn.Linear(8, 8), nn.Sequential(nn.BatchNorm1d(8), nn.Linear(8, 1))
        self.optimizers = [torch.optim.Adam(each.parameters(), 1e-4) for each in self.models]

    def update(self, batch):
        (generator, critic), (of_generator, of_critic) = self.models, self.optimizers
        fake = generator(torch.randn(16, 8))
        critic.zero_grad()
        (critic(batch).square().mean() + (critic(fake.detach()) - 1).square().mean()).backward()
        of_critic.step()
        generator.zero_grad()
        critic(fake).square().mean().backward()
        of_generator.step()

    def state(self):
        return tree_leaves([each.state_dict() for each in self.models])


def train(job, until, spoil=None):
    """Returns the job's state before each step. It is slow enough for the bus to keep up."""
    states = []
    while not until(states):
        assert len(states) < MAX_STEPS
        states.append(job.state())
        batch = torch.randn(16, 8)
        if spoil and len(states) == 1:
            spoil(batch)
        job.update(batch)
        if schedule := getattr(job, "schedule", None):
            schedule.step()
        time.sleep(0.005)
    return states


def are_equal(one, other):
    return len(one) == len(other) and all(map(torch.equal, one, other))


def has_returned(_):
    return process.recorder().returns._status.has_returned


@pytest.mark.filterwarnings("ignore:.*lr_scheduler", "ignore:.*global hooks")
@pytest.mark.parametrize(
    "kind",
    [Plain, TwoOptimizers, MasterWeights, Scaled, Closure, Compiled, Overflowed, SpoiltBuffer],
)
def test_the_step_after_a_return_begins_with_the_snapshots_very_state(bus, kind):
    running = bus(config=ON)
    with running.as_rank(), Hook():
        job = kind()
        addresses = [each.data_ptr() for each in job.model.parameters()]
        states = train(job, until=lambda _: sound_snapshot())
        states += train(job, until=has_returned, spoil=job.spoil)
        seen = []
        loss, job.loss = job.loss, lambda batch: (loss(batch), seen.append(job.state()))[0]
        job.model[1].eval()  # so that the forward pass leaves its buffers alone
        train(job, until=lambda states: len(states) == 3)
    run = running.finish()
    [alert] = [each for each in alarms(run) if each.rule == "roll_back"]
    assert alert.evidence["last_step"] == len(states) - 1
    assert are_equal(seen[0], states[alert.evidence["snapshot"]])
    assert not are_equal(seen[1], seen[0])
    assert [each.data_ptr() for each in job.model.parameters()] == addresses
    assert job.model[4].weight is job.model[0].weight
    rate = job.optimizers[0].param_groups[0]["lr"] / job.schedule.base_lrs[0]
    assert rate == pytest.approx(0.999 ** (len(states) + 3))
    assert len({each.incident for each in alarms(run)}) == 1 and not run.events("fault")
    assert kind is not Compiled or len(job.graphs) == 2  # one for each mode of the batch norm
    if kind in (Overflowed, SpoiltBuffer):
        name = "the buffer 1.running_mean" if kind is SpoiltBuffer else "state for 0.bias"
        assert f"{name} was not finite on rank 0" in alert.message


def test_a_gan_is_mended_by_one_return(bus):
    running = bus(config=ON)
    with running.as_rank(), Hook():
        job = Gan()
        train(job, until=lambda _: sound_snapshot())
        train(job, until=has_returned, spoil=lambda batch: batch.fill_(torch.nan))
        train(job, until=lambda states: len(states) == 20)
    assert all(each.isfinite().all() for each in job.state())
    assert [each.rule for each in alarms(running.finish())] == ["non_finite", "roll_back"]


class Unlike(Plain):
    """No model that an earlier test has left behind can be taken for its copy."""

    def make_optimizers(self):
        self.model.spare = nn.Parameter(torch.zeros(5))
        return super().make_optimizers()


def test_a_healthy_job_ends_on_the_same_bits_in_twice_its_states_memory(bus):
    running = bus(config=ON)
    with running.as_rank(), Hook():
        job = Unlike()
        train(job, until=lambda states: (sound_snapshot() or 0) > 30)
        steps = process.recorder().step
        held = [slot.buffer.size for slot in adapter._current.loop.keeper._slots]
    plain = Unlike()
    train(plain, until=lambda states: len(states) == steps)
    assert are_equal(job.state(), plain.state()) and not alarms(running.finish())
    own = [*job.model.parameters(), *job.model.buffers(), *job.others[0].state_dict().values()]
    own += tree_leaves(job.optimizers[0].state_dict()["state"])
    assert len(held) == 2 and 0 < max(held) <= host_memory.size_of(own)


def with_sparse_momentum():
    model = nn.Embedding(4, 2, sparse=True)
    return model, torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)


def with_an_object_in_its_state():
    model = nn.Embedding(4, 2)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    optimizer.state[model.weight]["projector"] = range(3)
    return model, optimizer


def with_no_room():
    model = nn.Embedding(4, 2)
    return model, torch.optim.Adam(model.parameters())


@pytest.mark.parametrize(
    ("make", "why"),
    [
        (with_sparse_momentum, "does not work with a model or an optimizer that holds a sparse"),
        (with_an_object_in_its_state, "does not work with an optimizer whose state holds a range"),
        (with_no_room, "has no room: the host has 400 B of memory free, and its rank needs 448 B"),
    ],
)
def test_a_job_that_cannot_be_protected_is_told_so_at_its_first_step(bus, monkeypatch, make, why):
    monkeypatch.setattr(host_memory, "memory_left", lambda: 400)
    monkeypatch.setattr("smdebug_stream.rank.lifecycle.stopping.StoppedExit.arm", lambda _: None)
    running = bus(config=ON)
    with running.as_rank(), Hook(), pytest.raises(ss.TrainingStopped) as stop:
        model, optimizer = make()
        for _ in range(MAX_STEPS):
            optimizer.zero_grad()
            model(torch.tensor([1])).sum().backward()
            optimizer.step()
            time.sleep(0.01)
    [alert] = alarms(running.finish())
    assert (alert.rule, alert.severity) == ("roll_back", "critical") and alert.step <= 1
    assert f"--roll-back {why}" in alert.message
    assert make is with_no_room or stop.value.step == 0


def test_a_stop_by_severity_leaves_to_it_what_it_mends():
    def stops(rule, severity, *stop_on):
        alert = ss.Alert(rule=rule, severity=severity, time=0, message="")
        actions = config.load(stop_on=stop_on, roll_back=True).actions
        return any(action.wants(alert) for action in actions)

    assert stops("roll_back", "critical") and not stops("roll_back", "warning", "warning")
    assert stops("hang", "critical", "critical") and not stops("non_finite", "critical", "critical")
    assert stops("non_finite", "critical", "non_finite")


def test_it_is_refused_if_the_weights_are_not_read(tmp_path):
    (tmp_path / "c.toml").write_text("capture.every = 10")
    with pytest.raises(ss.Error, match="capture.every.weights can't be 10"):
        config.load(str(tmp_path / "c.toml"), roll_back=True)
