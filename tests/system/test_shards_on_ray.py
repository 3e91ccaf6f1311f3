"""A real job on a Ray cluster of three nodes, whose shards and one of whose nodes are killed."""

import contextlib
import signal
import time

import psutil
import pytest
from cluster import Cluster
from support import (
    JOBS,
    accounts,
    alarms,
    alive,
    assert_stored_once,
    started,
    stock_ray_settings,
    torchrun,
    wait_until,
)

import smdebug_stream as ss
from smdebug_stream.bus.runtime.supervisor import ENGINE

NODES = {"head": "10.78.0.2", "one": "10.78.0.3", "two": "10.78.0.4"}
STEPS = 500


def shards_of(node):
    found = []
    for child in psutil.Process(node.pid).children(recursive=True):
        with contextlib.suppress(psutil.Error, IndexError):
            if "ray::ShardActor" in child.cmdline()[0] and alive(child):
                found.append(child)
    return found


def until_it_says(process, text):
    wait_until(lambda: text in process.log() or process.poll() is not None, 200)
    assert process.poll() is None, process.log()


@pytest.mark.timeout(600)
@pytest.mark.slow
def test_a_shard_and_then_its_node_are_lost_and_nothing_else_is(tmp_path):
    out, go = tmp_path / "run", tmp_path / "go"
    for name in ("plain", "watched"):
        (tmp_path / name).mkdir()
    settings = stock_ray_settings(tmp_path / "home") | {ENGINE: "ray", "PYTHONUNBUFFERED": "1"}
    settings["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "1"
    plain_job = torchrun("ddp.py", "--steps", STEPS, "--dump", tmp_path / "plain")
    with (
        started(plain_job) as plain,
        Cluster(tmp_path, [*NODES, "a", "b"], SMDEBUG_STREAM_TOKEN="secret", **settings) as cluster,
    ):
        ray = ["ray", "start", "--block", "--num-cpus", 0, "--object-store-memory", 200_000_000]
        as_head = ["--head", "--include-dashboard", "false", "--temp-dir", "/run/ray"]
        nodes = {}
        for name, address in NODES.items():
            role = as_head if name == "head" else ["--address", "10.78.0.2:6379"]
            nodes[name] = cluster.start(name, *ray, "--node-ip-address", address, *role)
            until_it_says(nodes[name], "Ray runtime started")  # they share a folder for sockets
        serve = ["serve", "--ray-address", "10.78.0.2:6379", "--listen", "10.78.0.2", "--shards", 2]
        bus = cluster.start("head", "smdebug-stream", *serve, "--out", out)
        script = [JOBS / "ddp.py", "--steps", STEPS, "--pause", 0.05, "--wait", STEPS - 5, go]
        jobs = []
        for number, host in enumerate("ab"):
            launch = ["torchrun", "--nnodes", 2, "--node-rank", number, "--master-addr", "a"]
            run = ["smdebug-stream", "run", "--bus", "10.78.0.2", "--", *launch]
            jobs.append(cluster.start(host, *run, *script, "--dump", tmp_path / "watched"))

        def once_steps_flow(restarts):
            """The nodes but the head that have a shard."""
            stored = ss.open_run(out)
            wait_until(lambda: len(stored.events("recovered")) >= restarts or time.sleep(0.3), 120)
            before = len(stored.table("steps"))
            wait_until(lambda: len(stored.table("steps")) > before or time.sleep(0.3), 120)
            return [name for name in ("one", "two") if shards_of(nodes[name])]

        until_it_says(bus, "serving")
        first, *_ = once_steps_flow(restarts=0)
        assert sum(bool(shards_of(node)) for node in nodes.values()) == 2
        shards_of(nodes[first])[0].kill()
        second, *_ = once_steps_flow(restarts=1)
        cluster.lose(nodes[second])
        wait_until(lambda: len(ss.open_run(out).events("recovered")) >= 2 or time.sleep(0.3), 120)
        go.touch()
        wait_until(lambda: len(ss.open_run(out).events("exit")) == 2 or time.sleep(0.5), 200)
        for job in (*jobs, plain):
            assert job.wait(100) == 0, job.log()
        [server] = [
            each for each in psutil.Process(bus.pid).children() if "serve" in each.cmdline()
        ]
        server.send_signal(signal.SIGTERM)
        assert bus.wait(100) == 0, bus.log()

    run = ss.open_run(out)
    assert_stored_once(run, 2, STEPS)
    assert not any(run.table("steps")["late"].to_pylist())
    assert {alert.rule for alert in alarms(run)} <= {"straggler", "slowdown"}
    watched, unwatched = (accounts(tmp_path / name) for name in ("watched", "plain"))
    assert [each["digest"] for each in watched] == [each["digest"] for each in unwatched]
