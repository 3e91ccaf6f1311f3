"""A job can't tell that it is watched, and the monitor says so where it can't watch."""

import subprocess
import sys

import pytest
from support import ROOT, THREADS, alarms, assert_stored_once, python, run_job, started

import smdebug_stream as ss


@pytest.fixture(scope="module")
def habits(tmp_path_factory):
    """The job's own assertions cover pickling, `inspect` and a strict export."""
    out = tmp_path_factory.mktemp("habits") / "run"
    return run_job(out, python("habits.py")), ss.open_run(out)


def test_no_helper_takes_the_ranks_place(habits):
    _, run = habits
    assert_stored_once(run, world=1, steps=12)
    assert [step.mode for step in run.steps(None)] == ["train"] * 12
    assert len(run.events("join")) == 1
    assert alarms(run) == []


def test_a_model_that_was_frozen_before_the_monitor_attached_keeps_its_names(habits):
    _, run = habits
    wanted = {"weights/body.weight", "gradients/head.bias", "outputs/body"}
    assert all(wanted <= set(step.names) for step in run.steps())


def test_todays_libraries_have_all_that_is_wrapped(habits):
    result, _ = habits
    assert "no fault found" in result.stderr
    assert "not seen" not in result.stderr


def test_a_job_with_no_hook_never_imports_compat(habits):
    result, _ = habits
    assert "compat: []" in result.stdout


@pytest.fixture(scope="module", params=["plain", "freeze"])
def late_hook(request, tmp_path_factory):
    out = tmp_path_factory.mktemp("late") / "run"
    with started(python("late_hook.py", out, request.param), THREADS) as process:
        assert process.wait(120) == 3, process.log()
        return process.log(), ss.open_run(out)


def test_each_missing_target_is_named_in_the_summary(late_hook):
    log, _ = late_hook
    export, join = [line for line in log.splitlines() if "not seen" in line]
    assert "torch.export._trace._export_to_torch_ir, so torch.export.export" in export
    assert "DistributedDataParallel._match_all_reduce_for_bwd_pass, so under DDP.join" in join


def test_a_hook_finds_the_model_and_the_optimizer_that_were_made_before_it(late_hook):
    _, run = late_hook
    wanted = {"weights/0.weight", "local_gradients/2.bias", "outputs/1"}
    assert [wanted <= set(step.names) for step in run.steps()] == [True] * 3


def test_an_exit_status_is_traced_to_the_exception_that_was_caught(late_hook):
    _, run = late_hook
    [alert] = alarms(run)
    assert alert.rule == "rank_lost"
    assert "KeyError: 'a bad sample'" in alert.message


def test_a_process_that_does_not_train_imports_next_to_nothing():
    script = """
import atexit, collections.abc, faulthandler, fcntl, functools, importlib, sys, typing
before = set(sys.modules)
from smdebug_stream.autoattach import attach as install
install()
print(*sorted(set(sys.modules) - before - {"__future__"}))
"""
    output = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True)
    assert output.split() == [
        "smdebug_stream",
        "smdebug_stream.autoattach",
        "smdebug_stream.rank",
        "smdebug_stream.rank.crash",
        "smdebug_stream.rank.crash.exit_hooks",
        "smdebug_stream.rank.crash.process_file",
        "smdebug_stream.rank.environment",
        "smdebug_stream.rank.lifecycle",
        "smdebug_stream.rank.lifecycle.roles",
        "smdebug_stream.rank.lifecycle.startup",
        "smdebug_stream.rank.patching",
        "smdebug_stream.rank.patching.after_import",
        "smdebug_stream.rank.patching.builtin_proxy",
        "smdebug_stream.rank.patching.table",
    ]
