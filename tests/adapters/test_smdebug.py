"""smdebug's API: beside the real smdebug, from JSON files, and through `Trial` and `Rule`."""

import json
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from support import ENGINE, alarms, cli, other_python, run_job, torchrun, wait_until
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

import smdebug_stream as ss
import smdebug_stream.pytorch as smd
from smdebug_stream import exceptions
from smdebug_stream.rules import Rule, invoke_rule
from smdebug_stream.trials import StepState, create_trial

READ = """
import pickle, sys
from {package} import modes
from {package}.trials import create_trial
trial, found = create_trial(sys.argv[1]), {{}}
for mode in ("GLOBAL", "TRAIN", "EVAL"):
    found[mode] = trial.steps(getattr(modes, mode))
found["workers"] = trial.workers()
for collection in ("weights", "biases", "gradients", "losses", "flow", "reduced"):
    found[collection] = trial.tensor_names(collection=collection)
    for name in found[collection]:
        tensor = trial.tensor(name)
        for step in tensor.steps():
            for worker in tensor.workers(step):
                reductions = tensor.reduction_values(step, worker=worker)
                if reductions:
                    values = [float(reductions[key]) for key in (("mean", False), ("max", True))]
                else:
                    values = tensor.value(step, worker=worker).ravel().tolist()
                found[name, step, worker] = values
pickle.dump(found, open(sys.argv[2], "wb"))
"""


def read(python, package, folder):
    subprocess.run(
        [python, "-c", READ.format(package=package), folder, f"{folder}.pickle"],
        check=True,
        timeout=200,
    )
    with open(f"{folder}.pickle", "rb") as file:
        return pickle.load(file)


@pytest.mark.timeout(600)
def test_one_script_saves_the_same_under_smdebug_and_its_folder_imports(tmp_path):
    theirs = other_python("smdebug")
    _, *arguments = torchrun("smdebug_script.py", "smdebug", tmp_path / "old")
    subprocess.run([theirs, "-m", "torch.distributed.run", *arguments], check=True, timeout=200)
    run_job(tmp_path / "new", torchrun("smdebug_script.py", "smdebug_stream", tmp_path / "new"))
    assert cli("import", tmp_path / "old", "--out", tmp_path / "imported").returncode == 0
    expected = read(theirs, "smdebug", tmp_path / "old")
    assert len(expected) > 300
    assert expected["workers"] == ["worker_0", "worker_1"]
    assert expected["TRAIN"] == [0, 3, 4, 6, 9]
    for folder in ("new", "imported"):
        found = read(sys.executable, "smdebug_stream", tmp_path / folder)
        assert found.keys() == expected.keys()
        for key, value in expected.items():
            is_reduced = "fc1_output" in key[0]
            assert found[key] == (pytest.approx(value, abs=1e-6) if is_reduced else value), key
    assert cli("replay", tmp_path / "imported").stdout == "no alerts\n"
    assert cli("report", tmp_path / "imported", "--out", tmp_path / "report.html").returncode == 0
    with pytest.raises(ss.Error, match="smdebug-stream import"):
        create_trial(tmp_path / "old")


def train(hook, steps=8, after=lambda step: None):
    """Returns the first layer's weights, as each step began."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 6), nn.ReLU(), nn.Linear(6, 2))
    criterion = nn.MSELoss()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    weights = []
    hook.register_module(model)
    hook.register_loss(criterion)
    hook.set_mode(smd.modes.TRAIN)
    for step in range(steps):
        weights.append(model[0].weight.detach().numpy().copy())
        optimizer.zero_grad()
        criterion(model(torch.randn(5, 4)), torch.ones(5, 2)).backward()
        optimizer.step()
        after(step)
    return weights


@pytest.fixture
def saved(bus):
    """`saved(make_hook)` trains and gives the trial. It leaves `saved.run` and `saved.weights`."""

    def save(make, **options):
        running = bus(**options)
        with running.as_rank(), make() as hook:
            save.weights = train(hook, after=lambda step: save.after(hook, step))
        save.run = running.finish()
        return create_trial(save.run.location)

    save.after = lambda hook, step: None
    return save


def every(interval, **more):
    return lambda: smd.Hook(save_config=smd.SaveConfig(save_interval=interval), **more)


def test_a_trial_gives_values_and_names_what_is_missing(saved):
    def after(hook, step):
        hook.save_scalar("lr", step / 10)
        hook.record_tensor_value("aux_loss", torch.tensor(float(step)))
        if step == 3:
            hook.save_tensor("mine", np.eye(2), ["a", "b"])

    saved.after = after
    trial = saved(every(3, include_collections=["weights"]))
    tensor = trial.tensor("Sequential_0.weight")
    assert trial.steps() == tensor.steps(smd.modes.TRAIN) == [0, 3, 6]
    assert tensor.prev_steps(6, 2) == [3, 6]
    assert np.array_equal(tensor.value(3), saved.weights[3])
    assert tensor.shape(3) == (6, 4)
    norm = np.linalg.norm(saved.weights[3].ravel())
    assert tensor.reduction_value(3, "l2") == pytest.approx(norm)
    assert trial.tensor("scalar/lr").value(4) == 0.4
    assert trial.tensor("aux_loss_output_0").value(6) == 6
    assert trial.tensor_names(collection="a") == ["mine"]
    assert trial.tensor_names(collection="b", step=3) == ["mine"]
    for error, action in {
        exceptions.TensorUnavailable: lambda: trial.tensor("Sequential_0.wieght"),
        exceptions.TensorUnavailableForStep: lambda: tensor.value(4),
        exceptions.StepUnavailable: lambda: tensor.value(0, smd.modes.EVAL),
        exceptions.InvalidWorker: lambda: tensor.value(0, worker="worker_1"),
        exceptions.NoMoreData: lambda: trial.wait_for_steps([50]),
    }.items():
        with pytest.raises(error):
            action()


def test_reductions_and_shapes_take_the_place_of_values(saved):
    reductions = smd.ReductionConfig(["variance"], abs_norms=["l1"], save_shape=True)
    trial = saved(every(4, include_regex="0.weight", reduction_config=reductions))
    tensor = trial.tensor("Sequential_0.weight")
    expected = {
        ("variance", False): saved.weights[4].var(),
        ("l1", True): np.abs(saved.weights[4]).sum(),
    }
    assert tensor.reduction_values(4) == pytest.approx(expected) and tensor.shape(4) == (6, 4)
    with pytest.raises(exceptions.TensorUnavailableForStep, match="reduction_values"):
        tensor.value(4)


def test_a_json_file_as_people_save_them(saved, tmp_path, monkeypatch):
    content = {
        "HookParameters": {
            "save_interval": "100",
            "train.save_steps": "1, 2",
            "save_all": "False",
            "save_intervall": 3,
        },
        "CollectionConfigurations": [
            {"CollectionName": "weights"},
            {
                "CollectionName": "relu",
                "CollectionParameters": {"include_regex": "^1_out", "save_steps": "5"},
            },
        ],
    }
    path = tmp_path / "hook.json"
    path.write_bytes(json.dumps(content, indent=1).replace("\n", "\r\n").encode("utf-8-sig"))
    smd.del_hook()
    assert smd.get_hook(create_if_not_exists=True) is None
    monkeypatch.setenv("SMDEBUG_CONFIG_FILE_PATH", str(path))
    with pytest.warns(UserWarning, match="save_intervall"):
        trial = saved(lambda: smd.get_hook(create_if_not_exists=True))
    assert smd.get_hook() is not None
    smd.del_hook()
    assert trial.tensor("Sequential_0.weight").steps() == [0, 1, 2]
    assert trial.tensor("1_output_0").steps() == [0, 5]


def test_the_profilers_file_opens_windows_and_is_never_run(saved, tmp_path, monkeypatch):
    window = "{'StartStep': 2, 'NumSteps': 3, 'ProfilerName': 'cProfile'}"
    path = tmp_path / "profiler.json"
    path.write_text(json.dumps({"ProfilingParameters": {"PythonProfilingConfig": window}}))
    monkeypatch.setenv("SMPROFILER_CONFIG_PATH", str(path))
    saved(smd.Hook)
    [profile] = saved.run.events("profile")
    assert [profile.data[key] for key in ("kind", "start", "steps")] == ["cprofile", 2, 3]
    attack = f"open({str(tmp_path / 'ran')!r}, 'w')"
    path.write_text(json.dumps({"ProfilingParameters": {"PythonProfilingConfig": attack}}))
    saved(smd.Hook, out=tmp_path / "second")
    assert not (tmp_path / "ran").exists()
    assert "plain dict" in saved.run.events("note")[0].data["text"]


def test_a_trial_follows_a_growing_run(bus):
    running = bus()
    states = []
    with running.as_rank(), every(2, save_all=True)() as hook:

        def look(step):
            if step == 4:
                trial = create_trial(running.out, timeout=30)
                trial.wait_for_steps([2])
                states.extend([trial, *map(trial.has_passed_step, (1, 2, 6))])

        train(hook, after=look)
    running.finish()
    assert states[1:] == [StepState.UNAVAILABLE, StepState.AVAILABLE, StepState.NOT_YET_AVAILABLE]
    assert wait_until(lambda: states[0].steps() == [0, 2, 4, 6])


RULE = '''
from smdebug_stream.rules.rule import Rule

class Moved(Rule):
    """The first layer has moved."""
    def __init__(self, base_trial, threshold=10.0):
        super().__init__(base_trial)
        self.threshold = float(threshold)

    def set_required_tensors(self, step):
        self.req_tensors.add("^Sequential_0.w", [0, step], should_match_regex=True)

    def invoke_at_step(self, step):
        [tensor] = self.req_tensors.get()
        return abs(tensor.value(step) - tensor.value(0)).max() > self.threshold
'''


def test_a_rule_fires_at_the_same_step_live_and_through_invoke_rule(saved, tmp_path):
    (tmp_path / "moved.py").write_text(RULE)
    options = {"rules": [tmp_path / "moved.py"], "config": "[rules.moved]\nthreshold = '0.08'"}
    trial = saved(every(2, include_collections=["weights"]), **options)
    first = next(
        step for step in (0, 2, 4, 6) if abs(saved.weights[step] - saved.weights[0]).max() > 0.08
    )
    assert [(alert.rule, alert.step) for alert in alarms(saved.run)] == [("moved", first)]
    exec(RULE, found := {})
    assert issubclass(found["Moved"], Rule)
    with pytest.raises(exceptions.RuleEvaluationConditionMet) as met:
        invoke_rule(found["Moved"](trial, "0.08"), raise_eval_cond=True)
    assert met.value.step == first
    with pytest.raises(exceptions.NoMoreData):
        invoke_rule(found["Moved"](trial))


def test_the_hook_exports_to_tensorboard(tmp_path, monkeypatch):
    monkeypatch.setenv(ENGINE, "threads")
    out = tmp_path / "run"
    with every(4, out_dir=out, include_collections=["weights"], export_tensorboard=True)() as hook:
        train(hook)
    board = EventAccumulator(str(out / "tensorboard" / "train"), {"histograms": 0}).Reload()
    assert len(board.Scalars("loss/mean")) == 8
    assert [event.step for event in board.Histograms("Sequential_0.weight")] == [0, 4]


LARGE = """
import sys, time, torch, psutil, smdebug_stream.pytorch as smd
hook, model = smd.Hook(), torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
large = torch.arange(125_000_000, dtype=torch.int32)
for step in range(60):
    optimizer.zero_grad()
    model(torch.randn(2)).sum().backward()
    optimizer.step()
    if step == 5:
        before = psutil.Process().memory_info().rss
        hook.save_tensor("large", large)
    time.sleep(0.02)
hook.close()
peak = next(int(line.split()[1]) for line in open("/proc/self/status") if "VmHWM" in line) * 1024
assert peak - before < 1.5 * large.nbytes, peak - before
"""


@pytest.mark.slow
def test_500_megabytes_stream_in_bounded_memory_beside_the_statistics(tmp_path):
    run_job(tmp_path / "run", [sys.executable, "-c", LARGE])
    run = ss.open_run(tmp_path / "run")
    value = create_trial(run.location).tensor("large").value(5)
    assert np.array_equal(value[::1_000_003], np.arange(0, 125_000_000, 1_000_003))
    assert alarms(run) == []
    following = run.table("steps", ["position"], steps=6)["position"][0].as_py()
    assert following < max(run.table("tensors", ["position"])["position"].to_pylist())
