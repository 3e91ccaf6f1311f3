"""The same `run` on every host makes one run. The hosts are network namespaces."""

import json
import shutil
import stat
import sys

import pytest
from cluster import Cluster
from support import (
    JOBS,
    ROOT,
    THREADS,
    alarms,
    assert_stored_once,
    cli,
    python,
    started,
    wait_until,
)

import smdebug_stream as ss

TOKEN = {"SMDEBUG_STREAM_TOKEN": "a secret of this job"}


@pytest.fixture
def cluster(tmp_path):
    with Cluster(tmp_path, ["node1", "node2"]) as made:
        yield made


def watched(out, rank, world, *options, meeting="meeting"):
    flags = ["--out", out] if out else []
    job = python("made_up_rank.py", rank, world, meeting, *options)
    return ["smdebug-stream", "run", *flags, "--", *job]


def mpirun(rank, hosts):
    return {
        "OMPI_COMM_WORLD_RANK": rank,
        "OMPI_COMM_WORLD_SIZE": len(hosts),
        "OMPI_COMM_WORLD_LOCAL_SIZE": hosts.count(hosts[rank]),
        "PMIX_NAMESPACE": 17,
    }


def pytorchjob(node, name="node1"):
    return {"PET_NNODES": 2, "PET_NODE_RANK": node, "PET_MASTER_ADDR": name} | TOKEN


def logs_of(tasks, status=0):
    statuses = [task.wait(120) for task in tasks]
    logs = [task.log() for task in tasks]
    assert statuses == [status] * len(tasks), "\n---\n".join(logs)
    return logs


def assert_one_whole_run(out, world, logs):
    run = ss.open_run(out)
    assert run.finished
    assert_stored_once(run, world, 20)
    assert [(alert.rule, alert.step) for alert in alarms(run)] == [("replica_divergence", 10)]
    assert sum("\n  stored in " in log for log in logs) == 1, logs
    assert not any("No step came" in log or "was not heard" in log for log in logs), logs


def stored_steps(out):
    if not (out / "checksums").exists():
        return []
    rows = ss.open_run(out).table("steps", ["attempt", "rank", "step"]).to_pylist()
    return sorted((row["attempt"], row["rank"], row["step"]) for row in rows)


def test_a_task_for_each_rank_needs_no_token_on_a_shared_disk(cluster, tmp_path):
    """Task 0 comes last, so another serves. The rest outlast its job, and it waits for them."""
    hosts = ["node1", "node1", "node2", "node2"]

    def start(rank, *options):
        command = watched("run", rank, 4, "--until", "go", *options)
        return cluster.start(hosts[rank], *command, **mpirun(rank, hosts))

    tasks = [start(3)]
    token_file = tmp_path / ".run.smdebug-stream.token"
    token = wait_until(lambda: token_file.exists() and token_file.read_bytes())
    tasks += [start(rank, "--linger", 2) for rank in (2, 1, 0)]
    assert stat.S_IMODE(token_file.stat().st_mode) == 0o600

    wait_until(lambda: stored_steps(tmp_path / "run"))
    another = cluster.start("node1", "smdebug-stream", "run", "--out", "run", "--", "touch", "no")
    assert "already holds a run" in logs_of([another], status=2)[0]
    (tmp_path / "go").touch()

    logs = logs_of(tasks)
    assert_one_whole_run(tmp_path / "run", 4, logs)
    assert logs[1:] == ["", "", ""]  # mpirun would put all in one log
    assert not token_file.exists()
    files = [path for path in (tmp_path / "run").rglob("*") if path.is_file()]
    assert not any(token in path.read_bytes() for path in files)
    events = ss.open_run(tmp_path / "run").events("job")
    assert sorted(event.data["host"] for event in events) == hosts


def test_with_a_token_the_hosts_need_share_no_folder(cluster, tmp_path):
    tasks = [
        cluster.start(f"node{node + 1}", *watched(f"run{node}", node, 2), **pytorchjob(node))
        for node in (1, 0)
    ]
    assert_one_whole_run(tmp_path / "run0", 2, logs_of(tasks))
    assert not (tmp_path / "run1").exists()


def test_a_job_whose_serving_host_is_lost_goes_on_from_what_was_stored(cluster, tmp_path):
    """The other host's `run` stays, as under an elastic torchrun, and finds the new bus."""
    out = tmp_path / "runs" / "kubernetes-node1-1"
    first = cluster.start("node1", *watched(None, 0, 2, "--until", "never"), **pytorchjob(0))
    rank = f"{sys.executable} {JOBS}/made_up_rank.py 1 2"
    twice = f"{rank} meeting --until never & until [ -e lost ]; do sleep 0.1; done; kill -9 $!"
    twice += f"; {rank} again"
    survivor = cluster.start(
        "node2", "smdebug-stream", "run", "--", "sh", "-c", twice, **pytorchjob(1)
    )
    before = [(0, rank, step) for rank in range(2) for step in range(10)]
    wait_until(lambda: stored_steps(out) == before)
    cluster.lose(first)
    (tmp_path / "lost").touch()

    # A taken port stands in for the new address that a new pod has.
    [claim] = out.glob("*/claims/000000.json")
    port = json.loads(claim.read_text())["addresses"][0].split(":")[1]
    hold = f"import socket, time; s = socket.create_server(('', {port})); print(1); time.sleep(99)"
    wait_until(cluster.start("node1", sys.executable, "-uc", hold).log)
    second = cluster.start("node1", *watched(None, 0, 2, meeting="again"), **pytorchjob(0))
    logs_of([second, survivor])
    after = [(1, rank, step) for rank in range(2) for step in range(20)]
    assert stored_steps(out) == before + after

    for name in ("node1", "another"):  # it has succeeded, so this is no restart
        again = cluster.start("node2", *watched(out, 1, 2), **pytorchjob(1, name))
        assert "already holds a run" in logs_of([again], status=2)[0]


def test_hosts_that_only_a_script_knows_of_meet_in_the_shared_folder(cluster, tmp_path):
    script = f"RANK=$1 WORLD_SIZE=2 MASTER_ADDR=node1 {sys.executable} {JOBS}/made_up_rank.py"
    (tmp_path / "train.sh").write_text(f"{script} $1 2 meeting")
    command = "smdebug-stream", "run", "--out", "run", "--", "sh", "train.sh"
    tasks = [cluster.start(f"node{node + 1}", *command, node) for node in range(2)]
    assert_one_whole_run(tmp_path / "run", 2, logs_of(tasks))


def test_a_job_of_one_host_listens_on_loopback_and_keeps_others_out(cluster, tmp_path):
    hosts = ["node1", "node1"]
    tasks = [
        cluster.start("node1", *watched("run", rank, 2, "--until", "go"), **mpirun(rank, hosts))
        for rank in range(2)
    ]
    wait_until(lambda: stored_steps(tmp_path / "run"))
    listening = cluster.output("node1", "ss", "--listening", "--tcp", "--numeric", "--no-header")
    assert [line.split()[3].split(":")[0] for line in listening.splitlines()] == ["127.0.0.1"]
    assert not list(tmp_path.glob(".*.token"))
    (tmp_path / "go").touch()
    assert_one_whole_run(tmp_path / "run", 2, logs_of(tasks))


def test_hosts_that_cannot_meet_still_train_and_say_why(cluster, tmp_path):
    """The first job's hosts share no folder and no token. The second's tokens differ."""
    hosts = ["node1", "node2"]
    apart = [
        cluster.start(hosts[rank], *watched(f"own{rank}", rank, 2), **mpirun(rank, hosts))
        for rank in range(2)
    ]
    strangers = [
        cluster.start(
            hosts[rank],
            *watched("run", rank, 2, meeting="other"),
            **pytorchjob(rank) | {"SMDEBUG_STREAM_TOKEN": f"secret {rank}"},
        )
        for rank in range(2)
    ]
    for rank, log in enumerate(logs_of(apart)):
        assert f"not seen: No step came from rank {1 - rank}. 1 of the job's 2 tasks" in log
        assert "may not share --out" in log and "set SMDEBUG_STREAM_TOKEN" in log
    server, follower = logs_of(strangers)
    assert "No step came from rank 1" in server and "SMDEBUG_STREAM_TOKEN may differ" in server
    assert "steps of rank 1 are missing" in follower and "the token is wrong" in follower

    command = follower.rpartition("To add them: ")[2].split()
    cluster.output("node2", *command)
    assert_stored_once(ss.open_run(tmp_path / "run"), 2, 20)


def test_a_removed_folder_is_reported_and_keeps_the_job_s_status(tmp_path):
    out = tmp_path / "run"
    command = watched(out, 0, 1, "--until", tmp_path / "go", meeting=tmp_path / "meeting")
    with started(command, THREADS) as task:
        wait_until(lambda: stored_steps(out))
        shutil.rmtree(out.rename(tmp_path / "removed"))
        wait_until(lambda: "has been removed, so nothing more is stored" in task.log())
        (tmp_path / "go").touch()
        [log] = logs_of([task])
    assert "no fault found" not in log and not out.exists(), log
    cli(*log.rpartition("since then: smdebug-stream ")[2].split(), env=THREADS, check=True)
    assert stored_steps(out)[-10:] == [(0, 0, step) for step in range(10, 20)]


def test_horovodrun_s_remote_ranks_get_the_token_in_no_command_line(cluster, tmp_path):
    """Real Horovod. ssh is stood in for, by a script that passes on no variable."""
    (tmp_path / "bin").mkdir()
    remote = " ".join(f"'{word}'" for word in cluster.on("node2"))
    (tmp_path / "bin" / "ssh").write_text(
        f'#!/bin/sh\necho "$@" >>{tmp_path}/ssh.log\nfor last; do :; done\n'
        f'exec env -i PATH="$PATH" {remote} unshare --mount'
        ' sh -c "mount -t tmpfs tmpfs /run; $last"\n'
    )
    (tmp_path / "bin" / "ssh").chmod(0o755)
    job = ["horovodrun", "-np", 2, "-H", "node1:1,node2:1", "--gloo", "--network-interface", "eth0"]
    job += [sys.executable, ROOT / "examples" / "horovod_torch.py"]
    with_ssh = "sh", "-c", f'PATH={tmp_path}/bin:$PATH exec "$@"', "sh"
    command = *with_ssh, "smdebug-stream", "run", "--out", "run", "--", *job
    logs_of([cluster.start("node1", *command, **TOKEN)])
    run = ss.open_run(tmp_path / "run")
    assert_stored_once(run, 2, 60)
    assert sorted(event.data["host"] for event in run.events("join")) == ["node1", "node2"]
    assert "a secret" not in (tmp_path / "ssh.log").read_text()
    assert not list(tmp_path.glob(".*.token"))
