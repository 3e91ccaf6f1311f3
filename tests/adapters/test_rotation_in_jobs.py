"""Jobs whose budget makes their layers take turns. No machine is quick enough for that budget."""

import contextlib
import inspect

import pytest
import torch
from stand_in_gpu import stand_in_gpu
from support import alarms, assert_statistics, cli, run_job, torchrun
from torch import nn

import smdebug_stream as ss
from smdebug_stream.protocol.messages import ReadAll
from smdebug_stream.pytorch import Hook
from smdebug_stream.rank.recorder import Recorder
from smdebug_stream.rank.step.budget import FIRST_ROUND
from smdebug_stream.views.terminal import summary

TIGHT = "[capture]\nbudget = 1e-6\n"
PERIOD = 64
LAYERS = 6


@pytest.fixture(autouse=True)
def ignore_read_all_from_the_bus(monkeypatch):
    """When such a command arrives depends on the machine's speed. A test's own has no gate."""
    on_command = Recorder._on_command

    def unless_read_all(recorder, gate, returns, command):
        if not (gate and isinstance(command, ReadAll)):
            return on_command(recorder, gate, returns, command)

    monkeypatch.setattr(Recorder, "_on_command", unless_read_all)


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
        always = (
            "inputs/0",
            "local_gradients/0.weight",
            "weights/0.bias",
            "gradients/0.bias",
            "outputs/Sequential",
        )
        assert all(name in step for name in (*always, "losses/loss"))
        if "outputs/0" in step:
            assert_statistics(step["outputs/0"], firsts[step.step])
    assert all(len(outputs_of(step)) == LAYERS + 1 for step in steps[:FIRST_ROUND])

    rotation = steps[PERIOD:]
    assert {step.outputs_every[0] for step in rotation} == {PERIOD}
    for layer in "01245":
        assert sum(layer in outputs_of(step) for step in rotation) == 1
    for name in "weights/0.weight", "gradients/0.weight":
        assert [step.step for step in rotation if name in step] == [PERIOD + 1]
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
    for step in list(run.steps())[:71]:  # after the alert, the bus may have everything read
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


BAD_STEP, BAD_ROW = FIRST_ROUND + 9, 5


class Root(nn.Module):
    def forward(self, x):
        return x.sqrt()


class Deep(nn.Module):
    """Its weights and its outputs are both too many to count as small."""

    def __init__(self):
        super().__init__()
        self.gain, self.root = nn.Parameter(torch.ones(4)), Root()
        self.body = nn.Sequential(*(nn.Linear(4, 4) for _ in range(50)))

    def forward(self, x):
        return self.body(self.root(x * self.gain))


def logarithm(output, target):
    scores = output.softmax(-1) * target
    return -scores.log().mean()


def distance(output, target):
    squares = (output * target).square().sum(-1)
    return squares.sqrt().mean()


def all_ignored(output, target):
    labels = torch.full((8,), 0 if target.all() else -100)
    return nn.functional.cross_entropy(output, labels)


def only_then(output, target):
    return (output / target).mean() if not target.all() else output.mean()


def train_deep(running, loss_of=distance, spoil=lambda model, x, target: None, steps=BAD_STEP + 1):
    """Returns the run, and the weights and gradients of each step."""
    torch.manual_seed(0)
    model, expected = Deep(), []
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with running.as_rank(), Hook() as hook:
        for step in range(steps):
            x, target = 1 + torch.rand(8, 4), 1 + torch.rand(8, 4)
            if step == BAD_STEP:
                spoil(model, x, target)
            if step == BAD_STEP + 1:
                recorder = hook._recorder
                recorder._on_command(None, recorder.returns, ReadAll(step=step + 2, steps=2))
            optimizer.zero_grad()
            loss_of(model(x), target).backward()
            assert not torch.is_anomaly_enabled() and torch.is_anomaly_check_nan_enabled()
            values = {f"weights/{name}": each for name, each in model.named_parameters()}
            for name, each in model.named_parameters():
                values[f"gradients/{name}"] = values[f"local_gradients/{name}"] = each.grad
            expected.append({name: each.detach().numpy().copy() for name, each in values.items()})
            optimizer.step()
    run = running.finish()
    assert run.events("fault") == []
    return run, expected


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    [at] = [at for at, line in enumerate(lines) if text in line]
    return first + at


def test_what_rotates_is_right_and_a_command_has_everything_read(bus):
    run, expected = train_deep(bus(config=TIGHT), steps=BAD_STEP + 6)
    steps = list(run.steps())
    whole = [step.step for step in steps if set(expected[0]) <= set(step.names)]
    assert whole == [*range(FIRST_ROUND), BAD_STEP + 3, BAD_STEP + 4]
    assert whole == [step.step for step in steps if step.signals[0].weights_every == 1]
    assert whole == [step.step for step in steps if len(outputs_of(step)) == 53]
    in_order = steps[0].select("local_gradients/*").names.tolist()
    for step in steps[FIRST_ROUND], steps[-1]:
        local = step.select("local_gradients/*")
        assert local.names[local.order[0].argsort()].tolist() == in_order
        weights = step.select("weights/*").names
        assert len(weights) == 3 and "weights/body.49.bias" in weights
        for name in step.select("weights/*", "*gradients/*").names:
            assert_statistics(step[name], expected[step.step][name])


@pytest.mark.parametrize("device", [stand_in_gpu, contextlib.nullcontext])
def test_a_nan_in_a_layer_that_was_not_read_has_its_layer_line_and_sample(bus, device):
    with device():
        run, _ = train_deep(bus(config=TIGHT), spoil=lambda model, x, target: x[BAD_ROW].neg_())
    assert "outputs/root" not in list(run.steps())[BAD_STEP]
    [alert] = alarms(run)
    origin = alert.evidence["origin"]
    assert (alert.step, alert.tensor, alert.phase) == (BAD_STEP, "outputs/root", "forward")
    assert (origin["line"], origin["samples"]) == (line_of(Root, "sqrt"), [BAD_ROW])


@pytest.mark.parametrize(
    ("device", "config"), [(stand_in_gpu, "trace_origin = true"), (contextlib.nullcontext, "")]
)
def test_so_has_one_in_the_backward_pass(bus, device, config):
    with device():
        running = bus(config=TIGHT + config)
        run, _ = train_deep(running, spoil=lambda model, x, target: x[BAD_ROW].zero_())
    [alert] = alarms(run)
    origin = alert.evidence["origin"]
    assert (alert.step, alert.phase, origin["module"]) == (BAD_STEP, "backward", "root")
    assert (origin["line"], origin["samples"]) == (line_of(Root, "sqrt"), [BAD_ROW])


def test_a_weight_that_was_not_due_is_read_when_the_loss_is_nan(bus):
    def spoil(model, x, target):
        model.body[3].bias.data[0] = torch.nan

    run, _ = train_deep(bus(config=TIGHT), spoil=spoil)
    [alert] = alarms(run)
    assert (alert.step, alert.tensor, run.events("origin")) == (BAD_STEP, "weights/body.3.bias", [])


@pytest.mark.parametrize(
    ("loss_of", "device", "operator", "text", "phase", "samples"),
    [
        (logarithm, contextlib.nullcontext, "log", ".log()", "forward", [BAD_ROW]),
        (logarithm, stand_in_gpu, "log", ".log()", "forward", [BAD_ROW]),
        (distance, contextlib.nullcontext, "sqrt", ".sqrt()", "backward", [BAD_ROW]),
        (all_ignored, contextlib.nullcontext, "nll_loss", "cross_entropy", "forward", []),
    ],
)
def test_a_nan_in_a_loss_outside_any_module(bus, loss_of, device, operator, text, phase, samples):
    with device():
        run, _ = train_deep(bus(), loss_of, lambda model, x, target: target[BAD_ROW].zero_())
    [alert] = alarms(run)
    origin = alert.evidence["origin"]
    assert (alert.step, alert.phase, origin["operator"]) == (BAD_STEP, phase, operator)
    assert (origin["file"], origin["line"]) == (__file__, line_of(loss_of, text))
    assert origin["samples"] == samples and "module" not in origin


def test_a_line_of_the_loss_that_has_never_run_before_is_not_guessed(bus):
    run, _ = train_deep(bus(), only_then, lambda model, x, target: target[BAD_ROW].zero_())
    [event] = run.events("origin")
    assert (event.data["operator"], event.data["samples"]) == ("div", [BAD_ROW])
    assert event.data["line"] == line_of(train_deep, ".backward()")
    assert event.data["line_is_exact"] is False
