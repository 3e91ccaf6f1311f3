"""`smdebug-stream run` with real ranks and real Ray."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
from support import (
    JOBS,
    THREADS,
    accounts,
    alarms,
    alive,
    assert_statistics,
    cli,
    free_port,
    python,
    run_job,
    started,
    torchrun,
    wait_until,
)

import smdebug_stream as ss
from smdebug_stream.protocol.link import link_path
from smdebug_stream.pytorch import Hook


def assert_whole(out):
    assert ss.open_run(out).finished and not list(Path(out).glob("*/log/*"))


def summary_line(printed, label):
    """What follows the label, or nothing if the summary has no such line."""
    return printed.partition(f"\n  {label}: ")[2].partition("\n")[0]


def assert_the_bus_is_ray_on_loopback(processes):
    def is_ray(process):
        return process.name().startswith(("ray", "gcs")) or "ray" in " ".join(
            process.cmdline()[1:3]
        )

    bus = list(filter(is_ray, processes))
    actors = {process.cmdline()[0].partition(".")[0] for process in bus}
    assert {"ray::MergeActor", "ray::WriterActor", "ray::OperatorActor"} <= actors
    connections = [each for process in bus for each in process.net_connections("inet")]
    ends = [end for each in connections for end in (each.laddr, each.raddr) if end]
    assert {end.ip.removeprefix("::ffff:") for end in ends} == {"127.0.0.1"}


def assert_statistics_are_the_ranks_own(run, folder):
    for rank, account in enumerate(accounts(folder)):
        for step, values in account["values"].items():
            rows = run.table("stats", steps=int(step)).to_pylist()
            stored = {row["tensor"]: row for row in rows if row["rank"] == rank}
            for name, value in values.items():
                assert_statistics(stored[name], value, f"rank {rank} step {step} {name}")


def test_the_main_job(tmp_path):
    """The alert for step 20 arrives while the job waits to begin step 21."""
    out = tmp_path / "run"
    go = tmp_path / "go"
    home = tmp_path / "home"
    job = torchrun("ddp.py", "--fault", "nan", 1, 20, "--wait", 21, go, "--dump", tmp_path)
    (config := tmp_path / "monitor.toml").write_text("capture.keep_batches = true")
    command = ["smdebug-stream", "run", "--out", out, "--config", config, "--", *job]
    with started(command, env={"HOME": str(home)}) as process:
        feed = ss.subscribe(out, start=0, timeout=120)
        items = []
        while not (items and isinstance(items[-1], ss.Alert)):
            items.append(next(feed))
        *steps, alert = items
        assert (alert.step, alert.ranks, alert.tensor, steps[-1].step) == (20, (1,), "inputs/0", 20)

        family = psutil.Process(process.pid).children(recursive=True)
        assert_the_bus_is_ray_on_loopback(family)
        assert link_path(out).stat().st_mode & 0o777 == 0o600
        token = json.loads(link_path(out).read_text())["token"]
        assert not any(token in " ".join(member.cmdline()) for member in family)

        go.touch()
        assert [item.step for item in feed] == list(range(21, 30))
        assert process.wait(120) == 0
        assert "non-finite values began on rank 1, step 20, in inputs/0 (input)" in process.log()
        assert "1 incident in 30 steps on 2 ranks" in process.log() and token not in process.log()
        assert "GPU" not in summary_line(process.log(), "nothing to check")
    assert not list(filter(alive, family)) and not home.exists()
    assert_whole(out)

    run = ss.open_run(out)
    assert not any(account["ray"] for account in accounts(tmp_path))
    assert_statistics_are_the_ranks_own(run, tmp_path)
    assert np.isnan(run.evidence(alert)[1]["inputs/0"][0, 0])
    assert cli("replay", out, "--json").stdout == cli("alerts", out, "--json").stdout != ""


def test_a_healthy_job_on_one_rank_is_told_only_of_what_it_could_change(tmp_path):
    job = torchrun("ddp.py", "--steps", 60, world=1)
    printed = run_job(tmp_path / "run", job, "--verbose").stderr
    assert "no fault found in 60 steps on 1 rank" in printed
    lacked_material = (
        "dead_relu (no ReLU layers seen), instability (no logits or Adam seen), "
        "memory_growth (too few steps), repeated_data (no shuffled loader seen)"
    )
    assert summary_line(printed, "nothing to check") == lacked_material
    for rule in ("batch_size", "load_balancing", "straggler", "replica_divergence"):
        assert rule in summary_line(printed, "does not apply")
        assert rule not in summary_line(printed, "passed")


def test_ctrl_c_leaves_no_process_whole_files_and_no_alarm(tmp_path):
    out = tmp_path / "run"
    job = torchrun("ddp.py", "--steps", 10**6, "--pause", 0.02)
    with started(["smdebug-stream", "run", "--out", out, "--", *job]) as process:
        next(ss.subscribe(out, timeout=120))
        family = psutil.Process(process.pid).children(recursive=True)
        os.killpg(process.pid, signal.SIGINT)
        assert process.wait(120) != 0
    assert not list(filter(alive, family)) and alarms(out) == []
    assert_whole(out)


def test_a_crash_is_blamed_on_its_rank_and_the_restart_is_a_new_attempt(tmp_path):
    faulty = ["--fault", "kill", 1, 15, "--pause", 0.01]
    job = torchrun("ddp.py", *faulty, options=["--max-restarts", "1"])
    run_job(tmp_path / "run", job, ray=True)
    [alert] = alarms(tmp_path / "run")
    assert (alert.rule, alert.ranks, alert.step, alert.attempt) == ("rank_lost", (1,), 15, 0)
    whole = [step for step in ss.open_run(tmp_path / "run").steps() if not step.missing]
    steps = [(step.attempt, step.step) for step in whole]
    assert steps == [(0, step) for step in range(15)] + [(1, step) for step in range(30)]


def test_an_exception_under_spawn_with_an_explicit_hook_too(tmp_path):
    job = python("ddp.py", "--spawn", 2, "--fault", "raise", 0, 9, "--hook", tmp_path / "unused")
    run_job(tmp_path / "run", job, env={"MASTER_PORT": str(free_port())}, status=1)
    [alert] = alarms(tmp_path / "run")
    assert (alert.rule, alert.ranks, alert.step) == ("rank_lost", (0,), 9)
    assert "a bad sample" in alert.message
    run = ss.open_run(tmp_path / "run")
    rows = run.table("stats", ["count"], tensors=["inputs/0", "scalars/lr"], steps=range(8))
    assert sorted(rows["count"].to_pylist()) == [1] * 16 + [256] * 16
    assert not (tmp_path / "unused").exists()
    assert_whole(tmp_path / "run")


def test_an_explicit_hook_starts_its_own_bus_and_changes_no_number(tmp_path):
    out = tmp_path / "run"
    digests = []
    for watched in (False, True):
        job = torchrun("ddp.py", "--hook", out, "--dump", tmp_path)
        with started(job, env={"SMDEBUG_STREAM_DISABLE": "0" if watched else "1"}) as process:
            assert process.wait(200) == 0, process.log()
            assert out.exists() == watched
            assert ("no fault found in 30 steps on 2 ranks" in process.log()) == watched
            assert not summary_line(process.log(), "does not apply")
        digests += [account["digest"] for account in accounts(tmp_path)]
    assert len(set(digests)) == 1
    assert_whole(out)
    assert [step["scalars/lr"].count.tolist() for step in ss.open_run(out).steps()] == [[1, 1]] * 30

    def bus_has_ended():
        commands = (each.info["cmdline"] or () for each in psutil.process_iter(["cmdline"]))
        return not any(str(out) in command for command in commands)

    wait_until(bus_has_ended, 5)
    with pytest.raises(ss.Error, match="already holds a run.*resume=True"):
        Hook(out)


def test_all_ranks_stop_at_one_step_and_the_differing_tensor_is_saved(tmp_path):
    faults = ["--fault", "flip", 2, 5, "--fault", "nan", 0, 150]
    endless = ["--steps", 10**6, "--pause", 0.01]
    job = torchrun("ddp.py", *endless, *faults, "--dump", tmp_path, world=3)
    result = run_job(tmp_path / "run", job, "--stop-on", "non_finite", status=86)
    [(step, finite)] = {(each["stopped"], each["finite"]) for each in accounts(tmp_path, 3)}
    run = ss.open_run(tmp_path / "run")
    assert not finite and step >= 150 and list(run.steps())[-1].step == step
    assert f"stopped after step {step}" in result.stderr
    flip, nan = alarms(run)
    assert (flip.ranks, flip.tensor, nan.ranks) == ((2,), "weights/head.weight", (0,))
    sides = [saved["weights/head.weight"] for saved in run.evidence(flip).values()]
    assert np.argwhere(sides[0] != sides[1]).tolist() == [[1, 2]]


def test_a_hang_is_blamed_with_stacks_and_stopped_by_signal(tmp_path):
    (tmp_path / "c.toml").write_text("[rules.hang]\nmin_seconds = 7")
    job = torchrun("ddp.py", "--steps", 99, "--fault", "slow", 0, 0, "--fault", "hang", 1, 40)
    flags = ["--config", tmp_path / "c.toml", "--stop-on", "critical"]
    run_job(tmp_path / "run", job, *flags, status=86)
    found = {alert.rule: alert for alert in alarms(tmp_path / "run")}
    blame = {rule: (alert.ranks, alert.phase) for rule, alert in found.items()}
    assert blame == {"straggler": ((0,), "input"), "hang": ((1,), "input")}
    hang = found["hang"]
    assert hang.step == 40 and "ddp.py" in hang.message and len(hang.evidence["stacks"]) == 2


def test_fsdp_shards_merge_into_the_whole_tensor(tmp_path):
    run_job(tmp_path / "run", torchrun("sharded.py", "fsdp", tmp_path / "whole.json"))
    [step] = ss.open_run(tmp_path / "run").steps(steps=2)
    assert step["weights/0.weight"].count.tolist() == [16, 12]
    assert step["weights/3.bias"].count.tolist() == [1, 0]
    for name, value in json.loads((tmp_path / "whole.json").read_text()).items():
        assert_statistics(step.stats.across_ranks()[name], value, name)
    [alert] = alarms(tmp_path / "run")
    assert (alert.rule, alert.ranks, alert.phase) == ("straggler", (1,), "input")


def test_ddp_join_with_batch_norm_and_forked_loaders_is_quiet(tmp_path):
    run_job(tmp_path / "run", torchrun("sharded.py", "join"))
    steps = list(ss.open_run(tmp_path / "run").steps())
    epoch = [[True, True]] * 10 + [[False, True]] * 25
    assert [step["inputs/0"].present.tolist() for step in steps] == epoch * 2
    assert alarms(tmp_path / "run") == []


def test_an_unchanged_lightning_script(tmp_path):
    run_job(tmp_path / "run", python("lightning_job.py"))
    run = ss.open_run(tmp_path / "run")
    steps = list(run.steps())
    assert len(steps) == 60 and alarms(run) == []
    for step in steps:
        assert np.isfinite(step.loss).sum() == 2 and "gradients/net.0.weight" in step
    evaluations = list(run.steps("eval"))
    assert evaluations and all(np.isfinite(step.loss).all() for step in evaluations)


COUNTS_SIGTERMS = """
import signal, time

got = []
signal.signal(signal.SIGTERM, lambda *_: got.append(1))
print("up", flush=True)
while not got:
    time.sleep(0.01)
time.sleep(1)
raise SystemExit(40 + len(got))
"""
TELLS_ITS_IMPORTS = """
import sys, sitecustomize

print(sitecustomize.MINE, {"torch", "numpy", "ray"} & set(sys.modules))
"""
BUILDS_THE_PARSER = """
import sys
from smdebug_stream.cli import _parser

_parser()
print("numpy" in sys.modules)
"""


class TestPlainCommands:
    def test_streams_and_status_pass_through_and_no_training_is_not_called_healthy(self, tmp_path):
        job = ["sh", "-c", "cat; exit 7"]
        result = cli("run", "--out", tmp_path / "run", "--", *job, input="text", env=THREADS)
        assert (result.stdout, result.returncode) == ("text", 7)
        assert "no training was seen" in result.stderr and "no fault" not in result.stderr

    def test_other_processes_are_untouched_and_their_sitecustomize_runs(self, tmp_path):
        (tmp_path / "sitecustomize.py").write_text("MINE = True")
        job = [sys.executable, "-c", TELLS_ITS_IMPORTS]
        result = run_job(tmp_path / "run", job, env={"PYTHONPATH": str(tmp_path)})
        assert result.stdout == "True set()\n"

    @pytest.mark.parametrize("to_group", [False, True])
    def test_a_signal_reaches_the_job_once(self, tmp_path, to_group):
        job = [sys.executable, "-c", COUNTS_SIGTERMS]
        command = ["smdebug-stream", "run", "--out", tmp_path / "run", "--", *job]
        with started(command, env=THREADS) as process:
            wait_until(lambda: "up\n" in process.log())
            send = os.killpg if to_group else os.kill
            send(process.pid, signal.SIGTERM)
            assert process.wait(60) == 41

    def test_death_by_signal_is_passed_on(self, tmp_path):
        result = run_job(tmp_path / "run", ["sh", "-c", "kill -9 $$"], status=137)
        assert "ended by signal 9" in result.stderr

    def test_the_switch_turns_it_all_off(self, tmp_path):
        result = run_job(tmp_path / "run", ["env"], env={"SMDEBUG_STREAM_DISABLE": "1"})
        assert "SMDEBUG_STREAM_LINK" not in result.stdout and not (tmp_path / "run").exists()

    @pytest.mark.parametrize(
        ("arguments", "complaint"),
        [
            (["run"], "give the command"),
            (["run", "--", str(JOBS / "ddp.py")], "did you mean: python"),
            (["run", "--out", "/dev/null/run", "--", "true"], "can't write a run"),
            (["run", "--stop-on", "nonfinit", "--", "true"], "did you mean 'non_finite'"),
            (["alerts", "nowhere"], "is not a run"),
        ],
    )
    def test_mistakes_get_one_clear_line(self, tmp_path, arguments, complaint):
        result = cli(*arguments, cwd=tmp_path)
        assert result.returncode == 2 and complaint in result.stderr
        assert len(result.stderr.splitlines()) == 1

    def test_help_imports_nothing_heavy(self):
        command = [sys.executable, "-c", BUILDS_THE_PARSER]
        assert subprocess.check_output(command, text=True) == "False\n"
