"""Jobs whose budget makes their layers take turns. No machine is quick enough for that budget."""

import contextlib

import pytest
import torch
from stand_in_gpu import stand_in_gpu
from support import alarms, assert_statistics, cli, run_job, torchrun
from torch import nn

import smdebug_stream as ss
from smdebug_stream.pytorch import Hook
from smdebug_stream.rank.step.budget import FIRST_ROUND
from smdebug_stream.views.terminal import summary

TIGHT = "[capture]\nbudget = 1e-6\n"
PERIOD = 64
LAYERS = 6


def outputs_of(step):
    return {name.removeprefix("outputs/") for name in step.select("outputs/*").names}


def train_on_a_stand_in(running, steps):
    """Returns the run, and the first layer's output at each step."""
    model = nn.Sequential(nn.Linear(4, 4), *(nn.Tanh() for _ in range(LAYERS - 1)))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    firsts = []
    with stand_in_gpu(), running.as_rank(), Hook():
        for _ in range(steps):
            batch = torch.randn(8, 4)
            firsts.append(nn.functional.linear(batch, *model[0].parameters()).detach().numpy())
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()
    run = running.finish()
    assert run.events("fault") == []
    return run, firsts


def test_each_layer_is_read_once_in_a_rotation_and_all_else_at_each_step(bus):
    saved = 'tensors = [{ pattern = "outputs/3", every = 10 }]'
    run, firsts = train_on_a_stand_in(bus(config=TIGHT + saved), 2 * PERIOD)
    steps = list(run.steps())
    for step in steps:
        always = "inputs/0", "weights/0.bias", "gradients/0.bias", "outputs/Sequential"
        assert all(name in step for name in (*always, "losses/loss"))
        if "outputs/0" in step:
            assert_statistics(step["outputs/0"], firsts[step.step])
    assert all(len(outputs_of(step)) == LAYERS + 1 for step in steps[:FIRST_ROUND])

    rotation = steps[PERIOD:]
    assert {step.outputs_every[0] for step in rotation} == {PERIOD}
    for layer in "01245":
        assert sum(layer in outputs_of(step) for step in rotation) == 1
    assert run.tensor("outputs/3", step=100, rank=0).shape == (8, 4)

    said = "\n".join(summary.describe(run))
    assert "each layer's output was read every 64 steps" in said
    assert "on the GPU it took" in said


def test_an_explicit_cadence_wins(bus):
    run, _ = train_on_a_stand_in(bus(config=TIGHT + "every.outputs = 2"), 30)
    counts = [len(outputs_of(step)) for step in run.steps()]
    assert counts == [LAYERS + 1, 0] * 15


@pytest.mark.parametrize("value", ["0", "2", '"2%"', "nan"])
def test_a_budget_that_is_no_share_is_refused(tmp_path, value):
    (tmp_path / "a.toml").write_text(f"capture.budget = {value}")
    result = cli("rules", "--config", tmp_path / "a.toml")
    assert result.returncode == 2 and "budget must be" in result.stderr


def test_real_ranks_take_the_same_turns_and_a_nan_is_still_traced(tmp_path):
    (tmp_path / "a.toml").write_text(TIGHT)
    job = torchrun("ddp.py", "--steps", 72, "--fault", "nan", 1, 70)
    result = run_job(tmp_path / "run", job, "--config", tmp_path / "a.toml")
    run = ss.open_run(tmp_path / "run")
    [alert] = [alert for alert in alarms(run) if alert.severity == "critical"]
    assert (alert.rule, alert.step, alert.ranks) == ("non_finite", 70, (1,))
    assert "every 64 steps" in result.stderr and "on the GPU" not in result.stderr
    for step in run.steps():
        assert step.select("outputs/*").present.all()
        assert step.outputs_every.tolist() == [1 if step.step < FIRST_ROUND else PERIOD] * 2


class Changing(nn.Module):
    """Its layers differ in type, and one of them may raise."""

    def __init__(self):
        super().__init__()
        self.first, self.wide, self.last = (
            nn.Linear(4, 4),
            nn.Linear(4, 4).double(),
            nn.Linear(4, 2),
        )

    def forward(self, x):
        return self.last(self.wide(self.first(x).double()).float())


@pytest.mark.parametrize("device", [stand_in_gpu, contextlib.nullcontext])
def test_what_is_remembered_from_step_to_step_follows_a_model_that_changes(bus, device):
    model = Changing()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    running, expected = bus(), []
    with device(), running.as_rank(), Hook():
        for step in range(8):
            if step == 3:
                model.wide.bias.requires_grad_(False)
            if step == 4:
                model.first.weight.data = torch.randn(4, 4).t()
            if step == 5:
                with pytest.raises(RuntimeError):
                    model(torch.randn(8, 5))
            optimizer.zero_grad()
            batch = torch.randn(8, 4)
            output = model.first(batch) if step == 6 else model(batch)
            output.square().mean().backward()
            values = {f"weights/{name}": each for name, each in model.named_parameters()}
            for name, each in model.named_parameters():
                if each.grad is not None:
                    values[f"gradients/{name}"] = values[f"local_gradients/{name}"] = each.grad
            values["outputs/first" if step == 6 else "outputs/last"] = output
            expected.append({name: each.detach().numpy().copy() for name, each in values.items()})
            optimizer.step()
    run = running.finish()
    assert run.events("fault") == []
    for step, values in zip(run.steps(), expected, strict=True):
        assert set(step.select("*gradients/*").names) <= set(values)
        for name, value in values.items():
            assert_statistics(step[name], value)
