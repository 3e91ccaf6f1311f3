"""Parts die, freeze and fill up, and nothing is lost."""

import contextlib
import dataclasses
import errno
import os
import statistics
import sys
import time
from pathlib import Path

import chaos
import numpy as np
import psutil
import pytest
from support import (
    THREADS,
    FakeRank,
    accounts,
    alarms,
    assert_stored_once,
    cli,
    close_all,
    free_port,
    run_job,
    started,
    torchrun,
    wait_until,
)

import smdebug_stream as ss
from smdebug_stream.bus.runtime import rule_actor
from smdebug_stream.launcher.bus_client import JOB_FINISH_SECONDS
from smdebug_stream.protocol.link import Link
from smdebug_stream.rank.transport import outbox
from smdebug_stream.rank.transport.sender import event
from smdebug_stream.store.files.storage import LocalStorage

COUNTER = """
import smdebug_stream as ss
class Counter(ss.Operator):
    "It can't save its state, so after a restart it must be fed the run again."
    seen = 0
    def on_step(self, step):
        self.seen += 1
        yield self.metric(step, "seen", self.seen)
"""


@pytest.mark.timeout(900)
def test_killing_each_actor_and_rays_head_changes_nothing(tmp_path):
    chaos.trial(0, tmp_path, chaos.undisturbed(tmp_path))


def test_rule_state_survives_restarts_with_and_without_checkpoints(bus, tmp_path, monkeypatch):
    monkeypatch.setattr(rule_actor, "CHECKPOINT_SECONDS", 0.2)
    (tmp_path / "counter.py").write_text(COUNTER)
    running = bus(rules=[tmp_path / "counter.py"])
    ranks, feed = [running.rank(rank, 2) for rank in range(2)], ss.subscribe(running.out)
    for step in range(90):
        for index, rank in enumerate(ranks):
            rank.step(
                step, {"losses/loss": 50.0 if (step, index) == (70, 1) else 1 + step % 3 / 100}
            )
        if step % 30 == 29:
            wait_until(
                lambda step=step: len(ss.open_run(running.out).table("steps")) > 2 * step - 20
            )
            running.host.supervisor.engine.stop()
    close_all(ranks)
    assert [
        item.step for _, item in zip(range(92), feed, strict=False) if isinstance(item, ss.Step)
    ] == list(range(90))
    run = running.finish()
    assert_stored_once(run, 2, 90)
    assert [(alert.rule, alert.step) for alert in alarms(run)] == [("loss_spike", 70)]
    assert [metric.value for metric in run.metrics()] == list(range(1, 91))


def test_a_job_goes_on_and_exits_while_the_bus_is_frozen(tmp_path):
    out, over = tmp_path / "run", tmp_path / "over"
    job = torchrun("ddp.py", "--steps", 10**6, "--pause", 0.01, "--until", over, "--dump", tmp_path)
    with started(["smdebug-stream", "run", "--out", out, "--", *job]) as process:
        next(ss.subscribe(out, timeout=200))
        session = os.getsid(chaos.find(process, "gcs_server").pid)
        family = psutil.Process(process.pid).children(recursive=True)
        frozen = [member for member in family if os.getsid(member.pid) == session]
        for member in frozen:
            member.suspend()
        time.sleep(seconds := float(os.environ.get("FREEZE_SECONDS", 18)))
        over.touch()
        wait_until(
            lambda: not [m for m in family if chaos.alive(m) and "ddp.py" in " ".join(m.cmdline())],
            120,
        )
        for member in frozen:
            with contextlib.suppress(psutil.Error):
                member.resume()
        assert process.wait(200) == 0
    times = accounts(tmp_path)[0]["times"]
    print(
        [round(statistics.median(part) * 1000, 2) for part in np.array_split(times, 10)],
        max(times[5:]),
    )
    assert max(times[5:]) < seconds / 2  # no step waited for the bus
    assert_stored_once(ss.open_run(out), 2, len(times))
    assert not [alert for alert in alarms(out) if alert.rule in ("hang", "rank_lost")]


def test_a_full_disk_is_reported_and_survived(bus, monkeypatch):
    running, put = bus(), LocalStorage.put
    rank, feed = running.rank(0, 1), ss.subscribe(running.out)

    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(LocalStorage, "put", full)
    for step in range(20):
        rank.step(step)
    alert = next(item for item in feed if isinstance(item, ss.Alert))
    assert (alert.rule, alert.ranks) == ("monitor", ()) and "No space left" in alert.message
    monkeypatch.setattr(LocalStorage, "put", put)
    assert next(item for item in feed if isinstance(item, ss.Alert)).state == "resolved"
    rank.close()
    assert_stored_once(running.finish(), 1, 20)


def test_spools_that_never_reached_a_bus_are_folded_into_the_run_once(bus, tmp_path):
    running = bus()
    ranks = [running.rank(rank, 2) for rank in range(2)]
    for step in range(40):
        if step == 20:
            wait_until(lambda: len(ss.open_run(running.out).table("steps")) == 40)
            running.host.abandon()
        for index, rank in enumerate(ranks):
            rank.step(step, {"losses/loss": np.nan if (step, index) == (30, 1) else 1.0})
    for rank in ranks:
        rank.close(timeout=0.5)
    for _ in range(2):
        result = cli("import", running.link.spool, "--out", running.out)
        assert result.returncode == 0, result.stderr
        run = ss.open_run(running.out)
        assert_stored_once(run, 2, 40)
        assert run.finished and [(a.rule, a.step, a.ranks) for a in alarms(run)] == [
            ("non_finite", 30, (1,))
        ]


def test_past_the_spools_bound_frames_are_dropped_counted_and_reported(bus, monkeypatch):
    monkeypatch.setattr(outbox.Outbox.__init__, "__defaults__", (5000,))
    running = bus()
    rank = FakeRank(dataclasses.replace(running.link, address=f"127.0.0.1:{free_port()}"), 0, 1)
    for step in range(100):
        rank.step(step)
        time.sleep(0.002)
    rank.close(timeout=0.5)
    running.finish()
    assert cli("import", running.link.spool, "--out", running.out).returncode == 0
    run = ss.open_run(running.out)
    [alert] = alarms(run)
    assert alert.rule == "monitor" and 0 < alert.evidence["frames"] == 100 - len(run.table("steps"))


def test_a_restart_with_another_world_size_is_a_new_attempt(bus):
    running = bus()
    for generation, world in enumerate((3, 2)):
        ranks = [running.rank(rank, world, generation=str(generation)) for rank in range(world)]
        for rank in ranks:
            rank.step(0)
        close_all(ranks)
    steps = list(running.finish().steps())
    assert [(step.attempt, step.ranks.tolist(), step.missing) for step in steps] == [
        (0, [0, 1, 2], ()),
        (1, [0, 1], ()),
    ]


def test_a_rank_keeps_going_with_no_bus_and_no_disk(tmp_path, caplog):
    (tmp_path / "file").touch()
    rank = FakeRank(
        Link(address=f"127.0.0.1:{free_port()}", token="t", spool=str(tmp_path / "file/a/spool")),
        0,
        1,
    )
    rank.step(0)
    rank.sender.put(event("note", {"not json": object()}))
    rank.close(timeout=0.2)
    assert "can't spool" in caplog.text and "reached neither the bus nor the disk" in caplog.text


def test_a_run_whose_host_was_killed_opens_and_can_be_resumed(tmp_path):
    out = tmp_path / "run"
    with started(["smdebug-stream", "run", "--out", out, "--", "sleep", 60], env=THREADS):
        wait_until(lambda: list(out.glob("*/log/*.log")))
    assert not ss.open_run(out).finished and ss.open_run(out).events("tick")
    assert cli("run", "--out", out, "--resume", "--", "true", env=THREADS).returncode == 0
    assert ss.open_run(out).finished and not list(out.glob("*/log/*"))


def test_a_job_keeps_its_own_files_in_the_runs_folder(tmp_path):
    names = "log/train.log", "checkpoints/1.json", "claims/000000.json", "state.json", "run.json"
    append = "; ".join(f"echo line >>{name}" for name in names)
    for attempt, script in enumerate([f"mkdir log checkpoints claims && {append}", append]):
        flags = ["--out", ".", *["--resume"] * attempt]
        result = cli("run", *flags, "--", "sh", "-c", script, env=THREADS, cwd=tmp_path)
        assert result.returncode == 0 and "damaged" not in result.stderr, result.stderr
        assert {(tmp_path / name).read_text().count("line\n") for name in names} == {attempt + 1}
    run = ss.open_run(tmp_path)
    assert run.finished and len(run.events("end")) == 2


@pytest.mark.slow
def test_a_full_disk_is_named_a_few_times_and_the_run_is_left_to_be_finished(tmp_path):
    (tmp_path / "run").mkdir()
    script = f"""
        mount -t tmpfs -o size=1m tmpfs run
        smdebug-stream run --out run -- sh -c 'cat /dev/zero >run/full; "$@"' - "$@" 2>log
        echo status $?
        rm run/full
        $(sed -n 's/.*from its spools: //p' log) && cp -r run {tmp_path}/copy
    """
    in_namespaces = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, "-"]
    home = {"SMDEBUG_STREAM_HOME": str(tmp_path / "home")}
    with started([*in_namespaces, *torchrun("ddp.py", world=1)], home, cwd=tmp_path) as process:
        assert process.wait(200) == 0 and "status 0" in process.log(), process.log()
    said = [line for line in (tmp_path / "log").read_text().splitlines() if "cat:" not in line]
    assert 1 <= sum("No space left" in line for line in said) <= 2
    assert_stored_once(ss.open_run(tmp_path / "copy"), 1, 30)


def test_a_rank_that_begins_after_its_peer_has_ended_does_not_stall_the_runs_end(tmp_path):
    script = """
import os, time, torch
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
open(f"began{os.environ['RANK']}", "w")
while not os.path.exists("ended0" if os.environ["RANK"] == "1" else "began1"):
    time.sleep(0.05)
model(torch.randn(2)).sum().backward()
optimizer.step()
"""
    both = f'cd {tmp_path}; export WORLD_SIZE=2; (RANK=0 "$@"; touch ended0) & RANK=1 "$@"'
    run_job(tmp_path / "run", ["sh", "-c", both, "-", sys.executable, "-c", script])
    run = ss.open_run(tmp_path / "run")
    assert run.finished
    assert_stored_once(run, 2, 1)


@pytest.mark.slow
def test_a_frozen_ray_is_done_without_at_the_end(bus):
    running = bus(threads=False)
    rank = FakeRank(dataclasses.replace(running.link, address=f"127.0.0.1:{free_port()}"), 0, 1)
    for process in psutil.Process().children(recursive=True):
        if "ray" in process.name() or "gcs" in process.name():
            process.suspend()
    rank.step(0)
    rank.close(timeout=0.2)
    for path in Path(running.link.spool).glob("*.spool"):
        path.rename(Path(running.host.link.spool, path.name))
    assert running.host.finish(timeout=JOB_FINISH_SECONDS)
    assert_stored_once(ss.open_run(running.out), 1, 1)
