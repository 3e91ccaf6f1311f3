"""What many tests share: jobs under `run`, a bus in this process, and ranks with made-up steps."""

import contextlib
import dataclasses
import functools
import gc
import json
import os
import secrets
import socket
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

import smdebug_stream as ss
from smdebug_stream.bus.runtime.supervisor import ENGINE
from smdebug_stream.launcher.host import BusHost
from smdebug_stream.protocol import wire
from smdebug_stream.protocol.link import LINK
from smdebug_stream.protocol.messages import Identity, Outgoing, StepHead
from smdebug_stream.rank import process as this_process
from smdebug_stream.rank.step.block import StepBlock
from smdebug_stream.rank.step.tensor_catalog import TensorCatalog
from smdebug_stream.rank.transport.sender import Sender, event
from smdebug_stream.rules import config as configuration

ROOT = Path(__file__).parent.parent
JOBS = Path(__file__).parent / "jobs"
THREADS = {ENGINE: "threads"}


def free_port():
    """One that the kernel never hands out by itself, so that Ray can't take it meanwhile."""
    while True:
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", 20_000 + secrets.randbelow(9000)))
            return probe.getsockname()[1]


def torchrun(script, *arguments, world=2, options=()):
    place = ["--master-addr", "127.0.0.1", "--master-port", str(free_port())]
    return [
        "torchrun",
        *place,
        "--nproc-per-node",
        str(world),
        *options,
        str(JOBS / script),
        *map(str, arguments),
    ]


def python(script, *arguments):
    return [sys.executable, str(JOBS / script), *map(str, arguments)]


def cli(*arguments, env=None, timeout=240, **options):
    command = ["smdebug-stream", *map(str, arguments)]
    return subprocess.run(
        command,
        env=os.environ | (env or {}),
        capture_output=True,
        text=True,
        timeout=timeout,
        **options,
    )


def run_job(out, command, *flags, ray=False, env=None, status=0):
    """Run a command under `smdebug-stream run`, and return what it printed."""
    result = cli(
        "run", "--out", out, *flags, "--", *command, env={**({} if ray else THREADS), **(env or {})}
    )
    assert status is None or result.returncode == status, result.stdout + result.stderr
    return result


@contextlib.contextmanager
def started(command, env=None, **options):
    """A process in a session of its own, with its output in `.log`. All its family is ended."""
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(
            list(map(str, command)),
            env=os.environ | (env or {}),
            stdout=log,
            stderr=log,
            start_new_session=True,
            **options,
        )
        process.log = lambda: os.pread(log.fileno(), 1 << 24, 0).decode()
        try:
            yield process
        finally:
            if process.poll() is None:
                for member in [
                    *psutil.Process(process.pid).children(recursive=True),
                    psutil.Process(process.pid),
                ]:
                    with contextlib.suppress(psutil.Error):
                        member.kill()
            process.wait()


def wait_until(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return result


def alive(process):
    with contextlib.suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def accounts(folder, world=2):
    """What each rank of jobs/ddp.py wrote under --dump."""
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(world)]


def stock_ray_settings(home):
    """The variables under which a Ray that a test starts itself contacts nothing outside."""
    Path(home).mkdir(exist_ok=True)
    Path(home, "ray_bootstrap_config.yaml").write_text("{}")
    return {
        "HOME": str(home),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": "a" * 64,
    }


def assert_stored_once(run, world, steps):
    rows = run.table("stats", ["mode", "rank", "step"], tensors="losses/loss").to_pylist()
    stored = sorted((row["rank"], row["step"]) for row in rows if row["mode"] == "train")
    assert stored == [(rank, step) for rank in range(world) for step in range(steps)]


def alarms(run):
    """The alerts that fired above `info`."""
    run = run if isinstance(run, ss.Run) else ss.open_run(run)
    return [alert for alert in run.alerts() if alert.severity != "info" and alert.state == "firing"]


def sound_snapshot():
    """Under `--roll-back`, the step of the snapshot that this process would return to."""
    status = this_process.recorder().returns._status
    return status and status.sound


def expected_statistics(values):
    """An independent calculation, in extended precision."""
    values = np.asarray(values).astype(np.longdouble).ravel()
    finite = values[np.isfinite(values)]
    counts = {
        "count": values.size,
        "nan_count": np.isnan(values).sum(),
        "inf_count": np.isinf(values).sum(),
    }
    sizes = {
        "zero_count": (values == 0).sum(),
        "l1": np.abs(finite).sum(),
        "l2": np.sqrt((finite**2).sum()),
    }
    shape = {
        name: getattr(finite, name)() if finite.size else np.nan
        for name in ("min", "max", "mean", "std")
    }
    return {name: float(value) for name, value in {**counts, **sizes, **shape}.items()}


def assert_statistics(got, values, label="", rel=1e-5):
    """`got` is a mapping or a `Stats` of one tensor on one rank."""
    want = values if isinstance(values, dict) else expected_statistics(values)
    for name, expected in want.items():
        actual = float(
            np.asarray(got[name] if isinstance(got, dict) else getattr(got, name)).item()
        )
        floor = 1e-12 * want["l1"] / max(want["count"], 1) if name in ("mean", "std") else 0
        np.testing.assert_allclose(
            actual, expected, rtol=rel, atol=floor, err_msg=f"{label} {name}"
        )


class Bus:
    def __init__(
        self, out, config=None, rules=(), stop_on=(), threads=True, shards=None, **options
    ):
        if isinstance(config, str):
            path = Path(tempfile.mkdtemp(dir=os.environ["SMDEBUG_STREAM_HOME"]), "config.toml")
            path.write_text(config)
            config = str(path)
        self.out, self.said = str(out), []
        settings = configuration.load(config, list(map(str, rules)), stop_on, shards=shards)
        self.host = BusHost(self.out, settings, threads=threads, say=self.said.append, **options)
        assert self.host.wait_until_ready(90)
        # A process's own locks never block it, so its ranks can't share a folder with the agent.
        self.link = dataclasses.replace(
            self.host.link, agent=False, spool=f"{self.host.link.spool}-own"
        )

    def rank(self, rank, world, **options):
        return FakeRank(self.link, rank, world, **options)

    def finish(self):
        assert self.host.finish()
        return ss.open_run(self.out)

    @contextlib.contextmanager
    def as_rank(self):
        """While this lasts, a hook that is made in this process sends to this bus."""
        path = Path(self.link.spool).with_name("own-link.json")
        self.link.save(path)
        gc.collect()
        os.environ[LINK] = str(path)
        try:
            yield
        finally:
            del os.environ[LINK]


class FakeRank:
    """A real sender, with made-up values."""

    def __init__(self, link, rank, world, generation="", host="here", **options):
        self.names, self.group = TensorCatalog(), f"0-{world - 1}"
        self.who = Identity(
            incarnation=os.urandom(8).hex(),
            rank=rank,
            world=world,
            generation=generation,
            host=host,
            started=time.time(),
        )
        self.sender = Sender(link, self.who, self.names.catalog, **options)

    def step(self, step, tensors=None, mode="train", batch=0, follows=False):
        block = StepBlock(mode, step, batch, frozenset())
        for name, value in (tensors or {"losses/loss": 1.0}).items():
            replicas = self.group if name.startswith(("weights/", "gradients/")) else ""
            entry = self.names.entry(name, np.shape(value), "float64", replicas=replicas)
            block.add_array(entry, np.asarray(value), name.startswith(("weights/", "inputs/")))
        head = StepHead(
            mode=mode,
            step=step,
            batch=batch,
            follows=follows,
            data_group=self.group,
            samples=1,
            start=time.time(),
            duration=0.0,
            phases=(0.0,) * 5,
        )
        self.sender.put(Outgoing(head, wire.pack_rows(block.finish()[0])))

    def close(self, timeout=30):
        self.sender.close(event("exit", {"how": "finished"}), timeout=timeout)


def close_all(ranks):
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(len(ranks)) as pool:
        list(pool.map(FakeRank.close, ranks))


@functools.cache
def other_python(name):
    """The Python of an environment that tools/environment.py keeps."""
    command = [sys.executable, ROOT / "tools" / "environment.py", name]
    return subprocess.run(
        command, check=True, stdout=subprocess.PIPE, text=True, timeout=280
    ).stdout.strip()


def package_alone(folder):
    """The variables that give the package, and nothing else, to a Python that lacks it."""
    (folder / "site").mkdir()
    (folder / "site" / "smdebug_stream").symlink_to(ROOT / "smdebug_stream")
    return {"PYTHONPATH": str(folder / "site")}


def with_packages_of(name):
    """The variables that give this Python what tools/environment.py keeps under that name."""
    base = Path(other_python(name)).parents[1]
    return {
        "PYTHONPATH": sysconfig.get_path("purelib", vars={"base": str(base)}),
        "PATH": f"{os.environ['PATH']}{os.pathsep}{base / 'bin'}",
    }
