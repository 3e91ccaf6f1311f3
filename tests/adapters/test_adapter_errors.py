"""No error of an adapter's keeps steps from ending, which would look like a hang."""

import inspect
import itertools
import sys
import types

import pytest
import torch
from torch import nn

from smdebug_stream.pytorch import Hook
from smdebug_stream.pytorch.adapter import WRAPPERS
from smdebug_stream.pytorch.forward_pass import ForwardPass
from smdebug_stream.pytorch.loop import TrainingLoop
from smdebug_stream.pytorch.model import updates
from smdebug_stream.pytorch.parallel import deepspeed, horovod, torch_distributed
from smdebug_stream.pytorch.record import optimizers
from smdebug_stream.pytorch.record.activations import Activations
from smdebug_stream.pytorch.record.gradients import Gradients
from smdebug_stream.pytorch.record.loaders import Loaders
from smdebug_stream.pytorch.record.loop_signals import LoopSignals
from smdebug_stream.pytorch.record.parameters import Parameters
from smdebug_stream.pytorch.replay.tracer import Tracer
from smdebug_stream.pytorch.skipping import UpdateSkipper
from smdebug_stream.pytorch.tensors.reader import TensorReader
from smdebug_stream.rank import process
from smdebug_stream.rank.full_tensors import FullTensors
from smdebug_stream.rank.step.block import StepBlock
from smdebug_stream.rank.step.budget import Budget
from smdebug_stream.rank.step.process_stats import Memory

LIBRARIES = deepspeed, horovod, torch_distributed
ENDING_A_STEP = "on_backward_end", "on_optimizer_end", "on_engine_step_end"
"""These handlers leave all else to other methods, whose errors they contain."""
PARTS = (
    Activations,
    Gradients,
    Loaders,
    LoopSignals,
    Tracer,
    Parameters,
    TensorReader,
    UpdateSkipper,
)
OF_EVERY_ADAPTER = StepBlock, Budget, FullTensors, Memory
STEPS_EACH = 2


class Engine(nn.Module):
    """What we use of the engine of DeepSpeed 0.16, in bf16. It has no scaler of torch's."""

    seq_data_parallel_group = data_parallel_group = None

    def __init__(self, module):
        super().__init__()
        self.module, self.global_steps = module, 0
        self.optimizer = types.SimpleNamespace(bf16_groups=[list(module.parameters())])

    def forward(self, x):
        return self.module(x)

    def fp16_enabled(self):
        return False

    def was_step_applied(self):
        return True

    @WRAPPERS["deepspeed.step"]
    def step(self):
        for weight in self.parameters():
            weight.data -= 0.01 * weight.grad
        self.zero_grad()
        self.global_steps += 1


@pytest.fixture
def old_deepspeed(monkeypatch):
    module = types.SimpleNamespace(DeepSpeedEngine=Engine)
    monkeypatch.setitem(sys.modules, "deepspeed.runtime.engine", module)
    monkeypatch.setattr("smdebug_stream.pytorch.parallel.deepspeed.ranks_of", lambda _: "")


def with_an_optimizer():
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def step():
        optimizer.zero_grad()
        model(torch.randn(8, 4)).square().mean().backward()
        optimizer.step()

    return step


def with_an_engine():
    engine = Engine(nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2)))

    def step():
        engine(torch.randn(8, 4)).square().mean().backward()
        engine.step()

    return step


def test_deepspeed_without_torchs_scaler(bus, old_deepspeed):
    running = bus()
    with running.as_rank(), Hook():
        step = with_an_engine()
        for _ in range(3):
            step()
    run = running.finish()
    assert run.events("fault") == []
    assert [(step.step, step.skipped) for step in run.steps()] == [(n, False) for n in range(3)]


def test_deepspeed_is_stopped_under_skip_non_finite(bus, old_deepspeed):
    running = bus(config="capture.skip_non_finite = true")
    with running.as_rank(), Hook(), pytest.raises(SystemExit) as stop:
        step = with_an_engine()
        for _ in range(3):
            step()
    [alert] = running.finish().alerts()
    assert (stop.value.step, alert.rule, alert.severity) == (0, "skip_limit", "critical")
    assert alert.message.startswith("--skip-non-finite does not work with DeepSpeed")


def methods_of(*classes):
    functions = (
        (each, name) for each in classes for name, _ in inspect.getmembers(each, inspect.isfunction)
    )
    return [(owner, name) for owner, name in functions if not name.startswith("_")]


@pytest.mark.parametrize("make_step", [with_an_optimizer, with_an_engine])
def test_steps_end_whichever_part_raises(bus, old_deepspeed, monkeypatch, make_step):
    places = methods_of(ForwardPass, *PARTS, *OF_EVERY_ADAPTER, *LIBRARIES)
    handlers = (name for name in vars(TrainingLoop) if name.startswith(("on_", "_record_")))
    places += [(TrainingLoop, name) for name in handlers if name not in ENDING_A_STEP]
    places += [(optimizers, "record_state"), (updates, "is_internal_step")]
    assert (deepspeed, "has_loss_scaler") in places
    broken, raised = None, set()

    def breakable(place, function):
        def call(*args, **kwargs):
            if place == broken:
                raised.add(place)
                raise RuntimeError("planted")
            return function(*args, **kwargs)

        return call

    for place in places:
        if not isinstance(inspect.getattr_static(*place), staticmethod):
            monkeypatch.setattr(*place, breakable(place, getattr(*place)))
    running = bus()
    with running.as_rank(), Hook():
        recorder, step = process.recorder(), make_step()
        step()
        for number, (broken, _) in enumerate(itertools.product(places, range(STEPS_EACH)), 2):
            step()
            assert recorder.step == number, broken
        broken = None
    assert len(raised) > 40
    assert len(list(running.finish().steps())) == 1 + STEPS_EACH * len(places)
