"""The parts of smdebug's API that need no job: the index, reductions, JSON and `action_str`."""

import json

import numpy as np
import pytest

from smdebug_stream import Event, ReductionConfig, SaveConfigMode, modes
from smdebug_stream.compat.config import hook_config, profiler_config, reductions
from smdebug_stream.compat.rule import parse_actions
from smdebug_stream.compat.saving.index import SAVED, Index
from smdebug_stream.exceptions import SMDebugValueError


def index_of(workers):
    index = Index()
    index.add(Event(kind=SAVED, time=0, data={"collections": {}, "workers": workers}))
    return index


def part(step, name, rank=0, attempt=0, **main):
    """Given `parts`, it is a step's main part. Without, it is a large tensor."""
    data = {
        "step": step,
        "mode": "TRAIN",
        "mode_step": step,
        "key": ["train", step, 0],
        "scheduled": True,
        "tensors": {name: {"shape": [1]}},
    }
    return Event(kind=SAVED, time=0, rank=rank, attempt=attempt, data=data | main)


@pytest.mark.parametrize("order", [(0, 1, 2), (1, 2, 0), (2, 0, 1)])
def test_a_step_is_settled_once_every_part_of_every_worker_has_come(order):
    parts = [part(3, "small", parts=2), part(3, "large"), part(3, "small", rank=1, parts=1)]
    index = index_of(workers=2)
    settled = []
    for position in order:
        index.add(parts[position])
        settled.append(index.settled(3))
    assert settled == [False, False, True]
    assert index.settled(2) and not index.settled(4)


def test_a_repeated_step_is_that_of_the_last_attempt():
    index = index_of(workers=1)
    for attempt, name in (0, "first"), (1, "second"), (0, "late"):
        index.add(part(5, name, attempt=attempt, parts=1))
    assert index.names_in(modes.TRAIN) == index.names_in(modes.GLOBAL) == ["second"]


@pytest.mark.parametrize("absolute", [False, True])
@pytest.mark.parametrize("name", reductions.REDUCTIONS + reductions.NORMS)
def test_a_reduction_in_slices_equals_numpys(monkeypatch, name, absolute):
    monkeypatch.setattr(reductions, "SLICE", 5)
    value = np.random.default_rng(0).normal(size=(4, 3)).astype("float32")
    flat = value.astype(float).ravel()
    other_names = {"variance": np.var, "l1": lambda x: np.abs(x).sum(), "l2": np.linalg.norm}
    function = other_names.get(name) or getattr(np, name)
    expected = function(np.abs(flat) if absolute else flat)
    operation = f"abs_{name}" if absolute else name
    assert reductions.reduce(value, operation) == pytest.approx(expected, rel=1e-12)


def test_reductions_are_read_as_smdebug_spells_them():
    config = ReductionConfig.from_dict({"reductions": "Mean, abs_max,l2_norm, abs_l1_norm,"})
    assert config == ReductionConfig(["mean"], ["max"], ["l2"], ["l1"])
    assert ReductionConfig.from_json(config.to_json()) == config


def test_an_action_str_gives_its_actions_or_says_what_is_known():
    [action] = parse_actions('{"Name": "SMS", "Endpoint": "+15555550100"}')
    assert action.phone == "+15555550100"
    assert parse_actions(" ") == []
    with pytest.raises(SMDebugValueError, match="stoptraining, email, sms"):
        parse_actions('[{"name": "page"}]')


def json_file(folder, content):
    path = folder / "config.json"
    path.write_text(json.dumps(content))
    return str(path)


def test_the_most_specific_step_setting_wins(tmp_path):
    own = {"start_step": "3", "Eval.Save_Steps": "1, 2", "reductions": "abs_max", "save_shape": 1}
    content = {
        "HookParameters": {"save_interval": "7", "eval.save_interval": 2, "include_workers": "ALL"},
        "CollectionConfigurations": {"CollectionName": "weights", "CollectionParameters": own},
    }
    arguments, [weights] = hook_config.load(json_file(tmp_path, content), interval=500)
    assert arguments["include_workers"] == "all" and arguments["reduction_config"] is None
    assert arguments["save_config"].get_save_config(modes.TRAIN) == SaveConfigMode(7)
    assert weights.save_config.get_save_config(modes.TRAIN) == SaveConfigMode(7, 3)
    assert weights.save_config.get_save_config(modes.EVAL) == SaveConfigMode(2, 3, None, [1, 2])
    assert weights.reduction_config == ReductionConfig(abs_reductions=["max"], save_shape=True)


@pytest.mark.parametrize(
    "key, value, problem",
    [
        ("train.save_steps", "1, x", "train.save_steps in HookParameters must be a whole number"),
        ("save_all", "maybe", "save_all in HookParameters must be true or false"),
        ("include_workers", "al", "did you mean 'all'"),
        ("save_interval", 0, "save_interval must be 1 or more"),
    ],
)
def test_a_bad_value_is_named_with_its_file(tmp_path, key, value, problem):
    with pytest.raises(SMDebugValueError, match=f"config.json: .*{problem}"):
        hook_config.load(json_file(tmp_path, {"HookParameters": {key: value}}), interval=500)


def test_profiling_windows_are_given_in_steps_or_in_time(tmp_path):
    parameters = {
        "DetailedProfilingConfig": {"StartTimeInSecSinceEpoch": "5", "DurationInSeconds": 1.5},
        "PythonProfilingConfig": "{'StartStep': '2', 'cProfileTimer': 'cpu_time'}",
        "DataloaderProfilingConfig": '{"StartStep": 7}',
    }
    content = {"ProfilingParameters": parameters}
    detailed, python = profiler_config.load(json_file(tmp_path, content))
    assert (detailed.kind, detailed.start_time, detailed.seconds) == ("framework", 5, 1.5)
    assert (python.kind, python.start, python.timer) == ("cprofile", 2, "cpu")
    assert profiler_config.load(json_file(tmp_path, content | {"DisableProfiler": "True"})) == []
