"""Writes data/: what a release stores, and its own account of each.

Run it with the Python of an environment that has that release and torch, as root:

    unshare --uts --net sh -c 'hostname host; ip link set lo up; python record.py NEW_FOLDER'

The namespaces keep the machine's name out of the data. What 0.1.0 wrote there stays as it is:
a later release adds a folder of its own.
"""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import contents

import smdebug_stream as ss

SCRATCH = Path("/tmp/release")
TOKEN = "the-token-of-a-recording"
CONFIG = ["--config", "monitor.toml"]
READERS = ("follow.py", "read.py", "smdebug_trial.py", "own_rules.py")
IDLE_SECONDS = 6
"""Long enough for heartbeats to be stored, and for public files to be sealed."""


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"


def command(*arguments):
    result = subprocess.run(list(map(str, arguments)), check=True, stdout=subprocess.PIPE)
    return result.stdout.decode()


def training(out):
    place = ["--master-addr", "127.0.0.1", "--master-port", free_address().partition(":")[2]]
    return ["torchrun", *place, "--nproc-per-node", "2", "train.py", out, "--holds", "holds"]


@contextlib.contextmanager
def job_sending_to(address):
    variables = os.environ | {"SMDEBUG_STREAM_BUS": address}
    with subprocess.Popen(training("unused"), env=variables) as job:
        yield
    assert job.returncode == 0


@contextlib.contextmanager
def serving(out):
    """A bus in one process, so that killing that process is the bus's death."""
    address = free_address()
    serve = ["smdebug-stream", "serve", "--out", out, "--listen", address, *CONFIG]
    with subprocess.Popen(serve, env=os.environ | {"_SMDEBUG_STREAM_ENGINE": "threads"}) as bus:
        try:
            wait_for_steps(out, 0)
            yield bus, address
        finally:
            bus.terminate()


def wait_for_steps(out, count):
    while not Path(out, "system").exists() or len(list(ss.open_run(out).steps())) < count:
        time.sleep(0.1)


def hold(*steps):
    for step in steps:
        Path("holds", str(step)).touch()


def release(step, out, after_seconds):
    """Let the job begin this step, once those before it are stored."""
    wait_for_steps(out, step)
    time.sleep(after_seconds)
    Path("holds", str(step)).unlink()


def take_spools(target):
    target.mkdir()
    for path in Path("home").rglob("*.spool"):
        shutil.move(path, target)


def save(path, account):
    path.write_text(json.dumps(account, indent=1) + "\n")


def record_finished(data):
    """A whole job under `run`, on Ray."""
    hold(1, 5)
    run = ["smdebug-stream", "run", "--out", "finished", *CONFIG, "--", *training("unused")]
    with subprocess.Popen(run) as job:
        release(1, "finished", 0)
        release(5, "finished", IDLE_SECONDS)
    assert job.returncode == 0
    shutil.copytree("finished", data / "finished")
    save(data / "finished.json", contents.of_run(ss.open_run("finished")))
    for program in READERS:
        (data / program).with_suffix(".out").write_text(command("python", program, "finished"))


def record_unfinished(data):
    """The bus is killed before step 9, and the ranks leave the rest in their spools."""
    hold(5, 9)
    with serving("unfinished") as (bus, address), job_sending_to(address):
        release(5, "unfinished", IDLE_SECONDS)
        wait_for_steps("unfinished", 9)
        time.sleep(1.5)
        bus.kill()
        release(9, "unfinished", 0)
    shutil.copytree("unfinished", data / "unfinished", ignore=shutil.ignore_patterns(".*"))
    save(data / "unfinished.json", contents.of_run(ss.open_run("unfinished")))
    take_spools(data / "unfinished-spools")
    command("smdebug-stream", "import", data / "unfinished-spools", "--out", "unfinished")
    save(data / "unfinished-spools.json", contents.of_frames(ss.open_run("unfinished")))


def record_spools(data):
    """The bus never answers, so the whole job is in the spools."""
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        with job_sending_to(f"127.0.0.1:{deaf.getsockname()[1]}"):
            pass
    take_spools(data / "spools")
    command("smdebug-stream", "import", data / "spools", "--out", "imported", *CONFIG)
    save(data / "spools.json", contents.of_frames(ss.open_run("imported")))


def main():
    data = Path(sys.argv[1]).resolve()
    data.mkdir()
    shutil.copytree(Path(__file__).parent / "programs", SCRATCH)
    os.chdir(SCRATCH)
    Path("holds").mkdir()
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    os.environ["SMDEBUG_STREAM_HOME"] = str(SCRATCH / "home")
    os.environ["SMDEBUG_STREAM_TOKEN"] = TOKEN
    try:
        for record in (record_finished, record_unfinished, record_spools):
            record(data)
    finally:
        shutil.rmtree(SCRATCH)


if __name__ == "__main__":
    main()
