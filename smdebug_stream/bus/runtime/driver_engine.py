"""Runs the bus's actors through a process of their own, the *driver*: on Ray, or as its threads.

The driver has a session of its own, so that Ctrl-C is the job's alone, and so that all that Ray
starts can be found and ended. Nothing that a user's rule does there can reach `run`.
"""

from __future__ import annotations

import contextlib
import ctypes
import gc
import json
import os
import platform
import secrets
import site
import subprocess
import sys
import sysconfig
import time
from dataclasses import dataclass

import psutil

from ...protocol import link, wire
from ..settings import BusSettings
from .driver_folder import DriverFolder

NICENESS, LOWEST_PRIORITY = 5, 19
"""At Ray's own 15, a job that fills every core would starve the actors."""
LEAVING_SECONDS = 2.0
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
FOR_THE_JOB_ALONE = (link.TOKEN, link.LINK, link.BUS, "RAY_NAMESPACE", "RAY_RUNTIME_ENV_HOOK")
"""Even on the user's cluster, where the driver needs their other settings of Ray to connect."""

_MAIN = """
import sys
sys.path = list(filter(None, sys.path))
from smdebug_stream.bus.runtime.{module} import main
main()
"""


@dataclass(frozen=True, kw_only=True)
class DriverOrder:
    """The line that the driver reads from its standard input."""

    settings: BusSettings
    ray_address: str | None
    """None for a Ray of our own."""
    ray_folder: str
    environment: dict[str, str]
    """The user's variables that the actors may need."""

    @classmethod
    def read(cls) -> DriverOrder:
        return wire.typed(json.loads(sys.stdin.readline()), cls)

    def environment_for(self, needs_aws: bool) -> dict[str, str]:
        """On a shared cluster, only an actor that needs them gets the user's ways into AWS."""
        if needs_aws or not self.ray_address:
            return self.environment
        return {"PWD": self.environment["PWD"]}


def take_over(environment: dict[str, str]) -> None:
    """In a process that runs actors: put the user's variables and folder in place."""
    if any(name.startswith("AWS_") for name in environment):
        # A cluster's own session token or profile would not go with the user's keys.
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            del os.environ[name]
    os.environ.update(environment)
    with contextlib.suppress(OSError):  # another node may lack the folder
        os.chdir(environment["PWD"])


def tune_for_throughput() -> None:
    """In a process of the bus's own. A step of many ranks is many objects and large buffers.

    By default Python would keep looking for circles among the first, and glibc would give each of
    the second back to the system, and pay for its pages again.
    """
    gc.set_threshold(OBJECTS_BETWEEN_COLLECTIONS)
    if platform.libc_ver()[0] == "glibc":
        for option, value in MALLOC_OPTIONS.items():
            ctypes.CDLL(None).mallopt(option, value)


class _NoPandas:
    @staticmethod
    def find_spec(name: str, *_: object, **__: object) -> None:
        if name == "pandas":
            raise ModuleNotFoundError("pandas is kept out of this actor", name=name)


def do_without_pandas() -> None:
    """In an actor that runs no user's code. Arrow imports it wherever it can, which takes 40 MB."""
    sys.meta_path.insert(0, _NoPandas)


class DriverEngine:
    def __init__(
        self, settings: BusSettings, ray_address: str | None, on_ray: bool, folder: DriverFolder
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

        order = DriverOrder(
            settings=settings,
            ray_address=ray_address,
            ray_folder=str(folder.for_ray),
            environment=_for_the_actors(),
        )
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.write(json.dumps(wire.untyped(order)).encode() + b"\n")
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

    def last_words(self) -> str:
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
                self._process.wait(LEAVING_SECONDS)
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
        variables = {k: v for k, v in os.environ.items() if k not in FOR_THE_JOB_ALONE}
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
