"""`--skip-non-finite` keeps a bad step from the weights, or else stops the job at its first."""

import pytest
import torch
import torch.distributed as dist
from support import alarms
from torch import nn

from smdebug_stream.pytorch import Hook, skipping
from smdebug_stream.rank import process

ON = "capture.skip_non_finite = true"
BAD_STEP = 2


def train(make_update, steps):
    """`make_update` gives a function that takes the one that computes the gradients."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))
    update, batches = make_update(model), torch.randn(5, 8, 4)
    batches[BAD_STEP, 0, 0] = torch.nan
    for number in steps:

        def backward(batch=batches[number]):
            model.zero_grad()
            model(batch).square().mean().backward()

        update(backward)
    return model


def positional_closure(model):
    return torch.optim.Adam(model.parameters()).step


def two_optimizers(model):
    optimizers = [torch.optim.Adam(layer.parameters()) for layer in model[::2]]
    return lambda backward: (backward(), [each.step() for each in optimizers])


def compiled(model):
    torch._dynamo.reset()
    optimizer = torch.optim.Adam(model.parameters())

    def backend(graph, inputs):
        compiled.graphs += 1
        return graph.forward

    compiled.graphs = 0
    step = torch.compile(lambda: optimizer.step(), backend=backend)
    return lambda backward: (backward(), step())


@pytest.mark.parametrize("make_update", [positional_closure, two_optimizers, compiled])
def test_a_bad_step_changes_nothing(bus, make_update):
    running = bus(config=ON)
    with running.as_rank(), Hook():
        model = train(make_update, range(5))
    run = running.finish()
    assert make_update is not compiled or compiled.graphs
    untouched = train(make_update, [0, 1, 3, 4])
    assert all(map(torch.equal, model.parameters(), untouched.parameters()))
    assert [step.skipped for step in run.steps()] == [number == BAD_STEP for number in range(5)]
    assert [(alert.rule, alert.severity) for alert in alarms(run)] == [("non_finite", "warning")]


def in_backward(model):
    for weight in model.parameters():
        optimizer = torch.optim.SGD([weight], 0.1)
        weight.register_post_accumulate_grad_hook(lambda _, own=optimizer: own.step())
    return lambda backward: backward()


def by_hand(model):
    Hook().register_module(model)

    def update(backward):
        backward()
        with torch.no_grad():
            for weight in model.parameters():
                weight -= 0.1 * weight.grad

    return update


def in_another_framework(model):
    class Adapter:
        framework = "xgboost"

        def weights_finite(self):
            return True

    def update(_):
        recorder = process.recorder()
        recorder.begin_train(Adapter())
        recorder.end_step()
        recorder.stop_if_due()

    return update


@pytest.mark.parametrize(
    ("make_update", "named"),
    [(in_backward, "backward pass"), (by_hand, "outside"), (in_another_framework, "xgboost")],
)
def test_a_job_that_can_not_be_protected_stops_at_its_first_step(bus, make_update, named):
    running = bus(config=ON)
    with running.as_rank(), Hook(), pytest.raises(SystemExit) as stop:
        train(make_update, range(5))
    [alert] = alarms(running.finish())
    assert (stop.value.step, alert.rule, alert.severity) == (0, "skip_limit", "critical")
    assert named in alert.message and named in stop.value.reason


@pytest.mark.parametrize(("backends", "device"), [("cuda:nccl", "meta"), ("cpu:gloo", "cpu")])
def test_the_flag_is_where_the_gradients_are(monkeypatch, backends, device):
    """The meta device stands for a GPU that is not the current one."""

    def all_reduce(flag, operation):
        raise LookupError(flag.device.type)

    monkeypatch.setattr(dist, "get_backend_config", lambda: backends)
    monkeypatch.setattr(dist, "all_reduce", all_reduce)
    with pytest.raises(LookupError, match=device):
        skipping._on_any_rank(True, [torch.ones(1), torch.ones(1, device="meta")])
