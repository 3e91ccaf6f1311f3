"""`run --retries`, the verdict's notifications, and the command of the Kubernetes example."""

import contextlib
import json
import os
import signal
import subprocess
import sys

import pytest
import yaml
from support import ROOT, THREADS, cli, free_port, python, run_job, started, wait_until

import smdebug_stream as ss

TOKEN = THREADS | {"SMDEBUG_STREAM_TOKEN": "a secret of this job"}


def job(folder, *endings):
    return python("relaunched.py", folder, *endings)


def patched(**constants):
    """The words for `smdebug-stream`, with other values for constants of the package."""
    lines = [f"import smdebug_stream.{name.rpartition('.')[0]}" for name in constants]
    lines += [f"smdebug_stream.{name} = {value}" for name, value in constants.items()]
    lines += ["import sys, smdebug_stream.cli", "sys.exit(smdebug_stream.cli.main())"]
    return [sys.executable, "-c", "\n".join(lines)]


def watched(folder, *endings, retries=2, pause=1, flags=()):
    program = patched(**{"bus.control.retry_round.PAUSE_TICKS": pause})
    flags = ["--out", folder / "run", "--retries", retries, *flags]
    return [*program, "run", *flags, "--", *job(folder, *endings)]


def launches(folder, rank=0):
    return (folder / f"launches-{rank}").read_text().splitlines()


def statuses(folder):
    return [(end.attempt, end.data["status"]) for end in ss.open_run(folder / "run").events("job")]


def webhook(folder, server):
    (folder / "a.toml").write_text(f'actions = [{{ type = "webhook", url = "{server.url}" }}]')
    return folder / "a.toml"


def verdicts(server):
    alerts = (body["alert"] for _, body in server.seen if body["alert"]["rule"] == "triage")
    return [(each["attempt"], each["evidence"]["cause"]) for each in alerts]


def test_each_launch_is_an_attempt_and_each_failure_is_posted_once(tmp_path, server):
    variables = THREADS | {"SMDEBUG_STREAM_CONFIG": str(webhook(tmp_path, server))}
    command = watched(tmp_path, "absent", "storage", "finish", retries=5)
    with started(["nohup", *command], variables, stdin=subprocess.DEVNULL) as task:
        assert task.wait(200) == 0, task.log()
        log = task.log()
    assert [line.split()[1] for line in launches(tmp_path)] == ["SIG_IGN"] * 3
    assert statuses(tmp_path) == [(0, -signal.SIGKILL), (1, 3), (2, 0)]
    assert {step.attempt for step in ss.open_run(tmp_path / "run").steps()} == {1, 2}
    assert "part-7.tar" in log.partition("retry 1 of 5")[2].partition("retry 2 of 5")[0]
    assert "retry 3" not in log and "no retry" not in log
    assert verdicts(server) == [(0, "killed"), (1, "storage")]


@pytest.mark.parametrize(
    ("endings", "why"), [(["script"], "triage says fix"), (["storage"] * 2, "1 is used up")]
)
def test_run_exits_as_the_last_launch_did(tmp_path, server, endings, why):
    flags = "--retries", 1, "--config", webhook(tmp_path, server)
    result = run_job(tmp_path / "run", job(tmp_path, *endings), *flags, status=3)
    assert len(launches(tmp_path)) == len(endings) and why in result.stderr
    assert verdicts(server) == list(enumerate(endings))


def test_a_hang_that_was_stopped_is_retried_and_so_is_the_next(tmp_path):
    command = watched(tmp_path, "hang", "hang", "finish", flags=["--stop-on", "hang"])
    with started(command, THREADS) as task:
        assert task.wait(200) == 0, task.log()
    assert statuses(tmp_path) == [(0, -signal.SIGTERM), (1, -signal.SIGTERM), (2, 0)]
    assert [stop.attempt for stop in ss.open_run(tmp_path / "run").events("stop")] == [0, 1]


def test_a_job_whose_run_was_told_to_end_is_not_started_again(tmp_path):
    with started(watched(tmp_path, "wait"), THREADS) as task:
        wait_until((tmp_path / "trained-0-0").exists)
        task.terminate()
        assert task.wait(200) == 128 + signal.SIGTERM
        assert "got SIGTERM" in task.log() and len(launches(tmp_path)) == 1
    assert cli("triage", tmp_path / "run").returncode == 75


def test_a_signal_during_the_pause_cancels_the_retry(tmp_path):
    with started(watched(tmp_path, "storage", pause=1000), THREADS) as task:
        wait_until(lambda: "retry 1 of 2" in task.log())
        task.terminate()
        assert task.wait(200) == 3
        assert "got SIGTERM" in task.log() and len(launches(tmp_path)) == 1
    assert ss.open_run(tmp_path / "run").finished


def test_no_launch_begins_while_a_rank_of_the_last_is_alive(tmp_path):
    program = patched(**{"launcher.retries.LEFTOVER_SECONDS": 0})
    script = '"$@" & echo $! > pid; until [ -e trained-0-0 ]; do sleep 0.1; done; kill -9 $$'
    command = ["run", "--out", "run", "--retries", 1, "--", "sh", "-c", script, "sh"]
    with started([*program, *command, *job(tmp_path, "wait")], THREADS, cwd=tmp_path) as task:
        wait_until(lambda: "no retry" in task.log() or task.poll() is not None)
        os.kill(int((tmp_path / "pid").read_text()), signal.SIGKILL)
        assert task.wait(200) == 128 + signal.SIGKILL
        assert "no retry: the command has left rank 0" in task.log()
    assert len(launches(tmp_path)) == 1


def test_without_a_bus_there_is_no_retry(tmp_path):
    program = patched(
        **{f"launcher.{module}.JOB_FINISH_SECONDS": 0 for module in ("retries", "task")}
    )
    flags = ["--bus", f"127.0.0.1:{free_port()}", "--retries", 1]
    with started([*program, "run", *flags, "--", *job(tmp_path, "absent")], TOKEN) as task:
        assert task.wait(200) == 128 + signal.SIGKILL
        assert "no retry: the bus does not answer" in task.log()


@pytest.mark.parametrize(
    ("leader", "status"), [("finish", 0), pytest.param("wait", -15, marks=pytest.mark.slow)]
)
def test_tasks_start_again_together_when_a_follower_fails(tmp_path, leader, status):
    command = watched(tmp_path, f"{leader},storage", "finish")
    place = THREADS | {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}
    place["MASTER_PORT"] = str(free_port())
    with contextlib.ExitStack() as stack:
        tasks = [stack.enter_context(started(command, place | {"RANK": "0"}))]
        wait_until((tmp_path / "launches-0").exists)
        tasks.append(stack.enter_context(started(command, place | {"RANK": "1"})))
        assert [task.wait(200) for task in tasks] == [0, 0], [task.log() for task in tasks]
        assert all("retry 1 of 2" in task.log() for task in tasks)
    assert sorted(statuses(tmp_path)) == [(0, status), (0, 3), (1, 0), (1, 0)]


def test_serve_retries_a_job_and_posts_each_verdict(tmp_path, server):
    address = f"127.0.0.1:{free_port()}"
    flags = ["--out", tmp_path / "run", "--listen", address, "--config", webhook(tmp_path, server)]
    command = "--", *job(tmp_path, "storage", "script", "absent")
    with started(["smdebug-stream", "serve", *flags], TOKEN) as bus:
        wait_until(lambda: "serving" in bus.log())
        first = cli("run", "--bus", address, "--retries", 2, *command, env=TOKEN)
        assert first.returncode == 3 and "triage says fix" in first.stderr, first.stderr
        assert "KeyError" in first.stderr.partition("no retry")[2]
        cli("run", "--bus", address, *command, env=TOKEN)
        wait_until(lambda: len(verdicts(server)) == 3)
        bus.terminate()
        assert bus.wait(200) == 0, bus.log()
    assert verdicts(server) == [(0, "storage"), (1, "script"), (2, "killed")]


def test_a_command_that_cannot_start_is_a_failed_launch(tmp_path):
    script = tmp_path / "train.sh"
    script.write_text("#!/no/such/shell\n")
    script.chmod(0o755)
    run_job(tmp_path / "run", [script], "--retries", 1, status=126)
    verdict = json.loads(cli("triage", tmp_path / "run", "--json").stdout)
    assert (verdict["cause"], verdict["action"]) == ("launch", "fix")
    assert "train.sh" in verdict["message"]


@pytest.mark.parametrize("value", ["-1", "1.5", "many", "", "9" * 5000])
def test_a_bad_number_of_retries_is_refused(tmp_path, value):
    result = cli("run", f"--retries={value}", "--", "true", cwd=tmp_path)
    assert result.returncode == 2 and "--retries: give a number from 0 to" in result.stderr


def test_the_kubernetes_example_exits_as_its_policy_expects(tmp_path):
    spec = yaml.safe_load((ROOT / "examples" / "kubernetes_job.yaml").read_text())["spec"]
    pod = spec["template"]["spec"]
    [container] = pod["containers"]
    fails = spec["podFailurePolicy"]["rules"][-1]["onExitCodes"]
    assert pod["restartPolicy"] == "Never" and fails["containerName"] == container["name"]
    assert not any("$(" in word or "$$" in word for word in container["command"])  # the kubelet's

    endings = ["wait", "ecc", "script", "finish"]
    command = [*container["command"], *job(tmp_path, *endings)]
    exits = []
    for ending in endings:
        with started(command, THREADS | {"RUN": str(tmp_path / "run")}) as shell:
            if ending == "wait":
                wait_until((tmp_path / "trained-0-0").exists)
                shell.terminate()
            exits.append(shell.wait(200))
            assert ending != "ecc" or "ECC" in shell.log()[-2048:]  # the termination message
    assert exits == [75, 76, 1, 0]
    assert [status in fails["values"] for status in exits] == [False, True, True, False]
    assert [attempt for attempt, _ in statuses(tmp_path)] == [0, 1, 2, 3]
