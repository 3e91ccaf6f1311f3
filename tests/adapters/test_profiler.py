"""Spans, system samples and detailed windows, and the rules over them."""

import cProfile
import json
import sys
import time

import numpy as np
import pytest
import torch
from support import JOBS, THREADS, alarms, cli, started, torchrun, wait_until

import smdebug_stream as ss
from smdebug_stream import operators
from smdebug_stream.pytorch import Hook
from smdebug_stream.rank.profiler.spans import GrowingTrace
from smdebug_stream.testing import make_step, run_rules


def test_a_straggler_is_profiled_and_its_slow_function_is_named(tmp_path):
    job = torchrun("profiled.py", "--slow-from", 5, "--until", tmp_path / "done")
    command = ["smdebug-stream", "run", "--verbose", "--out", tmp_path / "run", "--", *job]
    with started(command, THREADS) as process:
        wait_until(lambda: "loses the time in" in process.log() or process.poll() is not None, 120)
        asked = cli("profile", tmp_path / "run", "--rank", 1, "--steps", 3)
        assert "not rank 7" in cli("profile", tmp_path / "run", "--rank", 7).stderr
        (tmp_path / "done").touch()
        assert process.wait(60) == 0 and "no GPU seen" in process.log(), process.log()
    assert "decode_image" in asked.stdout.splitlines()[1], asked.stderr
    run = ss.open_run(tmp_path / "run")
    slow, named = [
        alert for alert in run.alerts() if alert.rule == "straggler" and alert.state == "firing"
    ]
    assert named.evidence["function"] == "decode_image"
    assert (named.ranks, named.incident) == ((1,), slow.incident)
    spans = run.table("spans").to_pylist()
    for rank in (0, 1):
        own = [span for span in spans if span["rank"] == rank]
        names = {span["name"] for span in own}
        assert {"input", "forward", "backward", "sync", "optimizer"} <= names
        assert {"augment", "DataLoader wait"} <= names
        assert any(span["category"] == "gc" and span["step"] == 3 for span in own)
    for step in run.steps(steps=10):
        total = sum(
            s["duration"] for s in spans if (s["rank"], s["step"], s["name"]) == (1, 10, "input")
        )
        assert total == pytest.approx(step.phases["input"][1], abs=1e-5)
    samples = run.table("system").to_pylist()
    names = {sample["name"] for sample in samples}
    assert {"cpu_percent", "memory_percent", "io_wait_percent"} <= names
    times = [sample["time"] for sample in samples if sample["name"] == "memory_percent"]
    assert np.median(np.diff(times)) > 0.9  # one rank samples for its host


def think():
    time.sleep(0.03)


def train(steps=6):
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for _ in range(steps):
        model(torch.randn(2, 4)).sum().backward()
        think()
        optimizer.step()


def windowed(bus, kind, job=train):
    running = bus(config=f"[profile]\nwindows = [{{kind = '{kind}', start = 2, steps = 3}}]")
    with running.as_rank(), Hook():
        job()
    run = running.finish()
    [profile] = run.events("profile")
    assert alarms(run) == []
    return profile.data, run.table("spans").to_pylist()


@pytest.mark.parametrize("kind", ["python", "cprofile", "pyinstrument"])
def test_a_python_window_finds_where_the_time_goes(bus, kind):
    profile, _ = windowed(bus, kind)
    assert (profile["start"], profile["steps"]) == (2, 3)
    assert profile["functions"][0]["function"] == "think"


def test_a_framework_window_stores_torchs_operations_under_their_steps(bus):
    _, spans = windowed(bus, "framework")
    assert {span["step"] for span in spans if span["name"] == "aten::addmm"} >= {3, 4}


def test_smddps_timeline_is_followed(bus, monkeypatch):
    monkeypatch.syspath_prepend(JOBS / "smddp")
    import smdistributed.dataparallel  # noqa: F401

    try:
        _, spans = windowed(bus, "smddp")
        assert [span["name"] for span in spans if span["category"] == "smddp"] == ["ALLREDUCE"]
    finally:
        del sys.modules["smdistributed.dataparallel"]


def test_the_scripts_own_torch_profiler_is_not_disturbed(bus):
    def job():
        with torch.profiler.profile() as job.own:
            train()

    assert "script's own" in windowed(bus, "framework", job)[0]["problem"]
    assert sum(event.name == "aten::addmm" for event in job.own.events()) == 6


def test_the_scripts_own_cprofile_is_not_disturbed(bus):
    own = cProfile.Profile()
    assert "another" in windowed(bus, "cprofile", lambda: own.runcall(train))[0]["problem"]
    assert [entry.callcount for entry in own.getstats() if entry.code is think.__code__] == [6]


def test_a_timeline_is_read_while_it_grows(tmp_path):
    events = [
        {
            "ph": "M",
            "name": "process_name",
            "pid": 0,
            "args": {"start_time_since_epoch_in_micros": 5e6},
        }
    ]
    events += [{"ph": kind, "name": "A", "pid": 1, "ts": ts} for ts, kind in enumerate("BEBEBE")]
    text = "[\n" + ",\n".join(map(json.dumps, events)) + "]"
    trace = GrowingTrace(tmp_path / "t", "horovod")
    spans = []
    for end in range(0, len(text) + 7, 7):
        (tmp_path / "t").write_text(text[:end])
        spans += trace.read() or []
    assert [round((span.start - 5) * 1e6) for span in spans] == [0, 2, 4]
    assert [span.duration for span in spans] == [1e-6] * 3


BUSY = {
    "cpu_percent": 50,
    "io_wait_percent": 1,
    "gpu_percent/0": 95,
    "gpu_percent/1": 93,
    "gpu_memory_percent/0": 80,
    "gpu_memory_percent/1": 80,
}


@pytest.mark.parametrize(
    ("rule", "fault"),
    [
        (operators.BatchSize, lambda t: dict.fromkeys(BUSY, 30)),
        (operators.CPUBottleneck, lambda t: {"cpu_percent": 99, "gpu_percent/0": 3}),
        (operators.IOBottleneck, lambda t: {"io_wait_percent": 70, "gpu_percent/0": 3}),
        (operators.LowGPUUtilization, lambda t: {"gpu_percent/0": 95 * (t % 2)}),
        (operators.GPUMemoryIncrease, lambda t: {"gpu_memory_percent/1": 50 + 20 * (t > 1500)}),
        (operators.LoadBalancing, lambda t: {"gpu_percent/1": 20}),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_a_gpu_rule_fires_on_its_samples_alone(rule, fault):
    """The samples are made up, in place of NVML's."""

    def alerts(samples):
        events = [
            ss.Event(kind="system", time=t, data={"host": "a", "samples": samples(t)})
            for t in range(2200)
        ]
        return run_rules(rule(), events)

    assert alerts(lambda t: BUSY) == alerts(lambda t: {"cpu_percent": 99}) == []
    assert alerts(lambda t: BUSY | fault(t))[0].rule == rule.name


@pytest.mark.parametrize(("slow_every", "fires"), [(1000, False), (25, True)])
def test_step_outlier(slow_every, fires):
    steps = [
        make_step(i, phases={"forward": [1.0 if i % slow_every == 24 else 0.1]}) for i in range(400)
    ]
    assert bool(run_rules(operators.StepOutlier(), steps)) == fires


@pytest.mark.parametrize(("minutes", "fires"), [(19, False), (21, True)])
def test_max_initialization_time(minutes, fires):
    ticks = [ss.Event(kind="tick", time=60 * minute) for minute in range(minutes + 1)]
    stream = [*ticks, make_step(0, time=60 * minutes)]
    assert bool(run_rules(operators.MaxInitializationTime(), stream)) == fires


@pytest.mark.parametrize(("workers", "fires"), [(1, True), (8, False), (20, True)])
def test_dataloader(workers, fires):
    span = {"category": "dataloader", "args": {"workers": workers}}
    data = {
        "join": {"host": "a"},
        "system": {"host": "a", "samples": {"cpu_count": 8}},
        "spans": {"spans": [span]},
    }
    stream = [ss.Event(kind=kind, time=0, rank=0, data=fields) for kind, fields in data.items()]
    assert bool(run_rules(operators.Dataloader(), stream)) == fires
