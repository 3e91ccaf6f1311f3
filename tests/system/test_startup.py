"""Real jobs in which a rank is late for the first step."""

import json
import re
import sys

import pytest
from support import JOBS, alarms, cli, free_port, python, run_job, torchrun

import smdebug_stream as ss

IN_HOROVOD = """
import threading, horovod.torch as hvd
hvd.init()
if hvd.rank() == 1:
    threading.Event().wait(200)
hvd.barrier()
"""
IN_TENSORFLOW = """
import json, os, threading, tensorflow as tf
if json.loads(os.environ["TF_CONFIG"])["task"]["index"] == 1:
    threading.Event().wait(200)
tf.distribute.MultiWorkerMirroredStrategy()
"""


@pytest.fixture
def stop_soon(tmp_path):
    (tmp_path / "monitor.toml").write_text("[rules.hang]\nslow_seconds = 6\n")
    return "--config", tmp_path / "monitor.toml", "--stop-on", "hang"


def verdict_on(run):
    return json.loads(cli("triage", run, "--json").stdout)


def assert_rank_1_is_stuck(text):
    number = int(re.search(r"slow_start\.py:(\d+) in be_late", text)[1])
    assert (JOBS / "slow_start.py").read_text().splitlines()[number - 1].endswith("# stuck")


def test_a_rank_that_hangs_in_its_dataset_is_named_and_the_job_is_stopped(tmp_path, stop_soon):
    run_job(tmp_path / "run", torchrun("slow_start.py", "dataset", "hangs"), *stop_soon, status=86)
    [alert] = alarms(tmp_path / "run")
    assert (alert.rule, alert.ranks, alert.step) == ("hang", (1,), 0)
    assert_rank_1_is_stuck(alert.message)
    verdict = verdict_on(tmp_path / "run")
    assert (verdict["cause"], verdict["action"], verdict["ranks"]) == ("hang", "retry", [1])
    assert_rank_1_is_stuck(verdict["message"])


@pytest.mark.slow
def test_a_spawned_rank_for_which_the_rendezvous_times_out_is_named(tmp_path):
    job = python("slow_start.py", "rendezvous", "hangs", 30)
    run_job(tmp_path / "run", job, env={"PORT": str(free_port())}, status=1)
    verdict = verdict_on(tmp_path / "run")
    assert (verdict["cause"], verdict["ranks"]) == ("hang", [1])
    assert "init_process_group" in verdict["message"]
    assert_rank_1_is_stuck(verdict["message"])


@pytest.mark.slow
def test_horovods_busy_thread_does_not_hide_a_stuck_rank(tmp_path, stop_soon):
    (tmp_path / "job.py").write_text(IN_HOROVOD)
    job = ["horovodrun", "-np", 2, "--gloo", sys.executable, tmp_path / "job.py"]
    run_job(tmp_path / "run", job, *stop_soon, status=86)
    [alert] = alarms(tmp_path / "run")
    assert alert.ranks == (1,) and "job.py:5 in <module>" in alert.message


@pytest.mark.slow
def test_a_worker_that_waits_with_the_gil_held_is_not_blamed(tmp_path, stop_soon):
    (tmp_path / "job.py").write_text(IN_TENSORFLOW)
    cluster = {"worker": [f"127.0.0.1:{free_port()}" for _ in range(2)]}
    configs = [{"cluster": cluster, "task": {"type": "worker", "index": i}} for i in range(2)]
    lines = [f"TF_CONFIG='{json.dumps(each)}' \"$@\" &" for each in configs]
    job = ["sh", "-c", " ".join([*lines, "wait"]), "sh", sys.executable, tmp_path / "job.py"]
    run_job(tmp_path / "run", job, *stop_soon, status=86)
    [alert] = alarms(tmp_path / "run")
    assert alert.ranks == (1,) and "job.py:4 in <module>" in alert.message
    assert "MultiWorkerMirroredStrategy() at" in alert.message


@pytest.mark.slow
def test_a_rank_whose_helper_works_while_the_other_waits_raises_no_alarm(tmp_path, stop_soon):
    run_job(tmp_path / "run", torchrun("slow_start.py", "barrier", "works"), *stop_soon)
    run = ss.open_run(tmp_path / "run")
    assert alarms(run) == []
    reported = {event.data["pid"] for event in run.events("startup")}
    assert reported == {event.data["pid"] for event in run.events("join")}
