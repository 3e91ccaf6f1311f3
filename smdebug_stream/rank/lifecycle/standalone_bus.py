"""Starts or joins a run's bus, for a script that `run` did not start.

The bus is a process of its own. Each script that uses it holds a shared lock on one file, and the
bus finishes the run when that lock comes free.

On SageMaker, the first host's bus serves the others too. That takes a shared token. Without one,
each host keeps a run of its own.
"""

from __future__ import annotations

import fcntl
import os
import subprocess
import sys
import time
from pathlib import Path

from ... import PACKAGE_FOLDER
from ...errors import Error
from ...protocol import sagemaker
from ...protocol.link import BUS, LINK, TOKEN, Link, canonical_location, link_path, live_link

MANIFEST = "run.json"
"""A file that every run has. The store names it too, but a rank doesn't import the store."""
USERS = "users.lock"
FINISHING = "finishing"
"""The file that the bus makes as it begins to finish."""

# Seconds
MAX_FINISH_SECONDS = 90.0
TIME_TO_NOTICE = 0.6
"""How long the bus may take to see that its last user has left."""
TIME_TO_EXIT = 10.0
POLL = 0.02


def hosts_run_separately() -> bool:
    """Whether this is a SageMaker job of several hosts that have no way to share a bus."""
    is_told_of_a_bus = any(os.environ.get(name) for name in (TOKEN, BUS, LINK))
    return not is_told_of_a_bus and sagemaker.cluster() is not None


def serves_other_hosts() -> bool:
    return sagemaker.cluster() is not None and not hosts_run_separately()


def location_for(folder: str) -> str:
    """Where this host keeps the run of a hook's folder.

    Hosts with separate runs need a path each, even on disks of their own: SageMaker uploads all
    hosts' folders to one prefix.
    """
    cluster = sagemaker.cluster() if hosts_run_separately() else None
    if cluster is None or cluster.here == cluster.first:
        return folder
    return f"{folder}/{cluster.here}"


def is_deleted(location: str) -> bool:
    """Whether a run that had begun is gone from the disk. One on S3 is assumed to exist."""
    return not location.startswith("s3://") and not Path(location, MANIFEST).exists()


class StandaloneBus:
    """A script's handle on the bus process of one folder, which it starts if none is running."""

    def __init__(self, out_dir: str | os.PathLike[str], resume: bool) -> None:
        self.location = canonical_location(out_dir)
        self._folder = link_path(self.location).parent
        self._folder.mkdir(mode=0o700, exist_ok=True)
        self._process: subprocess.Popen[bytes] | None = None
        restarted = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0"
        with (self._folder / "start.lock").open("wb") as turn:
            fcntl.lockf(turn, fcntl.LOCK_EX)
            self._users = (self._folder / USERS).open("a+b")
            fcntl.lockf(self._users, fcntl.LOCK_SH)
            try:
                self._wait_while_finishing()
                self.link = live_link(self.location) or self._start(resume or restarted)
            except BaseException:
                self._users.close()
                raise

    def leave(self) -> None:
        """Stop using the bus. The last user waits until the run's files are complete."""
        self._users.close()
        deadline = time.monotonic() + TIME_TO_NOTICE
        while self._is_serving():
            if time.monotonic() >= deadline:  # others are still using it
                return
            time.sleep(POLL)
        self._wait_while_finishing()
        if self._process and not live_link(self.location):
            self._process.wait(TIME_TO_EXIT)

    def _start(self, resume: bool) -> Link:
        (self._folder / FINISHING).unlink(missing_ok=True)
        beside_the_package = str(Path(PACKAGE_FOLDER).parent)
        self._process = subprocess.Popen(
            [sys.executable, "-c", _MAIN, beside_the_package, self.location, str(int(resume))],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            start_new_session=True,
        )
        assert self._process.stdout
        with self._process.stdout as answer:
            problem = answer.readline().decode().strip()
        link = None if problem else live_link(self.location)
        if link:
            return link
        self._process.wait(TIME_TO_EXIT)
        raise Error(problem or f"the bus for {self.location} did not start")

    def _is_serving(self) -> bool:
        return bool(live_link(self.location)) and not (self._folder / FINISHING).exists()

    def _is_finishing(self) -> bool:
        has_exited = self._process is not None and self._process.poll() is not None
        has_begun = (self._folder / FINISHING).exists()
        return has_begun and bool(live_link(self.location)) and not has_exited

    def _wait_while_finishing(self) -> None:
        deadline = time.monotonic() + MAX_FINISH_SECONDS
        while self._is_finishing() and time.monotonic() < deadline:
            time.sleep(POLL)


_MAIN = """
import sys
sys.path = [entry for entry in sys.path if entry] + [sys.argv[1]]
from smdebug_stream.launcher.standalone import main
main(sys.argv[2], resume=sys.argv[3] == "1")
"""
