"""The sbatch examples under a real Slurm, whose nodes are network namespaces."""

import os
import sys

import pytest
from cluster import Cluster
from support import JOBS, ROOT, alarms, assert_stored_once, wait_until

import smdebug_stream as ss

NODES = ["node1", "node2"]
SETTINGS = """
ClusterName=tests
SlurmctldHost=login
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket=/run/munge.socket,cred_expire=5
StateSaveLocation=/run/slurm
SlurmdSpoolDir=/run/slurm/%n
SlurmctldPidFile=/run/slurm/slurmctld.pid
SlurmdPidFile=/run/slurm/%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SchedulerParameters=batch_sched_delay=0,sched_interval=1
NodeName=node[1-2] CPUs=1 Weight=2
NodeName=gpu3 NodeHostname=node3 NodeAddr=node3 CPUs=1 Weight=1
PartitionName=all Nodes=node[1-2] Default=YES State=UP
PartitionName=spare Nodes=gpu3,node2 State=UP
"""
WITH_A_PRIVATE_FOLDER = "mkdir -p /run/private; mount -t tmpfs -o mode=700 none /run/private"


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    if os.geteuid():
        pytest.skip("Slurm's daemons need root")
    folder = tmp_path_factory.mktemp("slurm")
    (folder / "slurm.conf").write_text(SETTINGS)
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")  # or it looks for cgroups
    hosts = [*NODES, "node3"]
    with Cluster(folder, hosts, SLURM_CONF=folder / "slurm.conf") as cluster:
        cluster.output(None, "mkdir", "/run/slurm")
        cluster.output(None, "mungekey", "--keyfile", "/run/munge.key")
        files = ["--key-file=/run/munge.key", "--pid-file=/run/munge.pid", "--seed-file=/run/seed"]
        munge = cluster.start(None, "munged", "-Ff", "--socket=/run/munge.socket", *files)
        wait_until(lambda: "threads" in munge.log())
        daemons = [cluster.start(None, "slurmctld", "-D")]
        for node in hosts:
            daemons.append(cluster.start(node, "sh", "-ec", f"{WITH_A_PRIVATE_FOLDER}; slurmd -D"))

        def is_up():
            assert all(each.poll() is None for each in daemons), [each.log() for each in daemons]
            sinfo = cluster.start(None, "sinfo", "-ho", "%D %T")
            return sinfo.wait(60) == 0 and sinfo.log().strip() == "3 idle"

        wait_until(is_up)
        yield cluster


def sbatch(slurm, *arguments, **variables):
    variables["SMDEBUG_STREAM_HOME"] = "/run/private"
    return slurm.output(None, "sbatch", "--parsable", *arguments, **variables).strip()


def state(slurm, number):
    return slurm.output(None, "squeue", "-ho", "%T", "--states=all", "-j", number).strip()


def test_a_requeued_job_on_two_nodes_is_one_run_of_two_attempts(slurm):
    folder = slurm.folder
    job = JOBS / "ddp.py", "--wait", 10, "go", "--fault", "flip", 1, 20
    number = sbatch(slurm, ROOT / "examples" / "slurm.sbatch", *job)
    out, log = folder / "runs" / number, folder / f"slurm-{number}.out"

    def stored():
        if not (out / "checksums").exists():
            return []
        rows = ss.open_run(out).table("steps", ["attempt", "rank", "step"]).to_pylist()
        return sorted((row["attempt"], row["rank"], row["step"]) for row in rows)

    wait_until(lambda: (0, 1, 8) in stored(), 200)
    slurm.output(None, "scontrol", "requeue", number)
    wait_until(
        lambda: state(slurm, number) == "PENDING" or list(out.glob("*/claims/000001.json")), 100
    )
    (folder / "go").touch()
    wait_until(lambda: "stored in" in log.read_text().partition("in 2 attempts")[2], 200)
    wait_until(lambda: state(slurm, number) == "COMPLETED")

    rows = stored()
    assert len(rows) == len(set(rows))
    assert [row for row in rows if row[0] == 1] == [(1, r, s) for r in range(2) for s in range(30)]
    run = ss.open_run(out)
    assert run.finished and {event.data["host"] for event in run.events("join")} == set(NODES)
    faults = [(a.attempt, a.rule, a.step) for a in alarms(run) if a.rule != "straggler"]
    assert faults == [(1, "replica_divergence", 20)], log.read_text()
    assert log.read_text().count("watching;") == 2  # once for each start
    assert os.listdir(folder / "runs") == [number]


def requeued(slurm, folder, endings, *flags, **variables):
    """Submit the example that acts on `triage`. Returns the job's number and its log."""
    flags = *flags, f"--chdir={folder}", f"--output={folder}/log"
    job = JOBS / "relaunched.py", folder, *endings
    number = sbatch(slurm, *flags, ROOT / "examples" / "requeue.sbatch", *job, **variables)
    return number, folder / "log"


def log_once_stopped(slurm, number, log):
    wait_until(lambda: log.exists() and "not requeued" in log.read_text(), 280)
    wait_until(lambda: state(slurm, number) in ("COMPLETED", "FAILED", "CANCELLED"))
    return log.read_text()


def hosts_of_launches(folder):
    return [line.split()[0] for line in (folder / "launches-0").read_text().splitlines()]


ONE_NODE = "--nodes=1", "--partition=spare"


def test_a_job_leaves_a_faulty_node_is_requeued_and_stops_as_triage_says(slurm, tmp_path):
    """Slurm prefers the node gpu3, whose host's name is node3."""
    number, log = requeued(slurm, tmp_path, ["ecc", "storage", "script"], *ONE_NODE)
    text = log_once_stopped(slurm, number, log)
    assert hosts_of_launches(tmp_path) == ["node3", "node2", "node2"], text
    assert "requeuing without gpu3\n" in text and "not requeued: triage exited with 1" in text
    assert state(slurm, number) == "FAILED"
    run = ss.open_run(tmp_path / "runs" / number)
    assert [event.attempt for event in run.events("job")] == [0, 1, 2]


@pytest.mark.slow
def test_a_job_on_two_nodes_is_requeued_after_a_warning_and_then_succeeds(slurm, tmp_path):
    number, log = requeued(slurm, tmp_path, ["wait", "finish"])
    wait_until(lambda: len(list(tmp_path.glob("trained-0-*"))) == 2, 200)
    slurm.output(None, "scancel", "--signal=TERM", number)
    text = log_once_stopped(slurm, number, log)
    assert "cause: preempted" in text
    assert "requeuing\n" in text and state(slurm, number) == "COMPLETED", text


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["wait", "storage"])
def test_a_job_that_is_cancelled_or_at_its_limit_is_not_requeued(slurm, tmp_path, ending):
    is_cancelled = ending == "wait"
    number, log = requeued(slurm, tmp_path, [ending], *ONE_NODE, MAX_REQUEUES=int(is_cancelled))
    if is_cancelled:
        wait_until((tmp_path / "trained-0-0").exists, 200)
        slurm.output(None, "scancel", number)
    text = log_once_stopped(slurm, number, log)
    assert state(slurm, number) == ("CANCELLED" if is_cancelled else "FAILED")
    assert is_cancelled or "the limit is 0 requeues" in text, text


@pytest.mark.slow
def test_retries_with_a_task_for_each_rank(slurm, tmp_path):
    rank = f"{sys.executable} {JOBS}/relaunched.py {tmp_path} finish,wait,finish,storage finish"
    job = f"sh -c 'RANK=$SLURM_PROCID WORLD_SIZE=4 exec {rank}'"
    line = f"srun smdebug-stream run --out {tmp_path}/run --retries 1 -- {job}"
    flags = "--overcommit --nodes=2 --ntasks-per-node=2".split()
    number = sbatch(slurm, *flags, f"--output={tmp_path}/log", "--wrap", line)
    wait_until(lambda: state(slurm, number) in ("COMPLETED", "FAILED"), 200)
    log = (tmp_path / "log").read_text()
    assert state(slurm, number) == "COMPLETED" and log.count("retry 1 of 1") == 1, log


@pytest.mark.slow
@pytest.mark.parametrize("order", ["srun {run} {job}", "{run} srun {job}"])
def test_a_task_for_each_rank_with_run_inside_srun_or_around_it(slurm, tmp_path, order):
    rank = f"{sys.executable} {JOBS}/made_up_rank.py $SLURM_PROCID 4 {tmp_path}/meeting"
    line = order.format(run=f"smdebug-stream run --out {tmp_path}/run --", job=f"sh -c '{rank}'")
    flags = "--wait --overcommit --nodes=2 --ntasks-per-node=2".split()
    sbatch(slurm, *flags, f"--output={tmp_path}/log", "--wrap", line)
    run, log = ss.open_run(tmp_path / "run"), (tmp_path / "log").read_text()
    assert_stored_once(run, 4, 20)
    assert [(alert.rule, alert.ranks) for alert in alarms(run)] == [("replica_divergence", (3,))]
    assert sorted(event.data["host"] for event in run.events("join")) == sorted(NODES * 2)
    assert log.count("stored in") == 2, log  # as it begins, and in the one summary
