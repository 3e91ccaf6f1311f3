"""Kills each actor and Ray's head at random moments of a real job, and checks that nothing shows.

python tests/chaos.py 0 30      # seeds 0 to 29; the test suite runs one
python tests/chaos.py 0 100 2   # each kills a shard and two of the others, and so is quicker

Every fourth seed runs without shards.
"""

import contextlib
import random
import shutil
import sys
import tempfile
import time
from pathlib import Path

import psutil
from support import (
    accounts,
    alarms,
    alive,
    assert_stored_once,
    run_job,
    started,
    torchrun,
    wait_until,
)

import smdebug_stream as ss
from smdebug_stream.protocol.channel import ask
from smdebug_stream.protocol.link import live_link
from smdebug_stream.protocol.messages import AskStatus

STEPS = 400
FAULTS = [
    "--fault",
    "spike",
    1,
    90,
    "--fault",
    "spike",
    0,
    230,
    "--fault",
    "flip",
    1,
    300,
    "--fault",
    "nan",
    1,
    350,
]
TARGETS = ["ray::MergeActor", "ray::WriterActor", "ray::OperatorActor", "gcs_server"]


def job(folder, *more):
    folder.mkdir(exist_ok=True)
    return torchrun("ddp.py", "--steps", STEPS, *FAULTS, "--dump", folder, *more)


def about_numbers(run):
    found = [alert for alert in run.alerts() if alert.rule not in ("monitor", "straggler")]
    return [(a.id, a.incident, a.rule, a.state, a.step, a.ranks, a.message) for a in found]


def undisturbed(folder):
    """The weights with no monitor, and the alerts with one that is left alone."""
    with started(job(folder / "plain")) as process:
        assert process.wait(200) == 0, process.log()
    run_job(folder / "calm-run", job(folder / "calm"))
    alerts = about_numbers(ss.open_run(folder / "calm-run"))
    assert {alert[2] for alert in alerts} >= {"loss_spike", "replica_divergence", "non_finite"}
    return [account["digest"] for account in accounts(folder / "plain")], alerts


def find(process, title):
    for child in psutil.Process(process.pid).children(recursive=True):
        with contextlib.suppress(psutil.Error, IndexError):
            if title in child.cmdline()[0] and alive(child):
                return child
    return None


def trial(seed, folder, expected, others=None):
    rng, out, go = random.Random(seed), folder / "run", folder / "go"
    line = job(folder / "job", "--pause", 0.015 * (others or len(TARGETS)), "--wait", STEPS - 5, go)
    shards = 1 if seed % 4 == 3 else 2
    targets = [*rng.sample(TARGETS, others or len(TARGETS)), *["ray::ShardActor"] * (shards > 1)]
    with started(
        ["smdebug-stream", "run", "--out", out, "--shards", shards, "--", *line]
    ) as process:
        next(ss.subscribe(out, timeout=200))
        for title in rng.sample(targets, len(targets)):
            wait_until(lambda title=title: find(process, title), 200)
            time.sleep(rng.uniform(0, 3))
            with contextlib.suppress(psutil.NoSuchProcess):  # a shard goes with the merge actor
                wait_until(lambda title=title: find(process, title), 200).kill()
        time.sleep(1)
        wait_until(lambda: (status := ask(live_link(out), AskStatus())) and status.ready, 200)
        go.touch()  # only now, or the run would be finished without Ray
        assert process.wait(280) == 0, process.log()
        assert process.log().count("CRITICAL non_finite") == 1
    run = ss.open_run(out)
    assert run.finished
    assert_stored_once(run, 2, STEPS)
    assert (
        [account["digest"] for account in accounts(folder / "job")],
        about_numbers(run),
    ) == expected
    assert not [alert for alert in alarms(run) if alert.rule in ("hang", "rank_lost")]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        expected = undisturbed(Path(scratch))
        for seed in range(int(sys.argv[1]), int(sys.argv[2])):
            (folder := Path(scratch, str(seed))).mkdir()
            trial(seed, folder, expected, *map(int, sys.argv[3:]))
            shutil.rmtree(folder)
            print(f"seed {seed} holds", flush=True)
