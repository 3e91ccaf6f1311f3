"""Jobs that span hosts."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from support import (
    JOBS,
    ROOT,
    THREADS,
    alarms,
    assert_stored_once,
    cli,
    free_port,
    run_job,
    started,
    stock_ray_settings,
)

import smdebug_stream as ss


def isolated(*command):
    """In network, mount and process namespaces that go away with it."""
    user = ["--map-root-user"] if os.geteuid() else []
    return [
        "unshare",
        *user,
        "--net",
        "--mount",
        "--pid",
        "--fork",
        "--kill-child",
        "--mount-proc",
        *map(str, command),
    ]


@pytest.mark.timeout(700)
def test_two_hosts_and_a_ray_cluster_of_two_nodes_survive_a_partition(tmp_path):
    command = isolated(sys.executable, Path(__file__).parents[1] / "two_hosts.py", tmp_path)
    variables = os.environ | {
        "SMDEBUG_STREAM_HOME": "/run/private",
        "PATH": f"{os.environ['PATH']}:/usr/sbin:/sbin",
    }
    result = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=680)
    assert result.stdout.endswith("holds\n"), result.stdout + result.stderr


@pytest.mark.parametrize("how", ["dies", pytest.param("is cut off", marks=pytest.mark.slow)])
def test_a_host_that_goes_silent_is_named(tmp_path, how):
    command = isolated(sys.executable, Path(__file__).parents[1] / "lost_host.py", tmp_path, how)
    variables = os.environ | {"PATH": f"{os.environ['PATH']}:/usr/sbin:/sbin"}
    result = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=280)
    assert result.returncode == 0, result.stdout + result.stderr
    verdict = json.loads(cli("triage", tmp_path / "run", "--json").stdout)
    assert (verdict["cause"], verdict["action"]) == ("network", "retry")
    assert (verdict["ranks"], verdict["hosts"]) == ([1], ["node-b"])
    assert "host node-b went silent" in verdict["message"]
    first = next(alert for alert in alarms(tmp_path / "run") if alert.severity == "critical")
    assert (first.rule, first.ranks) == ("rank_lost" if how == "dies" else "hang", (1,))
    assert "went silent" in first.message and "host node-b" in first.message
    assert first.evidence["hosts"] == ["node-b"]


def test_on_sagemaker_the_first_host_serves_and_the_other_finds_it(tmp_path):
    """SageMaker is stood in for by its variables."""
    hosts, port = ["127.0.0.1", "127.0.0.2"], free_port()
    variables = THREADS | {"SM_HOSTS": json.dumps(hosts), "SMDEBUG_STREAM_TOKEN": "secret"}
    lines = []
    for number, host in enumerate(hosts):
        launch = f"torchrun --nnodes 2 --node-rank {number} --nproc-per-node 1"
        launch += f" --master-addr 127.0.0.1 --master-port {port}"
        lines.append(
            f"SM_CURRENT_HOST={host} smdebug-stream run --out run --"
            f" {launch} '{JOBS}/ddp.py' --fault nan 1 9"
        )
    script = f"PATH=$PATH:/usr/sbin ip link set lo up; {lines[1]} & {lines[0]} && wait $!"
    with started(isolated("sh", "-c", script), env=variables, cwd=tmp_path) as process:
        assert process.wait(250) == 0, process.log()
    assert_stored_once(ss.open_run(tmp_path / "run"), 2, 30)
    assert [(alert.step, alert.ranks) for alert in alarms(tmp_path / "run")] == [(9, (1,))]


def test_joining_needs_the_right_token_before_the_job_starts(bus, tmp_path):
    address, job = bus().link.address, ["--", "touch", tmp_path / "started"]
    assert "set SMDEBUG_STREAM_TOKEN" in cli("run", "--bus", address, *job).stderr
    assert (
        "the token is wrong"
        in cli("run", "--bus", address, *job, env={"SMDEBUG_STREAM_TOKEN": "no"}).stderr
    )
    assert "belongs to the bus" in cli("run", "--bus", address, "--stop-on", "hang", *job).stderr
    assert not (tmp_path / "started").exists()


def test_ray_train_workers_publish(tmp_path):
    variables = stock_ray_settings(tmp_path / "home") | {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    run_job(tmp_path / "run", [sys.executable, ROOT / "examples" / "ray_train.py"], env=variables)
    assert_stored_once(ss.open_run(tmp_path / "run"), 2, 50)
    assert alarms(tmp_path / "run") == []
