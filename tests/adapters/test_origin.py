"""From a NaN to its operator, line and samples, and that finding them changes nothing."""

import functools
import inspect
import itertools
import random
import runpy

import pytest
import torch
import torch.nn.functional as F
from support import alarms, cli
from torch import nn
from torch.utils.checkpoint import checkpoint

from smdebug_stream.cli import main
from smdebug_stream.pytorch import Hook
from smdebug_stream.pytorch.replay import rerun

BAD_STEP, BAD_ROW = 3, 5


def in_place(x):
    return x.clone().log_()


def masked(x):
    scores = x.masked_fill(x < 0, -torch.inf)
    return scores.softmax(-1)


def overflow(x):
    large = (x * -100).exp()
    return large / large.sum(-1, keepdim=True)


def after_a_harmless_one(x):
    harmless = torch.where(x > 100, (x - 100).sqrt(), x).detach()
    return harmless.acos()


def folded(x):
    return x.reshape(-1, 2).rsqrt().reshape(x.shape)


def only_its_derivative(x):
    return (x + 2).abs().sqrt()


FAULTS = {
    in_place: ("log", "forward"),
    masked: ("softmax", "forward"),
    overflow: ("exp", "forward"),
    after_a_harmless_one: ("acos", "forward"),
    folded: ("rsqrt", "forward"),
    only_its_derivative: ("sqrt", "backward"),
}


class Guilty(nn.Module):
    def __init__(self, function=in_place):
        super().__init__()
        self.function, self.gain, self.seen = function, nn.Parameter(torch.ones(4)), []
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.seen.append(random.random())
        self.calls += 1
        return self.function(x * self.gain)


class Net(nn.Module):
    def __init__(self, function, checkpoints=False):
        super().__init__()
        self.guilty, self.checkpoints = Guilty(function), checkpoints
        self.rest = nn.Sequential(nn.Dropout(0.2), nn.Linear(4, 4), nn.BatchNorm1d(4))

    def forward(self, x):
        if self.checkpoints:
            return self.rest(checkpoint(self.guilty, x, use_reentrant=False))
        return self.rest(self.guilty(x))


def train(model, micro_batches=1, bad_steps=(BAD_STEP,), steps=6, closure=False):
    """Returns all that the job could notice."""
    random.seed(0)
    groups = [{"params": model.rest.parameters()}, {"params": model.guilty.parameters(), "lr": 0}]
    optimizer = torch.optim.AdamW(groups)

    def backward(step):
        optimizer.zero_grad()
        for micro in range(micro_batches):
            x = 0.1 + 0.8 * torch.rand(8, 4)
            if step in bad_steps and micro == micro_batches - 1:
                x[BAD_ROW] = -2
            F.mse_loss(model(x=x), torch.rand(8, 4)).backward()

    for step in range(steps):
        if closure:
            optimizer.step(closure=functools.partial(backward, step))
        else:
            backward(step)
            optimizer.step()
    tensors = [*model.state_dict().values(), torch.rand(1)]
    return [each.numpy().tobytes() for each in tensors], model.guilty.seen, random.random()


def made(function, **options):
    torch.manual_seed(0)
    return Net(function, **options)


def watched(bus, model, config=None, **options):
    running = bus(config=config)
    with running.as_rank(), Hook():
        noticed = train(model, **options)
    run = running.finish()
    assert run.events("fault") == []
    return run, noticed


@pytest.mark.parametrize("function", FAULTS, ids=lambda function: function.__name__)
def test_the_operator_the_line_and_the_sample(bus, function):
    run, noticed = watched(bus, made(function))
    assert noticed == train(made(function))
    [alert] = alarms(run)
    origin, (operator, phase) = alert.evidence["origin"], FAULTS[function]
    lines, first = inspect.getsourcelines(function)
    line = first + max(at for at, text in enumerate(lines) if f".{operator}" in text)
    assert (origin["operator"], origin["file"], origin["line"]) == (operator, __file__, line)
    assert (origin["samples"], origin["module"], alert.phase) == ([BAD_ROW], "guilty", phase)
    assert f"`{operator}` at test_origin.py:{line}" in alert.message
    assert len(run.events("origin")) == 1


def test_a_later_micro_batch_under_a_checkpoint(bus):
    run, noticed = watched(bus, made(only_its_derivative, checkpoints=True), micro_batches=2)
    assert noticed == train(made(only_its_derivative, checkpoints=True), micro_batches=2)
    origin = alarms(run)[0].evidence["origin"]
    assert (origin["operator"], origin["samples"]) == ("sqrt", [8 + BAD_ROW])


@pytest.mark.parametrize(("has_hook", "said"), [(False, "points to the hardware"), (True, "hooks")])
def test_a_fault_that_does_not_come_again(bus, has_hook, said):
    calls = itertools.count()
    model = made(lambda x: x * (torch.nan if next(calls) == BAD_STEP else 1))
    model.rest[0].p = 0
    if has_hook:
        model.guilty.register_forward_hook(lambda *_: None)
    [alert] = alarms(watched(bus, model)[0])
    assert said in alert.message and "origin" not in alert.evidence


def test_a_replay_has_a_time_limit(bus, monkeypatch):
    monkeypatch.setattr(rerun, "MAX_SECONDS", -1)
    [alert] = alarms(watched(bus, made(in_place))[0])
    assert "the replay ran out of time" in alert.message


def test_a_replay_runs_no_collective(bus, tmp_path):
    def shares(x):
        torch.distributed.all_reduce(torch.ones(1))
        return x.log()

    store = f"file://{tmp_path}/store"
    torch.distributed.init_process_group("gloo", init_method=store, rank=0, world_size=1)
    try:
        [alert] = alarms(watched(bus, made(shares))[0])
        assert torch.distributed.group.WORLD._get_sequence_number_for_group() == 6
    finally:
        torch.distributed.destroy_process_group()
    assert "the replay stopped at a collective" in alert.message


def test_it_can_be_turned_off(bus):
    run, _ = watched(bus, made(in_place), "capture.trace_origin = false")
    assert run.events("origin") == [] and len(alarms(run)) == 1


def test_explain_tells_the_story_and_saves_a_reproducer(bus, tmp_path, capsys):
    run, _ = watched(bus, made(in_place), "capture.keep_batches = true")
    assert main(["explain", run.location, "--save", str(tmp_path / "repro")]) == 0
    story = capsys.readouterr().out
    assert "return x.clone().log_()" in story and "samples: 5" in story
    assert "step 4: not finite in weights of rank 0" in story
    output = runpy.run_path(str(tmp_path / "repro" / "reproduce.py"))["reproduce"](Guilty())
    assert output.isnan().any(1).nonzero().tolist() == [[BAD_ROW]]
    assert main(["explain", run.location, "--save", str(tmp_path / "repro")]) == 2
    assert main(["explain", run.location, "7"]) == 2
    assert "there are 1 (non_finite" in capsys.readouterr().err


def test_private_data_is_not_saved(bus, tmp_path):
    run, _ = watched(bus, made(in_place))
    origin = alarms(run)[0].evidence["origin"]
    assert (origin["operator"], origin["operands"], len(run.table("tensors"))) == ("log", [], 0)
    result = cli("explain", run.location, "--save", tmp_path / "repro")
    assert result.returncode == 2 and "keep_batches" in result.stderr


class TestSkipping:
    ON = "capture.skip_non_finite = true\n"

    @pytest.mark.parametrize("closure", [False, True])
    @pytest.mark.parametrize("function", [in_place, only_its_derivative])
    def test_a_bad_step_changes_nothing(self, bus, function, closure):
        model = made(function)
        run, _ = watched(bus, model, self.ON, steps=BAD_STEP + 1, closure=closure)
        train(untouched := made(function), steps=BAD_STEP)
        for name, value in untouched.rest.state_dict().items():
            assert torch.equal(model.rest.state_dict()[name], value), name
        [alert] = alarms(run)
        assert (alert.rule, alert.step, alert.severity) == ("non_finite", BAD_STEP, "warning")

    def test_the_optimizer_goes_on_from_where_it_was(self, bus):
        run, _ = watched(bus, made(in_place), self.ON)
        assert [step.signals[0].optimizer_steps for step in run.steps()] == [None, 1, 2, 3, 3, 4]
        assert not list(run.steps())[-1].stats.non_finite.any()

    def test_a_healthy_job_does_not_feel_it(self, bus):
        _, noticed = watched(bus, made(in_place), self.ON, bad_steps=())
        assert noticed == train(made(in_place), bad_steps=())

    def test_too_many_in_a_row_stop_the_job(self, bus):
        running = bus(config=self.ON + "capture.max_skips = 3")
        with running.as_rank(), Hook(), pytest.raises(SystemExit) as stop:
            train(made(in_place), bad_steps=(1, 2, 4, 5, 6, 7), steps=9)
        assert (stop.value.step, stop.value.weights_finite) == (6, True)
        found = alarms(running.finish())
        assert [alert.rule for alert in found] == ["non_finite", "skip_limit"]
        assert found[0].incident == found[1].incident


def test_a_loss_module_of_the_scripts_own_is_replayed_too(bus):
    running = bus()
    with running.as_rank(), Hook():
        model = nn.Linear(4, 4)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        x = torch.randn(8, 4)
        Guilty()(model(x).exp() * (torch.arange(8) != BAD_ROW)[:, None]).sum().backward()
        optimizer.step()
    origin = alarms(running.finish())[0].evidence["origin"]
    assert (origin["operator"], origin["samples"]) == ("log", [BAD_ROW])
