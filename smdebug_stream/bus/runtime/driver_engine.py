"""Starts and stops the *driver*: the child process that runs the bus's actors, on Ray or threads.

The driver has a session of its own, so that Ctrl-C reaches only the job, and so that all that Ray
starts can be found and ended. Nothing that a user's rule does there can reach `run`.
"""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import gc
import os
import platform
import secrets
import shutil
import site
import subprocess
import sys
import sysconfig
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

from ...events.serialization import from_json, to_json
from ...protocol import link
from ..settings import BusSettings

NICENESS, LOWEST_PRIORITY = 5, 19
"""At Ray's own 15, a job that fills every core would starve the actors."""
DISCONNECT_SECONDS = 2.0
KILL_ROUNDS = 5
"""Ray may start a process while the others are being killed."""

OBJECTS_BETWEEN_COLLECTIONS = 200_000
M_TRIM_THRESHOLD, M_TOP_PAD, M_MMAP_THRESHOLD = -1, -2, -3
MALLOC_OPTIONS = {M_TRIM_THRESHOLD: 256 << 20, M_TOP_PAD: 64 << 20, M_MMAP_THRESHOLD: 32 << 20}

FOR_ANY_RAY = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Under `uv run`, Ray would upload its working folder, and start each worker through uv.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
}
JOB_ONLY_VARIABLES = (link.TOKEN, link.LINK, link.BUS, "RAY_NAMESPACE", "RAY_RUNTIME_ENV_HOOK")
"""The driver never gets these, not even on a user's cluster, where it keeps their other RAY_*."""

FOLDER_PARENT = Path("/tmp")
"""Not TMPDIR: Ray's sockets lie 70 characters deeper, and their paths may have only 107."""
FOLDER_PREFIX = "ss-ray-"
FOLDER_MARKER = "smdebug-stream"
"""The file that shows a folder to be ours. It is made once the folder is locked."""
LOGGED_BY_US = b"smdebug_stream: "
"""How each of the actors' warnings and errors begins."""

_MAIN = """
import sys
sys.path = list(filter(None, sys.path))
from smdebug_stream.bus.runtime.{module} import main
main()
"""


@dataclass(frozen=True, kw_only=True)
class DriverConfig:
    """The driver's configuration, which it reads from its standard input as a line of JSON."""

    settings: BusSettings
    ray_address: str | None
    """None for a Ray of our own."""
    ray_folder: str
    is_minimal_ray: bool
    """Whether our own Ray starts without the services that the bus doesn't use."""
    environment: dict[str, str]
    """The user's variables that the actors may need."""

    @classmethod
    def read(cls) -> DriverConfig:
        return from_json(sys.stdin.buffer.readline(), cls)

    def environment_for(self, needs_aws: bool) -> dict[str, str]:
        """On a shared cluster, only an actor that needs them gets the user's ways into AWS."""
        if needs_aws or not self.ray_address:
            return self.environment
        return {"PWD": self.environment["PWD"]}


def apply_environment(environment: dict[str, str]) -> None:
    """Set the user's environment variables and working folder, in a process that runs actors."""
    if any(name.startswith("AWS_") for name in environment):
        # A cluster's own session token or profile would not go with the user's keys.
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            del os.environ[name]
    os.environ.update(environment)
    with contextlib.suppress(OSError):  # another node may lack the folder
        os.chdir(environment["PWD"])


def tune_for_throughput() -> None:
    """Tune the garbage collector and malloc, in a process that runs only the bus.

    A step of many ranks is many objects and large buffers. By default Python would keep scanning
    the objects for cycles, and glibc would return each buffer to the system and fault it in again.
    """
    gc.set_threshold(OBJECTS_BETWEEN_COLLECTIONS)
    if platform.libc_ver()[0] == "glibc":
        for option, value in MALLOC_OPTIONS.items():
            ctypes.CDLL(None).mallopt(option, value)


@dataclass(frozen=True)
class _ImportBlocker:
    """An import hook that makes a package look as if it were not installed."""

    package: str

    def find_spec(self, name: str, *_: object, **__: object) -> None:
        if name == self.package:
            raise ModuleNotFoundError(f"{name} is kept out of this process", name=name)


def block_import(package: str) -> None:
    """Keep a library from loading an optional package. Only for processes with no user's code."""
    sys.meta_path.insert(0, _ImportBlocker(package))


def block_pandas() -> None:
    """Keep Arrow from importing pandas, which takes 40 MB."""
    block_import("pandas")


class DriverEngine:
    """An `Engine` that is a driver process, with all that the driver has started."""

    def __init__(
        self,
        settings: BusSettings,
        folder: DriverFolder,
        *,
        on_ray: bool,
        ray_address: str | None,
        is_minimal_ray: bool,
    ) -> None:
        self._shared = on_ray and bool(ray_address)
        main = _MAIN.format(module="ray_driver" if on_ray else "thread_engine")
        self._home = folder.path
        self._log = folder.next_log()
        # Actors import from the driver's working folder, on any node. On another node, anyone
        # could make a folder with the name of our private one.
        working_folder = sysconfig.get_path("stdlib") if self._shared else folder.path
        with self._log.open("wb") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-c", main],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env=self._environment(),
                cwd=working_folder,
                pass_fds=[folder.lock],
                start_new_session=True,
            )
        with contextlib.suppress(OSError):
            priority = min(os.getpriority(os.PRIO_PROCESS, 0) + NICENESS, LOWEST_PRIORITY)
            os.setpriority(os.PRIO_PROCESS, self._process.pid, priority)

        config = DriverConfig(
            settings=settings,
            ray_address=ray_address,
            ray_folder=str(folder.for_ray),
            is_minimal_ray=is_minimal_ray,
            environment=_for_the_actors(),
        )
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.write(to_json(config) + b"\n")
            self._process.stdin.flush()

    def alive(self) -> bool:
        return self._process.poll() is None

    def _pids(self) -> set[int]:
        found = set()
        for pid in psutil.pids():
            with contextlib.suppress(OSError):
                if os.getsid(pid) == self._process.pid:
                    found.add(pid)
        return found

    def exit_reason(self) -> str:
        status = self._process.wait()
        raised_an_exception = status == 1
        if raised_an_exception and self._log.exists():
            if lines := self._log.read_text(errors="replace").strip().splitlines():
                return lines[-1][:300]
        return f"ended by signal {-status}" if status < 0 else f"exit status {status}"

    def stop(self) -> None:
        assert self._process.stdin
        with contextlib.suppress(OSError, subprocess.TimeoutExpired):
            self._process.stdin.close()
            if self._shared:  # the driver's leaving removes the actors from the cluster
                self._process.wait(DISCONNECT_SECONDS)
        for _ in range(KILL_ROUNDS):
            found_any = self._kill_all()
            self._process.wait()
            if not found_any:
                break
            time.sleep(0.05)

    def _kill_all(self) -> bool:
        found_any = False
        for pid in self._pids():
            with contextlib.suppress(psutil.Error):
                process = psutil.Process(pid)
                if process.status() != psutil.STATUS_ZOMBIE:
                    process.kill()
                    found_any = True
        return found_any

    def _environment(self) -> dict[str, str]:
        variables = {k: v for k, v in os.environ.items() if k not in JOB_ONLY_VARIABLES}
        paths = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
        variables["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, paths))
        if not self._shared:
            variables = {k: v for k, v in variables.items() if not k.startswith("RAY_")}
            variables |= self._for_our_own_ray()
        return variables | FOR_ANY_RAY

    def _for_our_own_ray(self) -> dict[str, str]:
        # Without this file in its home, Ray's head asks the clouds' metadata services where it is.
        (self._home / "ray_bootstrap_config.yaml").write_text("{}\n")
        return {
            "HOME": str(self._home),
            "PYTHONUSERBASE": site.getuserbase(),
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # binds 127.0.0.1, on Linux too
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_task_events_report_interval_ms": "0",
            "RAY_worker_niceness": str(NICENESS),
            "RAY_enable_metrics_collection": "0",
            "ARROW_DEFAULT_MEMORY_POOL": "system",  # so that `tune_for_throughput` covers it too
            "OMP_NUM_THREADS": "1",
            "OPENBLAS_NUM_THREADS": "1",
        }


def _for_the_actors() -> dict[str, str]:
    """Our Ray has a home of its own. An actor needs the user's, for AWS's files, and its folder."""
    names = [name for name in os.environ if name == "HOME" or name.startswith("AWS_")]
    return {name: os.environ[name] for name in names} | {"PWD": os.getcwd()}


class DriverFolder:
    """The private folder of a run's drivers, which holds their logs and all of Ray's files.

    Ray opens its own folders to every user, so they lie inside this one, which only we can enter.
    It is locked while `run` or a driver lives. One that a SIGKILL left is removed by the next run.
    """

    def __init__(self) -> None:
        for other in FOLDER_PARENT.glob(f"{FOLDER_PREFIX}*"):
            with contextlib.suppress(OSError):  # it is in use, or another user's
                _remove_if_abandoned(other)
        self.path = Path(tempfile.mkdtemp(prefix=FOLDER_PREFIX, dir=FOLDER_PARENT))
        self.for_ray = self.path / "ray"
        self.lock = os.open(self.path, os.O_RDONLY)
        """A descriptor, which each driver inherits."""
        fcntl.flock(self.lock, fcntl.LOCK_EX)
        (self.path / FOLDER_MARKER).touch()
        self._logs = self.path / "logs"
        self._logs.mkdir()
        self._drivers = 0

    def next_log(self) -> Path:
        self._drivers += 1
        return self._logs / f"driver-{self._drivers}.log"

    def has_logged_an_error(self) -> bool:
        for path in [*self._logs.iterdir(), *self.for_ray.glob("session_2*/logs/worker-*.err")]:
            with contextlib.suppress(OSError), path.open("rb") as lines:
                if any(line.startswith(LOGGED_BY_US) for line in lines):
                    return True
        return False

    def keep_logs(self, parent: Path) -> Path:
        """Move the drivers' and Ray's logs into a new folder of `parent`, and return that."""
        for logs in list(self.for_ray.glob("session_2*/logs")):
            logs.rename(self._logs / logs.parent.name)
        parent.mkdir(mode=0o700, exist_ok=True)
        kept = Path(tempfile.mkdtemp(prefix="logs-", dir=parent))
        for path in list(self._logs.iterdir()):
            shutil.move(path, kept)
        return kept

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
        os.close(self.lock)


def _remove_if_abandoned(folder: Path) -> None:
    lock = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        if os.fstat(lock).st_uid == os.getuid() and FOLDER_MARKER in os.listdir(lock):
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(folder)
    finally:
        os.close(lock)
