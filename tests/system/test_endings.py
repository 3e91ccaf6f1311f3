"""How a rank's end is told: to the run, and by its exit status to a scheduler."""

import os
import subprocess
import tempfile

import pytest
from support import THREADS, alarms, python, run_job, started, stock_ray_settings, torchrun

import smdebug_stream as ss

ENOUGH = """
from smdebug_stream import Operator

class Enough(Operator):
    def on_step(self, step):
        yield self.alert(step, "that will do")
"""


def test_a_stopped_job_exits_with_86_once_every_rank_has_saved(tmp_path):
    (tmp_path / "enough.py").write_text(ENOUGH)
    config = tmp_path / "a.toml"
    config.write_text('rule_files = ["enough.py"]\nactions = [{ type = "stop", on = "enough" }]')
    variables = THREADS | {"SMDEBUG_STREAM_CONFIG": str(config)}
    with started(torchrun("stopped.py", tmp_path), variables) as job:
        assert job.wait(200) == 1, job.log()  # torchrun's, whichever status its ranks have
        assert "failed (exitcode: 86)" in job.log()
    assert [(tmp_path / f"{rank}.log").read_text() for rank in (0, 1)] == ["finally\nsaved\n"] * 2
    run = ss.open_run(tmp_path / "run")
    assert run.finished and [exit.data["how"] for exit in run.events("exit")] == ["stopped"] * 2


@pytest.mark.parametrize(
    ("way", "status"),
    [
        ("stopped in a fork", 86),
        ("stopped, os._exit", 86),
        ("stopped, own status", 3),
        ("stopped, can't save", 1),
        ("stopped, next trial", 0),
    ],
)
def test_the_status_after_a_stop(bus, way, status):
    link = bus().link
    variables = {"SMDEBUG_STREAM_BUS": link.address, "SMDEBUG_STREAM_TOKEN": link.token}
    result = subprocess.run(python("leaving.py", way), env=os.environ | variables, timeout=50)
    assert result.returncode == status


@pytest.mark.parametrize("name", ["SIGURG", "SIGWINCH"])
def test_leaving_on_a_schedulers_warning_is_no_lost_rank(tmp_path, name):
    command = ["smdebug-stream", "run", "--out", tmp_path / "run", "--"]
    with started([*command, *python("leaving.py", name)], THREADS) as job:
        assert job.wait(200) == 99, job.log()
    assert alarms(tmp_path / "run") == []


@pytest.mark.parametrize(
    ("status", "said"), [(0, []), (3, ["at step 3, rank 0 ended with SystemExit: 3"])]
)
def test_os_exit_says_goodbye(tmp_path, status, said):
    then_fails = ["sh", "-c", '"$@"; exit 7', "sh"]
    run_job(tmp_path / "run", [*then_fails, *python("leaving.py", f"os._exit({status})")], status=7)
    run = ss.open_run(tmp_path / "run")
    assert [alert.message.splitlines()[0] for alert in alarms(run)] == said
    assert [step.step for step in run.steps()] == [0, 1, 2]


def test_a_ray_actor_that_is_killed_has_finished_if_its_training_had(tmp_path):
    with tempfile.TemporaryDirectory(dir="/tmp") as short:  # a socket's path has 107 bytes
        job = python("ray_actors.py", short)
        run_job(tmp_path / "run", job, env=stock_ray_settings(tmp_path / "home"))
    exits = sorted(ss.open_run(tmp_path / "run").events("exit"), key=lambda exit: exit.rank)
    assert [exit.data.get("error", exit.data["how"]) for exit in exits] == [
        "finished",
        "KeyError: 'label'",
        "vanished",
        "finished",
        "vanished",
    ]
