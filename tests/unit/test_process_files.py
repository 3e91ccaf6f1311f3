"""What the agent makes of a process file, and of the kernel's and the launchers' exit statuses."""

import os
import signal
import subprocess
import sys
import threading

import pytest
from support import wait_until

from smdebug_stream.launcher.crashes import watcher
from smdebug_stream.launcher.crashes.evidence import ProcessRecord
from smdebug_stream.launcher.crashes.exit_status import ExitStatus
from smdebug_stream.protocol.link import NOWHERE, Link
from smdebug_stream.rank.crash import exit_hooks

STARTED = {"pid": 7, "parent": 0, "host": "a", "thread": 0xA0, "rank": 1, "place": {}, "ended": 9.0}
FAILED = {"failure": {"error": "SystemExit: 2"}, "failed_at": 5.0, "exits_with": 2}
DUMP = """Fatal Python error: Bus error

Current thread 0x00000000000000b0 (most recent call first):
  File "/usr/lib/python3.11/mmap_reader.py", line 8 in read
  File "/usr/lib/python3.11/threading.py", line 982 in run

Thread 0x00000000000000a0 (most recent call first):
  File "/home/jos\\xe9/train.py", line 40 in main
  File "/home/jos\\xe9/train.py", line 50 in <module>

Extension modules: numpy._core._multiarray_umath (total: 1)
"""


def content(*updates, dump=""):
    return "".join([*(f"\n{update!a}\n" for update in (STARTED, *updates)), dump]).encode()


def record(*updates, dump=""):
    return ProcessRecord.parse(content(*updates, dump=dump))


def test_a_crash_in_a_librarys_thread_has_that_stack_and_the_training_threads_line():
    death = record(dump=DUMP).death()
    assert death["signal"] == "SIGBUS" and "native_thread" not in death
    assert death["stack"][-1] == "/usr/lib/python3.11/mmap_reader.py:8 in read"
    assert death["line"] == "/home/josé/train.py:40 in main"


def test_a_file_that_was_cut_short_anywhere_is_read():
    whole = content(FAILED, dump=DUMP)
    for end in range(len(content()), len(whole)):
        assert ProcessRecord.parse(whole[:end]).death()["pid"] == 7


@pytest.mark.parametrize(("status", "expected"), [(-9, True), (None, True), (-15, None)])
def test_an_oom_kill_is_not_laid_on_a_process_that_another_signal_ended(status, expected):
    death = record({"status": status, "host_errors": {"oom_killed": True}}).death()
    assert death.get("oom_killed") is expected


@pytest.mark.parametrize(
    ("status", "expected"),
    [(2, (5.0, "exception")), (None, (5.0, "exception")), (-9, (9.0, "vanished")), (0, None)],
)
def test_a_call_of_exit_counts_unless_the_process_ended_otherwise(status, expected):
    crash = record(FAILED, {"status": status}).crash(is_helper=False)
    assert (crash and (crash[0], crash[1]["how"])) == expected


def test_a_helper_that_is_killed_is_no_crash():
    assert record({"status": -9}).crash(is_helper=True) is None
    assert record({"status": -9}).crash(is_helper=False)


def test_a_launchers_process_that_exits_as_its_worker_did_is_a_helper():
    relay = {"error": "SystemExit: 137", "stack": ["/site-packages/horovod/shell.py:9 in run"]}
    for failure, expected in ((relay, True), (relay | {"line": "train.py:3 in main"}, None)):
        _, crash = record(FAILED, {"failure": failure}).crash(is_helper=False)
        assert crash.get("helper") is expected


def test_crashes_wait_for_the_bus_keep_their_time_and_are_bounded(tmp_path, monkeypatch):
    is_up, stop, sent = threading.Event(), threading.Event(), []
    monkeypatch.setattr(watcher, "MAX_CRASHES", 3)
    monkeypatch.setattr(watcher, "ask", lambda _, event: is_up.is_set() and not sent.append(event))
    for number in range(5):
        (tmp_path / f"{number + 1}-0.process").write_bytes(content(FAILED))
    crashes = watcher.CrashWatcher(Link(address=NOWHERE, token="", spool=str(tmp_path)), stop)
    try:
        wait_until(lambda: len(crashes.unreported()) == 3)
        is_up.set()
        wait_until(lambda: not crashes.unreported())
    finally:
        stop.set()
    assert [(event.kind, event.rank) for event in sent] == [("crash", 1)] * 3
    assert all(event.ago > 1e9 for event in sent)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_the_kernel_gives_the_status_of_a_process():
    with subprocess.Popen(["sleep", "100"]) as process:
        status = ExitStatus(process.pid)
        while_alive = status.read()
        process.kill()
        os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
        assert (while_alive, status.read()) == (None, -signal.SIGKILL)
    keeps_it = [int(part) for part in os.uname().release.split("-")[0].split(".")[:2]] >= [6, 15]
    assert status.read() == -signal.SIGKILL or not keeps_it
    status.close()


def test_the_launchers_errors_name_their_workers():
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError, ProcessFailure
    from torch.multiprocessing import ProcessExitedException

    killed, ended = ProcessFailure(1, 71, -9, ""), ProcessFailure(0, 70, -15, "")
    assert exit_hooks._children(ChildFailedError("train.py", {5: killed, 4: ended})) == [
        {"rank": 5, "pid": 71, "status": -9},
        {"rank": 4, "pid": 70, "status": -15},
    ]
    spawned = ProcessExitedException("process 1 terminated", 1, 71, -11, "SIGSEGV")
    assert exit_hooks._children(spawned) == [{"pid": 71, "status": -11}]
    horovods = RuntimeError("The first process to do so was:\nProcess name: 1\nExit code: 137\n")
    assert exit_hooks._children(horovods) == [{"rank": 1, "status": 137}]


def test_a_helper_that_is_found_after_its_parents_end_is_still_a_helper(tmp_path, monkeypatch):
    sent = []
    monkeypatch.setattr(watcher, "ask", lambda _, report: sent.append(report.data) or True)
    link = Link(address=NOWHERE, token="", spool=str(tmp_path))
    crashes = watcher.CrashWatcher(link, threading.Event())
    parent, child = 2**22 + 1, 2**22 + 2  # above any real pid
    for state in {"pid": parent, "status": 0}, {"pid": child, "parent": parent, **FAILED}:
        path = tmp_path / f"{state['pid']}-a.process"
        path.write_bytes(content(state | {"is_worker": False}))
        crashes.poll()
        wait_until(lambda path=path: not path.exists())
    assert [each.get("helper") for each in sent] == [True]
