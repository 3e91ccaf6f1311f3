"""Horovod beyond one average over all ranks. test_workers.py has that, and Adasum."""

import importlib.util
import json
import sys

import numpy as np
import pytest
from support import (
    JOBS,
    accounts,
    alarms,
    assert_statistics,
    assert_stored_once,
    other_python,
    package_alone,
    run_job,
)

import smdebug_stream as ss
from smdebug_stream.bus.merge.machine import Merge
from smdebug_stream.rank.lifecycle import identity

LEFT_OUT = """
import horovod.torch as hvd, torch
first = hvd.ProcessSet([0])
hvd.init(process_sets=[first])
torch.manual_seed(hvd.rank())
net = torch.nn.Linear(4, 2)
optimizer = hvd.DistributedOptimizer(torch.optim.SGD(net.parameters(), 0.1), process_set=first)
for _ in range(3):
    optimizer.zero_grad()
    net(torch.randn(8, 4)).square().mean().backward()
    optimizer.step()
hvd.barrier()  # or the first to leave takes the other's process set with it
"""


def horovodrun(world, *command):
    return ["horovodrun", "-np", world, "--gloo", *command]


def replicas(step, name):
    """On each rank, the ranks that are said to hold copies of a tensor."""
    found = [()] * len(step.ranks)
    for ranks, copies in step.select(name).replica_groups():
        for row in np.flatnonzero(copies):
            found[row] = ranks
    return found


@pytest.mark.slow
def test_local_variables_are_not_compared_when_passes_are_added_up(tmp_path):
    job = horovodrun(2, sys.executable, JOBS / "horovod_keras.py")
    run_job(tmp_path / "run", job, env={"TF_USE_LEGACY_KERAS": "1"})
    run = ss.open_run(tmp_path / "run")
    assert_stored_once(run, 2, 10)
    found = [(alert.rule, alert.step, alert.evidence["tensors"]) for alert in alarms(run)]
    assert found == [("replica_divergence", 8, ["weights/shared/bias"])]


@pytest.mark.slow
def test_a_rank_that_the_process_set_leaves_out_is_no_replica(tmp_path):
    (tmp_path / "job.py").write_text(LEFT_OUT)
    run_job(tmp_path / "run", horovodrun(2, sys.executable, tmp_path / "job.py"))
    run = ss.open_run(tmp_path / "run")
    assert [replicas(step, "weights/bias") for step in run.steps()] == [[(0,), ()]] * 3
    assert alarms(run) == []


def test_each_world_of_an_elastic_job_is_an_attempt(tmp_path):
    """All three hosts' names mean this one."""
    hosts, discover = tmp_path / "hosts", tmp_path / "discover"
    hosts.write_text("localhost:1\n127.0.0.1:1\n")
    discover.write_text(f"#!/bin/sh\ncat '{hosts}'\n")
    discover.chmod(0o700)
    elastic = ["--max-np", 3, "--network-interface", "lo", "--host-discovery-script", discover]
    elastic += ["--gloo-timeout-seconds", 120]
    script = [sys.executable, JOBS / "horovod_elastic.py", hosts, "127.1"]
    result = run_job(tmp_path / "run", horovodrun(2, *elastic, *script))
    run = ss.open_run(tmp_path / "run")

    lines = [line for file in tmp_path.glob("*.losses") for line in file.read_text().splitlines()]
    own = {tuple(row[:4]): row[4] for row in map(json.loads, lines)}
    assert {(attempt, world) for attempt, _, _, world in own} == {(0, 2), (1, 3), (2, 2)}
    stored = {}
    for step in run.steps(steps=range(1, 10_000)):
        assert replicas(step, "weights/0.bias") == [tuple(range(step.world_size))] * step.world_size
        for rank, loss in zip(step.ranks, step["losses/loss"].mean, strict=True):
            stored[step.attempt, step.step, rank, step.world_size] = loss
    assert stored == pytest.approx(own)

    found = [(alert.rule, alert.attempt, alert.step, alert.ranks) for alert in alarms(run)]
    assert found == [("rank_lost", 1, 7, (0,))]
    assert "in 3 attempts" in result.stderr and "monitor: no problems" in result.stderr


def test_a_new_elastic_worker_may_take_the_rank_of_a_host_that_is_lost_unnoticed(monkeypatch):
    def worker(host, rank):
        monkeypatch.setattr(identity.socket, "gethostname", lambda: host)
        monkeypatch.setenv("HOROVOD_RANK", str(rank))
        return identity.who_am_i()

    monkeypatch.setenv("HOROVOD_ELASTIC", "1")
    monkeypatch.setenv("HOROVOD_SIZE", "2")
    merge = Merge()
    workers = [worker("a", 0), worker("lost", 1), worker("new", 1), worker("a", 0)]
    joins = [merge.join(who, connected=[workers[1].incarnation]) for who in workers]
    assert [join.attempt for [join] in joins] == [0, 0, 1, 1]


@pytest.mark.slow
def test_each_gluon_trainer_has_its_own_replicas(tmp_path):
    [horovods_folder] = importlib.util.find_spec("horovod").submodule_search_locations
    script = [other_python("mxnet"), JOBS / "horovod_gluon.py", horovods_folder, tmp_path]
    result = run_job(tmp_path / "run", horovodrun(3, *script), env=package_alone(tmp_path))
    run = ss.open_run(tmp_path / "run")
    assert "This version of the library" not in result.stderr

    step = list(run.steps())[2]
    assert replicas(step, "weights/all_bias") == [(0, 1, 2)] * 3
    assert replicas(step, "weights/two_bias") == [(0, 1), (0, 1), ()]
    assert replicas(step, "weights/own_bias") == [()] * 3
    gradients = np.array(accounts(tmp_path, world=3))
    np.testing.assert_allclose(
        step["local_gradients/all_weight"].l2, np.linalg.norm(gradients, axis=(1, 2)), 1e-5
    )
    assert_statistics(step["gradients/all_weight"].across_ranks(), gradients.sum(axis=0), rel=1e-4)
    found = [(alert.rule, alert.step, alert.ranks, alert.tensor) for alert in alarms(run)]
    assert found == [("replica_divergence", 4, (1,), "weights/all_bias")]
