"""The bus's processes and files: private, whatever starts them, and accounted for if they fail."""

import os
import re
import resource
import signal
import stat
import sys
from pathlib import Path

import psutil
from support import alive, assert_stored_once, cli, python, started, wait_until

import smdebug_stream as ss
from smdebug_stream.bus.runtime import supervisor

LARGEST_FILE = 1_400_000_000
"""Above Ray's object store. A Ray that zips its own folder would fill the disk."""
USERS_SETTINGS = {
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "1",
    "RAY_RUNTIME_ENV_HOOK": "no_such.hook",
    "RAY_ADDRESS": "127.0.0.1:9",
    "RAY_NAMESPACE": "the job's",
}
SURROUNDINGS = """
import os, sys
import smdebug_stream as ss

class Surroundings(ss.Operator):
    def on_step(self, step):
        if step.step == 0:
            yield self.alert(step, "seen", severity="info", evidence={"path": sys.path})
"""
CRASH = """
import os
import smdebug_stream as ss

class Crash(ss.Operator):
    def on_step(self, step):
        print("about to crash", flush=True)
        os._exit(9)
"""
OTHER_RAY = """
import sys

if sys.argv == ["-c"]:
    from smdebug_stream.bus.runtime import ray_head

    ray_head.services = object()
"""


def others_can_write(path):
    """To this folder or, if it is not there, to the one in which they could make it."""
    path = next(each for each in (path, *path.parents) if each.exists())
    can_enter = all(each.stat().st_mode & stat.S_IXOTH for each in (path, *path.parents))
    return can_enter and bool(path.stat().st_mode & stat.S_IWOTH)


def logs_named_in(text):
    [folder] = re.findall(r"the bus's logs are in (\S+)", text)
    assert not others_can_write(Path(folder))
    return "".join(path.read_text() for path in Path(folder).rglob("*.*") if path.is_file())


def driver_of(process):
    children = psutil.Process(process.pid).children()
    return next((each for each in children if "ray_driver" in " ".join(each.cmdline())), None)


def with_ray_as(source, folder):
    (folder / "site").mkdir()
    (folder / "site" / "ray.py").write_text(source)
    return {"PYTHONPATH": str(folder / "site")}


def test_under_uv_the_bus_runs_on_ray_in_private_and_the_job_keeps_its_settings(tmp_path):
    out, go = tmp_path / "run", tmp_path / "go"
    (tmp_path / "rule.py").write_text(SURROUNDINGS)
    uv = ["uv", "run", "--offline", "--no-project", "--python", sys.executable]
    run = ["smdebug-stream", "run", "--out", out, "--rule", "rule.py", "--"]
    job = ["sh", "-c", 'env >variables; "$@"', "-"]
    job += python("made_up_rank.py", 0, 1, "meeting", "--until", go)
    with started(
        [*uv, *run, *job],
        USERS_SETTINGS | {"UV_CACHE_DIR": str(tmp_path / "cache")},
        cwd=tmp_path,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (LARGEST_FILE,) * 2),
    ) as process:
        wait_until(lambda: "surroundings" in process.log() or process.poll() is not None, 200)
        family = psutil.Process(process.pid).children(recursive=True)
        [raylet] = [each for each in family if each.name() == "raylet"]
        assert not any("dashboard" in each.name().lower() for each in family)
        folder = Path(raylet.cwd())
        alert = wait_until(lambda: ss.open_run(out).alerts())[0]
        for path in [folder, *folder.rglob("*/"), *map(Path, alert.evidence["path"])]:
            assert not others_can_write(path), path

        os.kill(next(each.pid for each in family if "WriterActor" in each.name()), signal.SIGKILL)
        wait_until(lambda: any(b"restarted" in log.read_bytes() for log in folder.rglob("*.err")))
        go.touch()
        assert process.wait(200) == 0, process.log()
        assert "monitor: no problems" in process.log()
        assert "WriterActor died, and was restarted" in logs_named_in(process.log())
    assert not folder.exists()
    assert_stored_once(ss.open_run(out), 1, 20)
    variables = (tmp_path / "variables").read_text().splitlines()
    assert {f"{name}={value}" for name, value in USERS_SETTINGS.items()} <= set(variables)
    assert not any(line.startswith("RAY_AUTH") for line in variables)


def test_a_killed_runs_folder_is_swept_and_no_other(tmp_path):
    variables = with_ray_as("import sys; sys.stdin.read(); sys.exit()", tmp_path)

    def start(name):
        command = ["smdebug-stream", "run", "--out", tmp_path / name, "--", "sleep", 200]
        return started(command, variables)

    with start("live") as live, start("killed") as killed:
        drivers = [wait_until(lambda each=each: driver_of(each)) for each in (live, killed)]
        lives, left = (Path(driver.cwd()) for driver in drivers)
        foreign, link = Path(f"{lives}-foreign"), Path(f"{lives}-link")
        foreign.mkdir(mode=0o700)
        (tmp_path / "target").mkdir(mode=0o700)
        for path in left.iterdir():
            (tmp_path / "target" / path.name).touch()
        link.symlink_to(tmp_path / "target")
        try:
            os.killpg(killed.pid, signal.SIGKILL)
            wait_until(lambda: not alive(drivers[1]))
            with start("next") as following:
                wait_until(lambda: driver_of(following))
            assert not left.exists()
            assert any(lives.iterdir()) and foreign.exists() and any(link.iterdir())
        finally:
            foreign.rmdir()
            link.unlink()


def test_a_ray_that_never_comes_up_is_reported_after_the_shortest_job(tmp_path):
    variables = with_ray_as("print('stuck', flush=True); import time; time.sleep(300)", tmp_path)
    said = cli("run", "--out", tmp_path / "run", "--", "true", env=variables).stderr
    assert "monitor: 1 problem" in said and "monitor: Ray did not start the bus" in said
    assert "stuck" in logs_named_in(said)


def test_a_ray_that_the_minimal_start_does_not_fit_gets_a_stock_one(bus, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(OTHER_RAY)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    running = bus(threads=False)
    assert running.host.supervisor.on_ray
    assert not running.finish().events("fault")
    assert "start_ray_process" in logs_named_in("\n".join(running.said))


def test_a_long_job_does_not_wait_for_ever_for_ray(bus, tmp_path, monkeypatch):
    monkeypatch.setenv(*with_ray_as("import time; time.sleep(300)", tmp_path).popitem())
    monkeypatch.setattr(supervisor, "START_SECONDS", 0.5)
    [fault] = bus(threads=False).finish().events("fault")
    assert fault.data["error"].startswith("Ray did not start the bus")


def test_a_driver_that_keeps_crashing_is_given_up_and_the_run_says_so(bus, tmp_path, monkeypatch):
    monkeypatch.setenv(*with_ray_as("raise ImportError('a broken Ray')", tmp_path).popitem())
    monkeypatch.setattr(supervisor, "MAX_FAILED_STARTS", 2)  # a crash may precede any answer
    monkeypatch.setattr(supervisor, "MAX_CRASHES", 2)
    (tmp_path / "crash.py").write_text(CRASH)
    running = bus(threads=False, rules=[tmp_path / "crash.py"])
    rank = running.rank(0, 1)
    rank.step(0)
    wait_until(lambda: any("is not started again" in text for text in running.said))
    rank.close(timeout=0.2)
    assert not running.host.finish()
    logs = logs_named_in("\n".join(running.said))
    assert logs.count("a broken Ray") >= 1 and logs.count("about to crash") == 2

    (tmp_path / "crash.py").write_text(CRASH.replace("os._exit(9)", "yield from ()"))
    summary = cli(
        "import", running.link.spool, "--out", running.out, "--rule", tmp_path / "crash.py"
    ).stderr
    assert "monitor: the bus has failed (exit status 9), and is not started again" in summary
    assert_stored_once(ss.open_run(running.out), 1, 1)


def test_serve_ends_with_an_error_if_no_bus_can_start(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import sys\nif sys.argv == ['-c']: sys.exit('no room for a driver')"
    )
    variables = {"PYTHONPATH": str(tmp_path), "SMDEBUG_STREAM_TOKEN": "secret"}
    flags = ["--out", tmp_path / "run", "--listen", "127.0.0.1:0"]
    result = cli("serve", *flags, env=variables, timeout=60)
    assert result.returncode == 1 and "serving" not in result.stderr
    assert "no room for a driver" in logs_named_in(result.stderr)
