"""What `triage` says of real processes that a scheduler warns, or kills together with `run`."""

import json
import os
import signal

import pytest
from support import THREADS, cli, python, run_job, started, wait_until


@pytest.mark.parametrize(("ending", "status"), [("leaves", 75), ("carries_on", 0)])
def test_a_job_that_exits_with_0_after_a_warning(tmp_path, ending, status):
    out = tmp_path / "run"
    summary = run_job(out, python("warned.py", ending, out)).stderr
    answer = cli("triage", out)
    assert answer.returncode == status, answer.stdout
    assert ("ended by SIGUSR1" in answer.stdout) == (ending == "leaves")
    if status:
        assert summary.split()[-len(answer.stdout.split()) :] == answer.stdout.split()


def test_a_job_is_running_until_it_is_killed_with_its_monitor(tmp_path):
    out = tmp_path / "run"
    command = ["smdebug-stream", "run", "--out", out, "--", *python("warned.py", "killed", out)]
    with started(command, env=THREADS) as process:
        wait_until(lambda: "\nstored\n" in process.log(), 120)
        answer = cli("triage", out)
        assert answer.returncode == 2 and "still running" in answer.stderr
        os.killpg(process.pid, signal.SIGKILL)
    answer = cli("triage", out, "--json")
    found = json.loads(answer.stdout)
    assert (answer.returncode, found["cause"], found["step"]) == (75, "killed", 20)
