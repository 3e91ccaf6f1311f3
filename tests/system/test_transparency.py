"""A job does the same under `run` as without it: its status, output, files and survivors."""

import contextlib
import os
import pty
import select
import shlex
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import psutil
import pytest
from support import THREADS, alarms, alive, free_port, python, run_job, wait_until

import smdebug_stream as ss

RUN = ["smdebug-stream", "run", "--out", "run"]


def torchrun(job):
    place = ["--master-addr", "127.0.0.1", "--master-port", str(free_port())]
    return ["torchrun", *place, *job[1:]]


LAUNCHERS = {  # each is given the job's command, and what `run` puts before it, if anything
    "direct": lambda run, job: [*run, *job],
    "bash": lambda run, job: [*run, "bash", "-c", f"{shlex.join(job)}; echo after"],
    "sh exec": lambda run, job: [*run, "sh", "-c", f"exec {shlex.join(job)}"],
    "background": lambda run, job: [*run, "sh", "-c", f"{shlex.join(job)} & wait"],
    "timeout inside": lambda run, job: [*run, "timeout", "600", *job],
    "timeout outside": lambda run, job: ["timeout", "600", *run, *job],
    "nohup": lambda run, job: ["nohup", *run, *job],
    "under a script": lambda run, job: ["sh", "-c", f"trap : TERM; {shlex.join(run + job)}"],
    "torchrun": lambda run, job: [*run, *torchrun(job)],
}


class Job:
    def __init__(self, folder, command, env=THREADS, **streams):
        self.folder = folder
        folder.mkdir(exist_ok=True)
        with open(folder / "stdout", "w") as out, open(folder / "stderr", "w") as err:
            streams = {"stdin": subprocess.DEVNULL, "stdout": out, "stderr": err} | streams
            self.process = subprocess.Popen(
                command, cwd=folder, env=os.environ | env, start_new_session=True, **streams
            )
        self.family = {psutil.Process(self.process.pid)}

    def wait_until_ready(self):
        wait_until(lambda: self.has("ready") or self.process.poll() is not None, 200)
        assert self.has("ready"), self.read("stderr")
        self.family.update(psutil.Process(self.process.pid).children(recursive=True))

    def send(self, name, to):
        number = getattr(signal, f"SIG{name}")
        if to == "group":
            os.killpg(self.process.pid, number)
        elif to == "first":
            self.process.send_signal(number)
        else:  # as a scheduler does
            for process in sorted(self.family, key=lambda process: process.pid):
                with contextlib.suppress(psutil.Error):
                    process.send_signal(number)

    def has(self, name):
        return (self.folder / name).exists()

    def read(self, name):
        return (self.folder / name).read_text() if self.has(name) else ""

    def status(self):
        """As a shell gives it."""
        status = self.process.wait(120)
        return status if status >= 0 else 128 - status

    def is_running(self, name):
        pid = int(self.read(f"{name}.pid") or 0)
        return any(process.pid == pid and alive(process) for process in self.family)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.family:
            with contextlib.suppress(psutil.Error):
                process.kill()
        self.process.wait()


class Case(NamedTuple):
    habit: str
    launcher: str
    signal: str | None = None
    to: str = "first"


def observe(folder, run, case):
    job = python("signalled.py", *case.habit.split())
    with Job(folder, LAUNCHERS[case.launcher](run, job)) as running:
        running.wait_until_ready()
        time.sleep(0.3)
        if case.signal:
            running.send(case.signal, case.to)
            time.sleep(1.5)  # a second delivery would come within this
        (folder / "go").touch()
        status = running.status()
        wait_until(lambda: not running.is_running("job"))
        signals = running.read("signals").split()
        if "timeout" in case.launcher or case.launcher == "torchrun":  # they repeat signals
            signals = set(signals)
        files = {path.name for path in folder.iterdir()} - {"run"}
        survivors = [name for name in ("upload", "tail") if running.is_running(name)]
        return status, running.read("stdout"), signals, files, survivors


CASES = [
    *(Case("saves", "direct", "TERM", to) for to in ("first", "group", "all")),
    *(Case("saves", "bash", "TERM", to) for to in ("first", "group", "all")),
    *(Case("saves", "timeout inside", "TERM", to) for to in ("first", "group", "all")),
    *(Case("goes_on", "direct", name) for name in ("INT", "USR1", "ALRM", "WINCH", "RTMIN")),
    *(Case("goes_on", "sh exec", name, "group") for name in ("QUIT", "XCPU", "WINCH")),
    Case("goes_on", "background", "USR2", "group"),
    Case("goes_on", "nohup", "HUP"),
    Case("saves", "timeout outside", "TERM"),
    Case("saves", "under a script", "TERM", "group"),
    Case("dies", "nohup", "HUP", "group"),
    Case("dies", "bash", "INT", "group"),
    Case("dies", "direct", "USR2"),
    Case("detaches", "direct"),
    Case("detaches", "bash", "TERM", "group"),
    Case("saves_slowly train", "bash", "TERM", "group"),
    Case("saves train", "torchrun", "TERM"),
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: "-".join(map(str, case)))
def test_a_job_does_the_same_with_and_without_run(tmp_path, case):
    with ThreadPoolExecutor() as pool:
        plain = pool.submit(observe, tmp_path / "plain", [], case)
        watched = pool.submit(observe, tmp_path / "watched", [*RUN, "--"], case)
    assert watched.result() == plain.result()
    assert ss.open_run(tmp_path / "watched/run").finished
    assert alarms(tmp_path / "watched/run") == []


@pytest.mark.parametrize("trouble", ["full", "closed", "hung up", "never read"])
def test_trouble_with_its_own_output_changes_nothing(tmp_path, trouble):
    command = [*RUN, "--", "sh", "-c", "exit 7"]
    with contextlib.ExitStack() as stack:
        if trouble == "closed":
            command, target = ["sh", "-c", 'exec "$@" >&- 2>&-', "-", *command], None
        elif trouble == "full":
            target = stack.enter_context(open("/dev/full", "w"))
        else:
            other_end, target = pty.openpty() if trouble == "hung up" else full_pipe()
            stack.callback(os.close, target)
            os.close(other_end) if trouble == "hung up" else stack.callback(os.close, other_end)
        job = stack.enter_context(Job(tmp_path, command, stdout=target, stderr=target))
        assert job.status() == 7
    assert ss.open_run(tmp_path / "run").finished


def full_pipe():
    reading, writing = os.pipe()
    os.set_blocking(writing, False)
    with contextlib.suppress(BlockingIOError):
        while True:
            os.write(writing, bytes(4096))
    os.set_blocking(writing, True)
    return reading, writing


def test_the_job_inherits_what_it_would_have(tmp_path):
    script = tmp_path / "no-first-line"
    # Of the masks, the 28 lowest signals: the C library keeps 32 and 33 for itself.
    masks = "grep -E 'Sig(Blk|Ign)' /proc/self/status | cut -c 18-"
    script.write_text(f"{masks}; ulimit -n; env | grep -c ^LC_; :")
    script.chmod(0o755)
    in_the_c_locale = ["env", "-i", f"PATH={os.environ['PATH']}", "LANG=C", "nohup"]
    home = ["env", f"SMDEBUG_STREAM_HOME={os.environ['SMDEBUG_STREAM_HOME']}"]
    switched_off = ["env", "SMDEBUG_STREAM_DISABLE=1", *RUN, "--"]
    plain, watched, off = (
        subprocess.check_output([*in_the_c_locale, *before, script], cwd=tmp_path, timeout=120)
        for before in ([], [*home, *RUN, "--"], switched_off)
    )
    assert watched == plain == off


class Shell:
    """An interactive bash on a terminal of its own."""

    def __init__(self, folder):
        self._window, terminal = pty.openpty()
        command = ["setsid", "--ctty", "bash", "--norc", "--noediting", "-i"]
        variables = os.environ | THREADS | {"HISTFILE": os.devnull}
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal)
        self.process = subprocess.Popen(command, cwd=folder, env=variables, **streams)
        os.close(terminal)
        self.screen = ""

    def type(self, text):
        os.write(self._window, text.encode())

    def expect(self, text):
        deadline = time.monotonic() + 90
        while text not in self.screen:
            assert time.monotonic() < deadline, self.screen
            if select.select([self._window], [], [], 0.1)[0]:
                self.screen += os.read(self._window, 4096).decode()
        self.screen = self.screen.partition(text)[2]

    def close(self):
        for process in psutil.Process(self.process.pid).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                process.kill()
        self.process.kill()
        self.process.wait()
        os.close(self._window)


@pytest.fixture
def shell(tmp_path):
    with contextlib.closing(Shell(tmp_path)) as shell:
        yield shell


@pytest.mark.parametrize("wrapper", [[], ["timeout", "600"]], ids=["direct", "timeout"])
def test_on_a_terminal_the_job_reads_is_suspended_and_comes_back(shell, wrapper):
    script = "for _ in 'ab': print('say', 'it'); print(input().upper())\nraise SystemExit(5)"
    shell.type(shlex.join([*RUN, "--", *wrapper, sys.executable, "-c", script]) + "\n")
    shell.expect("say it")
    shell.type("one\n")
    shell.expect("ONE")
    shell.type("\x1a")
    shell.expect("Stopped")
    shell.type("fg; echo status $?\n")
    time.sleep(1)
    shell.type("two\n")
    shell.expect("TWO")
    shell.expect("status 5")


def test_ctrl_c_ends_a_shells_loop_over_jobs(shell, tmp_path):
    job = shlex.join(python("signalled.py", "dies"))
    sweep = f"for out in a b; do smdebug-stream run --out $out -- {job}; done"
    shell.type(shlex.join(["bash", "-c", sweep]) + "\n")
    shell.expect("started")
    shell.type("\x03")
    shell.expect("stored in")
    shell.type("echo status $?\n")
    shell.expect("status 130")
    assert ss.open_run(tmp_path / "a").finished and not (tmp_path / "b").exists()


class TestRules:
    """What was done to a job on purpose is no fault, and excuses no later one."""

    @pytest.fixture
    def start(self, tmp_path):
        (tmp_path / "quick.toml").write_text(
            "[rules.hang]\nmin_seconds = 4\n[rules.monitor]\nunheard_seconds = 1"
        )
        flags = ["--config", "quick.toml", "--stop-on", "critical"]
        with contextlib.ExitStack() as stack:

            def start(habit, **options):
                command = [*RUN, *flags, "--", *python("signalled.py", habit, "train")]
                job = stack.enter_context(Job(tmp_path, command, **options))
                job.wait_until_ready()
                return job

            yield start

    def test_a_slow_checkpoint_and_a_requeue(self, start, tmp_path):
        job = start("saves_slowly")
        job.send("USR1", "first")
        assert (job.status(), job.has("checkpoint"), alarms(tmp_path / "run")) == (99, True, [])

    @pytest.mark.slow
    def test_a_suspension_that_leaves_ray_running(self, start, tmp_path):
        job = start("goes_on", env={})
        time.sleep(1)
        job.send("STOP", "group")
        time.sleep(14)
        job.send("CONT", "group")
        (tmp_path / "go").touch()
        assert (job.status(), job.has("finished"), alarms(tmp_path / "run")) == (0, True, [])

    def test_a_debugger(self, start, tmp_path):
        job = start("debugs", stdin=subprocess.PIPE)
        (tmp_path / "go").touch()
        wait_until(lambda: ss.open_run(tmp_path / "run").alerts())
        job.process.communicate(b"continue\n", timeout=60)
        assert (job.status(), job.has("finished"), alarms(tmp_path / "run")) == (0, True, [])
        assert "debugger" in ss.open_run(tmp_path / "run").alerts()[0].message

    def test_a_kill_long_after_a_signal(self, start, tmp_path):
        job = start("is_killed_later")
        job.send("TERM", "first")
        (tmp_path / "go").touch()
        assert job.status() == 128 + signal.SIGKILL
        assert [alert.rule for alert in alarms(tmp_path / "run")] == ["rank_lost"]


def test_a_rank_that_outlives_the_command_goes_on_and_can_be_added_later(tmp_path):
    job = shlex.join(python("signalled.py", "goes_on", "train"))
    script = f"cd {tmp_path}; {job} >/dev/null 2>&1 & until [ -e ready ]; do sleep 0.1; done"
    result = run_job(tmp_path / "run", ["sh", "-c", script])
    rank = psutil.Process(int((tmp_path / "job.pid").read_text()))
    watched = len(ss.open_run(tmp_path / "run").table("steps"))
    time.sleep(0.5)
    (tmp_path / "go").touch()
    wait_until(lambda: not alive(rank))
    assert (tmp_path / "finished").exists() and "left rank 0 running" in result.stderr
    advice = result.stderr.partition("meanwhile: ")[2].splitlines()[0]
    subprocess.run(advice.split(), check=True, capture_output=True, timeout=120)
    steps = [step.step for step in ss.open_run(tmp_path / "run").steps()]
    assert steps == list(range(len(steps))) and len(steps) > watched


def test_a_ranks_own_warning_on_a_full_disk_changes_nothing(tmp_path):
    (tmp_path / "go").touch()
    no_bus = {"SMDEBUG_STREAM_BUS": f"127.0.0.1:{free_port()}", "SMDEBUG_STREAM_TOKEN": "t"}
    script = "import smdebug_stream.pytorch as smd, runpy; smd.Hook(); import sys; del sys.argv[0]"
    script += "; runpy.run_path(sys.argv[0])"
    command = [sys.executable, "-c", script, *python("signalled.py", "goes_on", "train")[1:]]
    variables = no_bus | {"PYTHONUNBUFFERED": ""}
    with open("/dev/full", "w") as full, Job(tmp_path, command, variables, stderr=full) as job:
        assert (job.status(), job.has("finished")) == (0, True)
