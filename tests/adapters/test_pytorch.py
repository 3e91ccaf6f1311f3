"""Ordinary habits of training loops, on one rank in this process."""

import contextlib
import copy
import gc
import io
import subprocess
import sys
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import alarms, assert_statistics, wait_until
from torch import nn
from torch.utils.checkpoint import checkpoint

import smdebug_stream as ss
from smdebug_stream.pytorch import Hook
from smdebug_stream.pytorch.tensors.reader import TensorReader


@pytest.fixture
def watch(bus):
    """`with watch() as hook:` trains under a hook.

    Afterwards `hook.run`, `hook.steps` and `hook.notes` are what was stored.
    """

    @contextlib.contextmanager
    def watch(config=None, quiet=True, **options):
        running = bus(config=config, **options)
        torch.manual_seed(0)
        with running.as_rank(), Hook() as hook:
            hook.out = running.out
            yield hook
        hook.run = running.finish()
        hook.steps = list(hook.run.steps())
        hook.notes = [event.data["text"] for event in hook.run.events("note")]
        assert not quiet or alarms(hook.run) == []

    return watch


def mlp():
    return nn.Sequential(nn.Linear(4, 8), nn.ReLU(inplace=True), nn.Linear(8, 2))


def train(model, steps=3, optimizer=None, call=None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(steps):
        optimizer.zero_grad()
        (call or model)(torch.randn(16, 4)).square().mean().backward()
        optimizer.step()


def collections(step):
    return {name.partition("/")[0] for name in step.names}


def notes_of(hook):
    return " ".join(hook.notes)


@pytest.mark.parametrize("on_host", [("cpu",), ()], ids=["kernel", "device path"])
def test_every_collection_holds_the_right_values(watch, monkeypatch, on_host):
    monkeypatch.setattr(TensorReader, "on_host", on_host)
    with watch("[capture.every]\noptimizer = 1\noutput_gradients = 1") as hook:
        model, x = mlp(), torch.randn(16, 4)
        optimizer = torch.optim.Adam(model.parameters())
        want = {
            "inputs/0": x,
            "weights/0.weight": model[0].weight.clone(),
            "outputs/0": F.linear(x, *model[0].parameters()),
        }
        want["outputs/2"] = want["outputs/Sequential"] = output = model(x)
        want["losses/loss"] = loss = output.square().mean()
        want["output_gradients/2"] = 2 * output / output.numel()
        loss.backward()
        want["gradients/2.weight"] = want["local_gradients/2.weight"] = model[2].weight.grad.clone()
        nn.utils.clip_grad_norm_(model.parameters(), 1e-3)
        optimizer.step()
        want["optimizer/0.bias:exp_avg"] = optimizer.state[model[0].bias]["exp_avg"]
    [step] = hook.steps
    for name, value in want.items():
        assert_statistics(step[name], value.detach().numpy(), name)
    assert step.samples.tolist() == [16]
    assert all(step.phases[phase] > 0 for phase in ("forward", "backward", "optimizer"))


def test_scalars_belong_to_the_step_that_is_under_way_or_has_just_ended(watch):
    with watch() as hook:
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        hook.save_scalar("before", 7)
        for number in range(2):
            loss = model(torch.randn(3, 4)).sum()
            hook.save_scalar("during", torch.tensor(number))
            loss.backward()
            optimizer.step()
            hook.save_scalar("after", 10 + number)
        hook.save_scalar("after", 99)
    columns = ["tensor", "step", "batch", "mean"]
    rows = hook.run.table("stats", columns, tensors="scalars/*").to_pylist()
    assert sorted(tuple(row.values()) for row in rows) == [
        ("scalars/after", 0, 0, 10),
        ("scalars/after", 1, 0, 11),
        ("scalars/after", 1, 1, 99),
        ("scalars/before", 0, 0, 7),
        ("scalars/during", 0, 0, 0),
        ("scalars/during", 1, 0, 1),
    ]
    assert hook.steps[1]["scalars/after"].mean == 11


def test_evaluation_and_prediction_are_keyed_by_the_next_step(watch):
    with watch() as hook:
        model, criterion = mlp(), nn.MSELoss()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        train(model, 2, optimizer)
        model.eval()
        with torch.inference_mode():
            losses = [
                criterion(model(torch.randn(5, 4)), torch.zeros(5, 2)).item() for _ in range(2)
            ]
        model(torch.randn(5, 4))  # no_grad is forgotten
        hook.set_mode("predict")
        model(torch.randn(5, 4))
        hook.set_mode(None)
        train(model.train(), 1, optimizer)
    steps = list(hook.run.steps(None))
    keys = [
        ("train", 0, 0),
        ("train", 1, 0),
        *(("eval", 2, b) for b in range(3)),
        ("predict", 2, 0),
        ("train", 2, 0),
    ]
    assert [(step.mode, step.step, step.batch) for step in steps] == keys
    assert [step.loss[0] for step in steps[2:4]] == pytest.approx(losses)


def test_a_model_that_is_trained_in_eval_mode(watch):
    with watch() as hook:
        train(mlp().eval())
    stored = [(step.mode, len(collections(step))) for step in hook.run.steps(None)]
    assert stored == [("train", 6)] * 3


@pytest.mark.parametrize("fused", [False, True])
def test_accumulation_under_a_loss_scaler(watch, fused):
    with watch() as hook:
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters(), 0.1, fused=fused)
        scaler = torch.amp.GradScaler("cpu", 1024.0)
        for number in range(3):
            optimizer.zero_grad()
            losses = [model(torch.randn(4, 4)).square().mean() / 2 for _ in range(2)]
            if number == 1:
                losses[0].register_hook(lambda gradient: gradient * torch.inf)
            for loss in losses:
                scaler.scale(loss).backward()
            gradient = model[0].weight.grad / scaler.get_scale()
            scaler.step(optimizer)
            scaler.update()
    assert [step.skipped for step in hook.steps] == [False, True, False]
    last = hook.steps[-1]
    assert last.loss[0] == pytest.approx(sum(losses).item())
    assert last["inputs/0"].count[0] == 32
    assert last.samples[0] == 8
    assert_statistics(last["gradients/0.weight"], gradient.numpy())


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointed_layers_and_tied_weights_count_once(watch, reentrant):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)
            self.second.weight = self.first.weight

        def forward(self, x):
            return checkpoint(self.second, self.first(x), use_reentrant=reentrant)

    with watch() as hook:
        train(model := Net())
    assert hook.steps[-1]["outputs/second"].count == 64
    assert "weights/second.weight" not in hook.steps[-1]
    assert_statistics(hook.steps[-1]["gradients/first.weight"], model.first.weight.grad.numpy())


def test_dict_and_keyword_inputs_and_outputs(watch):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn, self.norm = nn.LSTM(4, 4), nn.BatchNorm1d(4)

        def forward(self, batch, *, mask):
            return {"logits": self.norm(self.rnn(batch["x"])[0] + mask.exp()), "note": "text"}

    with watch() as hook:
        model = Net()
        mask = torch.tensor([0, 0, 0, -torch.inf])
        train(model, call=lambda x: model({"x": x, "id": "a"}, mask=mask)["logits"])
    names = {"inputs/0:x", "inputs/mask", "outputs/rnn:0", "outputs/rnn:1:1", "outputs/Net:logits"}
    assert names <= set(hook.steps[0].names)
    assert "weights/norm.running_mean" not in hook.steps[0]


def test_two_models_with_two_optimizers(watch):
    with watch() as hook:
        critic, generator = nn.Linear(2, 1), mlp()
        optimizers = [torch.optim.SGD(model.parameters(), 0.01) for model in (critic, generator)]
        for _ in range(4):
            for optimizer in optimizers:
                optimizer.zero_grad()
                critic(generator(torch.randn(8, 4))).mean().backward()
                optimizer.step()
    assert len(hook.steps) == 4
    names = {"weights/weight", "gradients/Sequential.0.weight", "outputs/Sequential.1"}
    assert names <= set(hook.steps[2].names)


def test_unfreezing_with_a_new_optimizer_and_a_closure(watch):
    with watch() as hook:
        model = mlp()
        model[0].requires_grad_(False)
        first = torch.optim.SGD(model[2].parameters(), 0.1)
        train(model, 2, first)
        del first
        model.requires_grad_(True)
        optimizer, x = torch.optim.SGD(model.parameters(), 0.1), torch.randn(4, 4)
        for _ in range(2):
            optimizer.step(lambda: model(x).sum().backward())
    assert ["gradients/0.weight" in step for step in hook.steps] == [False, False, True, True]


def test_warm_up_and_zero_initialised_adapters_are_quiet(watch):
    class Adapted(nn.Module):
        def __init__(self):
            super().__init__()
            self.base = mlp().requires_grad_(False)
            self.down = nn.Linear(4, 2)
            self.up = nn.Linear(2, 2, bias=False)
            nn.init.zeros_(self.up.weight)

        def forward(self, x):
            return self.base(x) + self.up(self.down(x))

    with watch() as hook:
        model = Adapted()
        optimizer = torch.optim.AdamW(model.parameters())
        for number in range(120):
            optimizer.param_groups[0]["lr"] = 1e-4 * max(number - 30, 0) / 1000
            train(model, 1, optimizer)
    assert len(hook.steps) == 120


def test_a_saved_model_loads_without_this_package_and_a_copy_emits_nothing(watch):
    saved = io.BytesIO()
    with watch() as hook:
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        train(model, 1, optimizer)
        torch.save({"model": model, "optimizer": optimizer}, saved)
        average = copy.deepcopy(model)
        train(model, 2, optimizer, call=lambda x: model(x) - average(x).detach())
        torch.utils.swap_tensors(model[0].weight, nn.Parameter(torch.ones(8, 4)))
    first_names = hook.steps[0].names.tolist()
    assert [step.names.tolist() for step in hook.run.steps(None)] == [first_names] * 3
    assert hook.steps[2]["outputs/0"].count == 128
    assert b"smdebug" not in saved.getvalue()
    load = """
import io, sys, torch
sys.modules["smdebug_stream"] = None
saved = torch.load(io.BytesIO(sys.stdin.buffer.read()), weights_only=False)
saved["model"](torch.ones(4))
"""
    subprocess.run([sys.executable, "-c", load], input=saved.getvalue(), check=True, timeout=120)


def test_the_monitor_keeps_no_model_alive(watch):
    with watch():
        train(model := mlp())
        known = weakref.ref(model[0].weight)
        del model
        gc.collect()
        assert known() is None


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_torchscript_gives_weights_and_gradients_and_says_what_is_missing(watch):
    with watch() as hook:
        train(torch.jit.script(mlp()))
    assert {"weights/0.weight", "gradients/2.bias", "inputs/0"} <= set(hook.steps[2].names)
    assert "TorchScript" in notes_of(hook)


@pytest.mark.filterwarnings("ignore:Using `torch.compile")  # pytest resets the hook's own filter
@pytest.mark.parametrize("what", ["module", "in place", "function", "whole step", "optimizer"])
def test_compiling_adds_no_graph_and_no_recompile(watch, what):
    def graphs_when_training(model):
        torch._dynamo.reset()
        graphs = []
        optimizer = torch.optim.SGD(model.parameters(), 0.1)

        def backend(graph, inputs):
            graphs.append([node.op for node in graph.graph.nodes])
            return graph.forward

        def step(x):
            model(x).sum().backward()
            optimizer.step()

        if what == "whole step":
            compiled = torch.compile(step, backend=backend)
            for _ in range(4):
                compiled(torch.randn(16, 4))
        elif what == "optimizer":
            update = torch.compile(lambda: optimizer.step(), backend=backend)
            for _ in range(4):
                model(torch.randn(16, 4)).sum().backward()
                update()
        elif what == "in place":
            (outer := Outer(model)).compile(backend=backend, fullgraph=True)
            train(outer, 4, optimizer)
        else:
            target = model if what == "module" else lambda x: model(x)
            train(model, 4, optimizer, torch.compile(target, backend=backend, fullgraph=True))
        return graphs

    class Outer(nn.Module):
        def __init__(self, inner):
            super().__init__()
            self.inner = inner

        def forward(self, x):
            return self.inner(x)

    plain = graphs_when_training(mlp())
    torch._dynamo.reset()
    with watch() as hook:
        assert graphs_when_training(_model := mlp()) == plain != []
    assert len(hook.steps) == 4
    assert all({"weights", "gradients", "losses"} <= collections(step) for step in hook.steps)
    assert what == "optimizer" or "not recorded" in notes_of(hook)


@pytest.mark.filterwarnings("ignore:Using `torch.compile", "ignore::DeprecationWarning")
def test_exporting_and_tracing_see_nothing_of_the_monitor_and_record_nothing(watch):
    def programs_of(model):
        x = torch.ones(16, 4)
        exported = [torch.export.export(model, (x,), strict=strict) for strict in (True, False)]
        traced = torch.jit.trace(model, x, check_trace=False)
        operations = [node.kind() for node in traced.inlined_graph.nodes()]
        return [program.graph_module.code for program in exported], operations

    plain = programs_of(mlp())
    with watch() as hook:
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        train(model, 1, optimizer)
        assert programs_of(model) == plain
        train(model, 1, optimizer)
    assert [step.mode for step in hook.run.steps(None)] == ["train"] * 2
    assert hook.steps[1]["outputs/0"].count == 128


def test_a_module_that_is_built_inside_compiled_code_breaks_no_graph(watch):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    def forward(x):
        return nn.Sequential(nn.Tanh(), nn.Identity())(model[:2](x))

    torch._dynamo.reset()
    with watch() as hook:
        model = mlp()
        train(model, 3, call=torch.compile(forward, backend=backend, fullgraph=True))
    assert len(graphs) == 1
    assert len(hook.steps) == 3


def test_an_error_in_the_monitor_is_reported_once_and_never_reaches_the_loop(
    watch, monkeypatch, caplog
):
    with watch(quiet=False) as hook:
        model = mlp()
        monkeypatch.setattr(
            "smdebug_stream.pytorch.record.activations.Activations.record_outputs", lambda *_: 1 / 0
        )
        train(model, 5)
    [alert] = alarms(hook.run)
    assert (alert.rule, alert.ranks) == ("monitor", ())
    assert "ZeroDivisionError" in alert.message
    assert len(hook.steps) == 5
    assert len(caplog.records) == 1


def test_an_error_in_the_model_passes_through_and_recording_goes_on(watch):
    with watch() as hook:
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
            model(torch.ones(2, 9))
        train(model, 2, optimizer)
    assert hook.steps[1]["outputs/2"].count == 32


def test_the_configuration_chooses_what_is_captured(watch):
    config = """[capture]
    every = { weights = 2, local_gradients = 0 }
    exclude = ["outputs/1", "outputs/typo"]
    tensors = [{ pattern = "weights/0.weight", every = 2 }]"""
    with watch(config) as hook:
        model = mlp().bfloat16()
        first = model[0].weight.detach().clone()
        train(model, call=lambda x: model(x.bfloat16()))
    assert ["weights" in collections(step) for step in hook.steps] == [True, False, True]
    assert not hook.run.tensor_names("local_gradients/*", "outputs/1")
    np.testing.assert_array_equal(hook.run.tensor("weights/0.weight", 0), first.float().numpy())
    [alert] = hook.run.alerts()
    assert "'outputs/typo' matches no tensor" in alert.message


@pytest.mark.parametrize("private", [False, True])
def test_the_batch_of_a_bad_step_is_saved_with_its_alert(watch, private):
    with watch(None if private else "capture.keep_batches = true", quiet=False) as hook:
        model, batches = mlp(), torch.randn(200, 16, 4)
        batches[3, 2, 1] = torch.nan
        source = iter(batches)
        train(model, 200, call=lambda _: model(next(source)))
    [alert] = alarms(hook.run)
    saved = hook.run.evidence(alert)
    assert len(hook.run.table("tensors")) == len(saved) == (not private)
    if not private:
        np.testing.assert_array_equal(saved[0]["inputs/0"], batches[3].numpy())


def test_a_rule_gets_the_tensors_that_it_needs_and_the_batch_that_it_asks_for(watch, tmp_path):
    (tmp_path / "rule.py").write_text("""
import smdebug_stream as ss
class Shape(ss.Operator):
    needs = (ss.Need("outputs/2"),)
    def on_step(self, step):
        shape = step.tensors()["outputs/2"][0].shape
        yield self.alert(step, str(shape), save_batch_of=[0], severity="info")
""")
    with watch("capture.keep_batches = true", rules=[tmp_path / "rule.py"]) as hook:
        train(mlp(), 1)
        run = ss.open_run(hook.out)
        [alert] = wait_until(run.alerts)
        assert wait_until(lambda: run.evidence(alert))[0]["inputs/0"].shape == (16, 4)
    assert alert.message == "(16, 2)"


def test_a_resumed_job_sets_its_step(watch):
    with watch() as hook:
        hook.set_step(500)
        train(mlp(), 2)
        with pytest.raises(ValueError, match="only move forward"):
            hook.set_step(3)
    assert [step.step for step in hook.steps] == [500, 501]
