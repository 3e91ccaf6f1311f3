"""Real training loops, with a reported fault or a healthy habit that is like one."""

import copy
import time

import pytest
import torch
from support import alarms
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, RandomSampler

from smdebug_stream.pytorch import Hook
from smdebug_stream.pytorch.tensors.reader import TensorReader


@pytest.fixture
def trained(bus):
    """Runs a loop under a hook, and gives the stored run."""

    def train(loop, *arguments):
        running = bus()
        torch.manual_seed(0)
        with running.as_rank(), Hook():
            loop(*arguments)
        return running.finish()

    return train


def net():
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.1), nn.Linear(8, 4))


def loss_of(model):
    x = torch.randn(64, 4, dtype=next(model.parameters()).dtype)
    return (model(x) - x).square().mean()


def one_model(habit):
    model = net().to(torch.bfloat16 if habit == "bfloat16" else torch.float32)
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    if habit == "replaced weights":
        model.load_state_dict(copy.deepcopy(model.state_dict()), assign=True)
    for step in range(90 if habit == "bfloat16" else 40):
        if habit == "zeroes the data" and step:
            for parameter in model.parameters():
                parameter.grad.data.zero_()
        elif habit != "never zeroes":
            model.zero_grad(set_to_none=habit != "accumulates")
        if step == 10 and habit == "left in eval":
            model.eval()
        if step == 10 and habit == "freezes batch norm":
            model[1:3].eval()
        if step == 10 and habit == "rate runs out":
            optimizer.param_groups[0]["lr"] = torch.tensor(0.0)
        for _ in range(3 if habit == "accumulates" else 1):
            (loss_of(model) * (habit != "masked")).backward()
        optimizer.step()


def two_models(habit):
    """Each one's backward pass leaves gradients in the other, as in a GAN."""
    models = net(), net()
    optimizers = [torch.optim.Adam(model.parameters(), 1e-3) for model in models]
    for step in range(40):
        if step == 10 and habit == "second left in eval":
            models[1].eval()
        for optimizer in optimizers:
            optimizer.zero_grad(set_to_none=False)
            x = torch.randn(64, 4)
            (models[1](models[0](x)) - x).square().mean().backward()
            optimizer.step()


def master_weights(habit):
    model = net().bfloat16()
    masters = [each.detach().float().requires_grad_() for each in model.parameters()]
    optimizer = torch.optim.Adam(masters, 1e-5)
    for _ in range(90):
        model.zero_grad()
        loss_of(model).backward()
        for master, parameter in zip(masters, model.parameters(), strict=True):
            master.grad = parameter.grad.float()
        optimizer.step()
        for master, parameter in zip(masters, model.parameters(), strict=True):
            parameter.data.copy_(master)


@pytest.mark.parametrize(
    ("loop", "habit", "alerts"),
    [
        (one_model, "never zeroes", [("stale_gradients", 15)]),
        (one_model, "zeroes the data", []),
        (one_model, "accumulates", []),
        (one_model, "left in eval", [("wrong_mode", 29)]),
        (one_model, "freezes batch norm", []),
        (one_model, "rate runs out", [("learning_rate", 29)]),
        (one_model, "masked", [("no_signal", 24)]),
        (one_model, "replaced weights", [("unchanged_tensor", 8)]),
        (one_model, "bfloat16", [("lost_updates", 80)]),
        (two_models, "in turn", []),
        (two_models, "second left in eval", [("wrong_mode", 30)]),
        (master_weights, "by hand", []),
    ],
)
def test_a_fault_is_named_and_a_habit_is_not(trained, loop, habit, alerts):
    run = trained(loop, habit)
    assert [(alert.rule, alert.step) for alert in alarms(run)] == alerts


@pytest.mark.parametrize("on_host", [("cpu",), ()], ids=["kernel", "device path"])
def test_the_signals_are_stored(trained, monkeypatch, on_host):
    monkeypatch.setattr(TensorReader, "on_host", on_host)

    def loop():
        model = net()
        groups = [{"params": model[0].parameters(), "lr": 0.5}, {"params": model[1:].parameters()}]
        optimizer = torch.optim.SGD(groups, 0.25)
        for zeroes in (True, True, False, True):
            if zeroes:
                optimizer.zero_grad(set_to_none=False)
            loss_of(model).backward()
            optimizer.step()

    run = trained(loop)
    signals = [step.signals[0] for step in run.steps()]
    assert [each.kept_gradients for each in signals] == [None, False, True, False]
    assert {each.learning_rates for each in signals} == {(0.5, 0.25)}
    assert {(each.in_train_mode, each.in_eval_mode) for each in signals} == {(("Sequential",), ())}
    assert run.table("signals")["memory"].to_pylist() == [each.memory for each in signals]
    assert all(each.memory > 10**7 and each.memory_left for each in signals)


@pytest.mark.parametrize(("second_begins", "steps"), [(10, 20), (0, 10)], ids=["resume", "twins"])
def test_a_copy_that_takes_over_counts_the_steps_at_once(trained, second_begins, steps):
    def loop():
        kept = {}
        for step in range(second_begins + 10):
            for begins, name in (0, "first"), (second_begins, "second"):
                if step == begins:
                    model = net()
                    kept[name] = model, torch.optim.SGD(model.parameters(), 0.1)
                if begins <= step < begins + 10:
                    model, optimizer = kept[name]
                    optimizer.zero_grad()
                    loss_of(model).backward()
                    optimizer.step()

    assert [step.step for step in trained(loop).steps()] == list(range(steps))


def epochs(habit):
    model, data = nn.Linear(4, 4), torch.randn(80, 4)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    samplers = {
        "no set_epoch": DistributedSampler(data, 2, 0),
        "not shuffled": DistributedSampler(data, 2, 0, shuffle=False),
    }
    loader = DataLoader(data, 8, sampler=samplers.get(habit, RandomSampler(data)))
    held_out = DataLoader(data, 8, sampler=samplers["no set_epoch"])
    for _ in range(3):
        if habit in ("reseeded", "looks first"):
            torch.manual_seed(0 if habit == "reseeded" else _)
        if habit == "looks first":
            next(iter(held_out))
        for batch in loader:
            optimizer.zero_grad()
            (model(batch + torch.rand(4)) - batch).square().mean().backward()
            optimizer.step()
        with torch.no_grad():
            for batch in held_out:
                model(batch)


@pytest.mark.parametrize(
    ("habit", "repeats"),
    [("no set_epoch", True), ("reseeded", True), ("not shuffled", False), ("looks first", False)],
)
def test_a_loader_that_repeats_its_order(trained, habit, repeats):
    run = trained(epochs, habit)
    assert [alert.rule for alert in alarms(run)] == ["repeated_data"] * repeats
    left = [step.signals[0].batches_left for step in run.steps()]
    assert habit == "looks first" or left == list(reversed(range(len(left) // 3))) * 3


@pytest.mark.parametrize("on_host", [("cpu",), ()], ids=["kernel", "device path"])
def test_counts_and_moments_are_stored(trained, monkeypatch, tmp_path, on_host):
    monkeypatch.setattr(TensorReader, "on_host", on_host)
    ratios = []

    def loop():
        model = nn.Linear(4, 4, bias=False)
        optimizer = torch.optim.Adam(model.parameters())
        batches = iter(DataLoader(torch.randn(64, 4), 8))
        for step in range(4):
            optimizer.zero_grad()
            for batch in next(batches), next(batches):
                model(batch).square().mean().backward()
            if step:
                moment = optimizer.state[model.weight]["exp_avg_sq"] / (1 - 0.999**step)
                ratios.append(float(model.weight.grad.square().mean() / moment.mean()))
            optimizer.step()
            if step == 1:
                torch.save(model.state_dict(), tmp_path / "a.pt")

    signals = [step.signals[0] for step in trained(loop).steps()]
    assert {(own.batches, own.forward_passes, own.backward_passes) for own in signals} == {
        (2, 2, 2)
    }
    assert [own.optimizer_steps for own in signals] == [None, 1, 2, 3]
    assert [own.optimizer_had_state for own in signals] == [False, True, True, True]
    assert [own.gradient_over_moment for own in signals[1:]] == pytest.approx(ratios, rel=1e-4)
    assert [own.save_seconds > 0 for own in signals] == [False, False, True, False]


def test_the_wait_after_an_evaluation_is_the_next_steps_input(trained):
    def loop():
        model = net()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in range(3):
            if step == 2:
                with torch.no_grad():
                    loss_of(model)
                time.sleep(0.5)
            loss_of(model).backward()
            optimizer.step()

    *_, evaluation, last = trained(loop).steps(mode=None)
    assert evaluation.duration[0] < 0.5 <= last.phases["input"][0]


def test_a_layer_that_was_given_nans_is_not_their_source(trained):
    class Root(nn.Module):
        def __init__(self):
            super().__init__()
            self.before, self.after = nn.Linear(4, 4), nn.Sequential(nn.Linear(4, 4))

        def forward(self, x):
            return self.after(self.before(x).sqrt())

    def loop():
        model = nn.Sequential(nn.Linear(4, 4), Root(), nn.Linear(4, 4))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        loss_of(model).backward()
        optimizer.step()

    [alert] = alarms(trained(loop))
    assert alert.tensor == "outputs/1" and "before its layer 1.after.0" in alert.message


@pytest.mark.parametrize("habit", ["refreshed", "bad batch"])
def test_a_jump_as_a_target_network_is_refreshed_is_no_spike(trained, habit):
    def loop():
        model, target = nn.Linear(4, 4), nn.Linear(4, 4)
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for step in range(60):
            if step == 50 and habit == "refreshed":
                target.weight.data.mul_(20)
            x = torch.randn(64, 4) * (20 if step == 50 and habit == "bad batch" else 1)
            optimizer.zero_grad()
            (model(x) - target(x).detach()).square().mean().backward()
            optimizer.step()

    assert [alert.rule for alert in alarms(trained(loop))] == ["loss_spike"] * (
        habit == "bad batch"
    )
