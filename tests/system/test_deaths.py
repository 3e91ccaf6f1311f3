"""Processes that die without a word, or before they are ranks, as the stored run shows them."""

import linecache
import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support import THREADS, alarms, cli, python, run_job, started, wait_until

import smdebug_stream as ss
from smdebug_stream.protocol.link import HOME, LINK, NOWHERE, TOKEN, Link, live_link
from smdebug_stream.views.triage import triage

RANKS = [
    "rank:segfault",
    "rank:abort_in_a_native_thread",
    "rank:own_faulthandler",
    "rank:forked_child_segfaults",
    "rank:terminated",
    "rank:raises_system_exit",
    "rank:missing_module",
]
OTHERS = [
    "bus_error",
    "killed",
    "terminated",
    "raises_system_exit",
    "missing_module",
    "own_excepthook",
    "bad_arguments",
    "exits_in_except",
    "survives",
    "helper_fails",
    "workers_fail",
    "huge_error",
]


def source(failure):
    file, _, number = failure["line"].rpartition(" in ")[0].rpartition(":")
    return linecache.getline(file, int(number))


def by_way(run, kind, ways):
    found = {way: [] for way in ways}
    for event in run.events(kind):
        if event.rank is not None:
            found[ways[event.rank]].append(event.data)
    return found


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    out = tmp_path_factory.mktemp("ranks") / "run"
    return run_job(out, python("dying.py", "launch", *RANKS)), ss.open_run(out)


@pytest.fixture(scope="module")
def exits(job):
    return {way: exit for way, [exit] in by_way(job[1], "exit", RANKS).items()}


def test_a_segfault_has_its_line_and_the_job_keeps_its_signal(job, exits):
    exit = exits["rank:segfault"]
    assert (exit["how"], exit["signal"]) == ("vanished", "SIGSEGV")
    assert "string_at(0)" in source(exit) and "ctypes" in exit["stack"][-1]
    assert "native_thread" not in exit and "oom_killed" not in exit
    assert "rank:segfault gave -11" in job[0].stdout


def test_an_abort_outside_python_has_the_training_threads_line(exits):
    exit = exits["rank:abort_in_a_native_thread"]
    assert (exit["signal"], exit["native_thread"]) == ("SIGABRT", True)
    assert "# the line" in source(exit)


def test_only_the_scripts_own_faulthandler_prints(job, exits):
    assert job[0].stderr.count("Fatal Python error") == 1
    assert "in own_faulthandler" in job[0].stderr
    assert exits["rank:own_faulthandler"]["signal"] == "SIGSEGV"


def test_a_forked_childs_crash_is_not_the_ranks(exits):
    exit = exits["rank:forked_child_segfaults"]
    assert exit["signal"] == "SIGKILL" and "stack" not in exit


def test_sigterm_is_told_from_sigkill(exits):
    assert exits["rank:terminated"]["signal"] == "SIGTERM"


def test_a_rank_has_a_crash_event_only_if_its_exit_event_says_finished(job, exits):
    crashes = {way: each for way, each in by_way(job[1], "crash", RANKS).items() if each}
    assert exits["rank:missing_module"]["how"] == "exception"
    assert list(crashes) == ["rank:raises_system_exit"]
    assert crashes["rank:raises_system_exit"][0]["status"] == 3


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("others")
    (folder / "typo.py").write_text("x = 1\ndef f(:\n")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder / "bare"], check=True)
    commands = [
        python("dying.py", "launch", *OTHERS),
        [folder / "bare" / "bin" / "python", folder / "typo.py"],
        [sys.executable, folder / "absent.py"],
        ["true"],
    ]
    script = "; ".join(shlex.join(map(str, command)) for command in commands)
    run_job(folder / "run", ["sh", "-c", script])
    return folder


@pytest.fixture(scope="module")
def crashes(folder):
    return by_way(ss.open_run(folder / "run"), "crash", OTHERS)


@pytest.mark.parametrize(
    ("way", "error", "status"),
    [
        ("missing_module", "ModuleNotFoundError: No module named 'flash_kernels'", 1),
        ("bad_arguments", "SystemExit: dying.py: error: unrecognized arguments: --epochs", 2),
        ("exits_in_except", "OSError: no such dataset", 4),
    ],
)
def test_an_error_has_its_text_line_and_status(crashes, way, error, status):
    [crash] = crashes[way]
    assert (crash["how"], crash["error"], crash["status"]) == ("exception", error, status)
    assert "# the line" in source(crash) and "helper" not in crash


def test_an_error_is_found_behind_the_scripts_own_hook(crashes):
    assert [crash["error"] for crash in crashes["own_excepthook"]] == ["KeyError: 'hidden'"]


def test_an_error_is_found_in_a_multiprocessing_target(crashes):
    errors = sorted(crash["error"] for crash in crashes["workers_fail"])
    assert errors == ["ValueError: fork", "ValueError: spawn"]


def test_a_silent_death_has_its_signal_or_status(crashes):
    [bus_error], [killed] = crashes["bus_error"], crashes["killed"]
    assert bus_error["signal"] == "SIGBUS" and "# the line" in source(bus_error)
    assert (killed["how"], killed["signal"]) == ("vanished", "SIGKILL")
    assert [crash["status"] for crash in crashes["raises_system_exit"]] == [3]


def test_what_is_survived_or_asked_for_is_no_crash(crashes):
    assert crashes["survives"] == crashes["terminated"] == []


def test_a_helper_is_marked(crashes):
    [crash] = crashes["helper_fails"]
    assert crash["helper"] and "optional_extra" in crash["error"]


def test_a_huge_error_is_shortened(crashes):
    assert crashes["huge_error"][0]["error"].startswith("RuntimeError: \N{SNOWMAN}")


def test_a_script_that_never_runs_even_in_a_python_without_our_packages(folder):
    events = sorted(ss.open_run(folder / "run").events("crash"), key=lambda event: event.time)
    typo, absent = [event.data for event in events if event.rank is None]
    assert typo["error"].startswith("SyntaxError") and "typo.py:2" in typo["line"]
    assert "can't open file" in absent["error"] and "absent.py" in absent["error"]


def test_they_are_no_ranks_and_raise_no_alert(folder):
    run = ss.open_run(folder / "run")
    assert run.events("join") == alarms(run) == []


def test_a_job_whose_helper_fails_ends_well_and_leaves_no_file(tmp_path):
    home = tmp_path / "home"
    run_job(tmp_path / "run", python("dying.py", "rank:helper_fails"), env={HOME: str(home)})
    run = ss.open_run(tmp_path / "run")
    assert [crash.data["helper"] for crash in run.events("crash")] == [True]
    assert (triage(run).cause, alarms(run)) == ("none", [])
    assert [file for file in home.rglob("*") if "spool" in file.relative_to(home).parts] == []


def test_a_segfault_under_an_explicit_hook(tmp_path):
    out = tmp_path / "run"
    with started(python("dying.py", "rank:segfault", out), THREADS) as script:
        assert script.wait(120) == -signal.SIGSEGV, script.log()
        wait_until(lambda: not live_link(out), 120)
    [exit] = ss.open_run(out).events("exit")
    assert exit.data["signal"] == "SIGSEGV" and "string_at(0)" in source(exit.data)


DIES_UNWATCHED = """
import dying
dying.train()
dying.segfault()
"""


def test_an_imported_spool_brings_its_segfault(tmp_path):
    spool, link = tmp_path / "spool", tmp_path / "link.json"
    Link(address=NOWHERE, token="", spool=str(spool), agent=True).save(link)
    script = subprocess.run(
        [sys.executable, "-c", DIES_UNWATCHED],
        env=os.environ | {LINK: str(link)},
        cwd=Path(python("dying.py")[1]).parent,
        timeout=120,
    )
    assert script.returncode == -signal.SIGSEGV
    result = cli("import", spool, "--out", tmp_path / "run", env=THREADS)
    [exit] = ss.open_run(tmp_path / "run").events("exit")
    assert exit.data["signal"] == "SIGSEGV", result.stderr
    assert "string_at(0)" in source(exit.data)


def test_a_crash_reaches_a_bus_that_another_process_serves(bus):
    running = bus()
    job = python("dying.py", "missing_module")
    result = cli("run", "--bus", running.link.address, "--", *job, env={TOKEN: running.link.token})
    assert result.returncode == 1, result.stderr
    crash, ended = sorted(running.finish().events("crash", "job"), key=lambda event: event.time)
    assert "flash_kernels" in crash.data["error"] and ended.kind == "job"
