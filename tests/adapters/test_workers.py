"""Two real workers under Horovod, the SMDDP stand-ins and MultiWorkerMirroredStrategy.

Also how a process learns its rank under each launcher.
"""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
from support import (
    JOBS,
    accounts,
    alarms,
    assert_stored_once,
    expected_statistics,
    free_port,
    run_job,
    torchrun,
)

import smdebug_stream as ss
from smdebug_stream.rank.lifecycle.identity import who_am_i

HOROVODRUN = ["horovodrun", "-np", "2", "--gloo", sys.executable]
MPIRUN = "mpirun --allow-run-as-root --oversubscribe --mca oob_tcp_if_include lo -np 2".split()
VARIABLES_IN_A_MODEL = 4
TIMELINE_SLACK_MICROSECONDS = 3000


def launch(job, way, folder, nan_step):
    folder.mkdir()
    arguments = [way, str(folder), str(nan_step)]
    if way == "smddp_backend":
        return torchrun(job, *arguments)
    if way == "strategy":
        ports = [str(free_port()), str(free_port())]
        return [*MPIRUN, sys.executable, str(JOBS / job), *arguments, *ports]
    return [*HOROVODRUN, str(JOBS / job), *arguments]


def digests(folder):
    return [account["digest"] for account in accounts(folder)]


def assert_as_the_ranks_computed(run, folder):
    steps = list(run.steps())
    for rank, account in enumerate(accounts(folder)):
        for number, values in account["values"].items():
            for pattern, value in values.items():
                stats = steps[int(number)].select(pattern)
                want = expected_statistics(value)
                for name in ("count", "min", "max", "std", "l1", "l2"):
                    got = getattr(stats, name)[rank]
                    np.testing.assert_allclose(got, [want[name]], 1e-3, 1e-7, err_msg=pattern)


@pytest.mark.parametrize(
    ("job", "way"),
    [
        ("exchanges.py", "horovod"),
        pytest.param("exchanges.py", "adasum", marks=pytest.mark.slow),
        ("exchanges.py", "smddp_backend"),
        pytest.param("exchanges.py", "smddp_modules", marks=pytest.mark.slow),
        ("tf_workers.py", "horovod"),
        pytest.param("tf_workers.py", "smddp", marks=pytest.mark.slow),
        ("tf_workers.py", "strategy"),
    ],
)
def test_statistics_are_right_and_a_nan_is_blamed_on_its_worker(tmp_path, job, way):
    """Horovod's jobs have the bus on Ray, which `--stop-on` makes them wait for."""
    on_ray = way == "horovod"
    flags = ["--stop-on", "hang"] if on_ray else []
    result = run_job(tmp_path / "run", launch(job, way, tmp_path / "own", 8), *flags, ray=on_ray)
    assert "in threads" not in result.stderr
    run = ss.open_run(tmp_path / "run")
    assert_stored_once(run, 2, 12)
    assert_as_the_ranks_computed(run, tmp_path / "own")
    found = [(alert.rule, alert.step, alert.ranks, alert.tensor) for alert in alarms(run)]
    assert found == [("non_finite", 8, (1,), "inputs/0")]
    assert "replica_divergence" in result.stderr.partition("passed:")[2].splitlines()[0]
    step = next(iter(run.steps()))
    assert step.stats.select("gradients/*").has("replicas", "0-1").all() == (way != "adasum")


@pytest.mark.parametrize("way", ["horovod", pytest.param("smddp_backend", marks=pytest.mark.slow)])
def test_a_wrong_exchange_is_named_with_its_factor(tmp_path, way):
    command = launch("exchanges.py", way, tmp_path / "own", -1)
    run_job(tmp_path / "run", command, env={"WRONG_EXCHANGE": "1"})
    [alert] = alarms(tmp_path / "run")
    assert "gradients/2.weight 3 times what it should be" in alert.message


@pytest.mark.slow
@pytest.mark.parametrize(
    ("job", "way"), [("exchanges.py", "horovod"), ("tf_workers.py", "horovod")]
)
def test_the_model_is_the_same_without_the_monitor_and_the_timeline_lines_up(tmp_path, job, way):
    plain = launch(job, way, tmp_path / "plain", -1)
    subprocess.run(plain, env=os.environ | {"SMDEBUG_STREAM_DISABLE": "1"}, check=True, timeout=200)
    timeline = {"HOROVOD_TIMELINE": str(tmp_path / "timeline.json")}
    run_job(tmp_path / "run", launch(job, way, tmp_path / "own", -1), env=timeline)
    assert digests(tmp_path / "own") == digests(tmp_path / "plain")
    assert alarms(tmp_path / "run") == []

    subprocess.run(
        ["smdebug-stream", "trace", tmp_path / "run", "--out", tmp_path / "trace.json"], check=True
    )
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    slices = [event for event in events if event["ph"] == "X"]
    assert all(
        {"name", "ts", "dur", "pid", "tid"} <= event.keys() and event["dur"] >= 0
        for event in slices
    )
    ranks = {e["args"]["name"]: e["pid"] for e in events if e["name"] == "process_name"}
    reductions = sorted(
        e["ts"] for e in slices if e["cat"] == "horovod" and e["name"] == "ALLREDUCE"
    )
    assert len(reductions) >= 40
    for rank in ("rank 0", "rank 1"):
        own = [e for e in slices if e["pid"] == ranks[rank] and e["cat"] == "phase"]
        for number, began in enumerate(reductions):  # one for each variable, at each step
            phases = [e for e in own if e["args"]["step"] == number // VARIABLES_IN_A_MODEL]
            start = min(e["ts"] for e in phases) - TIMELINE_SLACK_MICROSECONDS
            end = max(e["ts"] + e["dur"] for e in phases) + TIMELINE_SLACK_MICROSECONDS
            assert start <= began <= end


TF_CONFIG = {
    "cluster": {"chief": ["a"], "worker": ["b", "c"]},
    "task": {"type": "worker", "index": 1},
}


@pytest.mark.parametrize(
    "variables",
    [
        {"RANK": "2", "WORLD_SIZE": "3", "SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "1"},
        {"HOROVOD_RANK": "2", "HOROVOD_SIZE": "3"},
        {"SLURM_PROCID": "2", "SLURM_STEP_NUM_TASKS": "3"},
        {"TF_CONFIG": json.dumps(TF_CONFIG)},
        {"SM_HOSTS": '["a", "b", "c"]', "SM_CURRENT_HOST": "c", "TF_CONFIG": "not JSON"},
    ],
)
def test_each_launchers_variables_give_the_rank(monkeypatch, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert (who_am_i().rank, who_am_i().world) == (2, 3)


@pytest.mark.slow
def test_open_mpi_gives_the_rank_and_no_distributed_library_is_imported(tmp_path):
    script = """
import sys, torch
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for _ in range(3):
    model(torch.randn(2)).sum().backward()
    optimizer.step()
assert not {"horovod", "smdistributed", "tensorflow", "xgboost", "ray"} & sys.modules.keys()
"""
    run_job(tmp_path / "run", [*MPIRUN, sys.executable, "-c", script])
    assert_stored_once(ss.open_run(tmp_path / "run"), 2, 3)
