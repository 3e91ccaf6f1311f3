"""Runs the user's command as a child process that gets our input, output and signals.

The child is in one of these states:

    RUNNING       It is left alone.
    ASKED         An alert has stopped it, and it has until a deadline to end by itself.
    TERMINATED    Its processes have been sent SIGTERM.
    KILLED        Those that were still there `KILL_SECONDS` later have been sent SIGKILL.

Only `stop_within` leaves RUNNING. So no process is ever ended unless the user asked for a stop or
for retries, and what a job leaves running when it ends by itself goes on.
"""

from __future__ import annotations

import contextlib
import enum
import errno
import math
import os
import re
import signal
import subprocess
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NoReturn

import psutil

from ... import PACKAGE_FOLDER
from ...protocol import link
from ..discovery import launcher_flags, token_file
from .signals import SignalRelay

POLL_SECONDS = 0.02
KILL_SECONDS = 10.0
REAP_SECONDS = 5.0
_FRAMEWORK_LIBRARY = re.compile(r"libtorch|libtensorflow|/jaxlib/|libxgboost|libmxnet")
_BOOT = Path(PACKAGE_FOLDER).resolve() / "rank" / "boot"


class JobState(enum.Enum):
    """How far a stop of the job has escalated. The module's docstring has the states."""

    RUNNING = enum.auto()
    ASKED = enum.auto()
    TERMINATED = enum.auto()
    KILLED = enum.auto()


class Job:
    """The user's command as a child process, which can be stopped with a grace period."""

    def __init__(self) -> None:
        self.running = False
        self._state = JobState.RUNNING
        self._deadline = math.inf
        """When the next state is due."""
        self._signalled: set[psutil.Process] = set()
        self._relay: SignalRelay | None = None

    @property
    def stopped(self) -> bool:
        """Whether `stop_within` was called while it last ran."""
        return self._state is not JobState.RUNNING

    def run(
        self,
        command: list[str],
        variables: dict[str, str],
        on_signal: Callable[[str], None],
        rank_pids: Callable[[], list[int]],
    ) -> int:
        """Run the command and return its status, which is negative if a signal ended it.

        Raises `OSError` if it can't be started.
        """
        self._state, self._deadline, self._signalled = JobState.RUNNING, math.inf, set()
        relay = self._relay = self._relay or SignalRelay(on_signal)
        relay.prepare()
        process = _start(command, variables)
        self.running = True
        relay.follow(process.pid, command)
        reaped_at = time.monotonic()
        while process.poll() is None:
            relay.relay()
            self._escalate(lambda: [process.pid, *rank_pids()])
            if os.getpid() == 1 and time.monotonic() - reaped_at > REAP_SECONDS:
                reaped_at = time.monotonic()
                _reap_orphans(but=process.pid)
            time.sleep(POLL_SECONDS)
        self.running = False
        relay.job_has_ended()
        # A shell dies of SIGTERM at once, and the ranks under it may need SIGKILL.
        while self._state is JobState.TERMINATED and any(map(_is_alive, self._signalled)):
            self._escalate(rank_pids)
            time.sleep(POLL_SECONDS)
        return process.returncode

    def stop_within(self, seconds: float) -> None:
        """Send SIGTERM unless the job ends within this time. Any thread may call it."""
        if self.running and self._state in (JobState.RUNNING, JobState.ASKED):
            self._deadline = min(self._deadline, time.monotonic() + seconds)
            if self._state is JobState.RUNNING:
                self._state = JobState.ASKED

    def interruptions(self) -> int:
        """How many terminating signals this process has received since the job ended."""
        return self._relay.interruptions() if self._relay else 0

    def told_to_end(self) -> str:
        return self._relay.told_to_end() if self._relay else ""

    def _escalate(self, roots: Callable[[], list[int]]) -> None:
        if time.monotonic() < self._deadline or self._state is JobState.RUNNING:
            return
        if self._state is JobState.ASKED:
            self._state = JobState.TERMINATED
            self._deadline = time.monotonic() + KILL_SECONDS
            number = signal.SIGTERM
        else:
            self._state = JobState.KILLED
            number = signal.SIGKILL
        self._signalled |= _process_trees(roots())
        for process in self._signalled:
            with contextlib.suppress(psutil.Error):
                process.send_signal(number)


def _start(command: list[str], variables: dict[str, str]) -> subprocess.Popen[bytes]:
    try:
        return subprocess.Popen(command, env=variables, close_fds=False)
    except OSError as error:
        if error.errno != errno.ENOEXEC:
            raise
    return subprocess.Popen(_by_shell(command), env=variables, close_fds=False)


def _by_shell(command: list[str]) -> list[str]:
    """Wrap a script with no "#!" line, which the kernel refuses and every shell runs."""
    return ["/bin/sh", "-c", 'exec "$@"', "sh", *command]


def _process_trees(roots: list[int]) -> set[psutil.Process]:
    """These processes and their descendants. One that has detached itself is no descendant."""
    found = set()
    for pid in roots:
        with contextlib.suppress(psutil.Error):
            root = psutil.Process(pid)
            found |= {root, *root.children(recursive=True)}
    return found


def training_processes(link_file: Path) -> list[int]:
    """The pids of this host's processes that a job with this link started, and have a framework.

    They may hold ports and GPUs, even before they are ranks or after they have left the run.
    """
    pids = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            if process.environ().get(link.LINK) != str(link_file):
                continue
            libraries = Path(f"/proc/{process.pid}/maps").read_text(errors="replace")
            if _FRAMEWORK_LIBRARY.search(libraries):
                pids.append(process.pid)
    return pids


def _is_alive(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def _reap_orphans(but: int) -> None:
    """Reap zombie children. As a container's first process, we inherit every orphan."""
    for child in psutil.Process().children():
        with contextlib.suppress(psutil.Error, OSError):
            if child.pid != but and child.status() == psutil.STATUS_ZOMBIE:
                os.waitpid(child.pid, os.WNOHANG)


def exec_job(command: list[str]) -> NoReturn:
    """Replace this process with the job, for when the monitor is switched off."""
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and that is inherited
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, user_environment())
    except OSError as error:
        if error.errno != errno.ENOEXEC:
            raise
    os.execve("/bin/sh", _by_shell(command), user_environment())


@contextlib.contextmanager
def environment(
    command: list[str], bus: link.Link, link_file: Path, remote_address: str | None
) -> Iterator[dict[str, str]]:
    """Give the job's environment: the user's variables, and those that attach the monitor.

    Ranks on this host read the link file. Those on other hosts use the address and the token.
    """
    variables = user_environment()
    variables["PYTHONPATH"] = os.pathsep.join(filter(None, [str(_BOOT), os.getenv("PYTHONPATH")]))
    variables[link.LINK] = str(link_file)
    if bus.address != link.NOWHERE:
        variables |= {link.BUS: remote_address or bus.address, link.TOKEN: bus.token}

    words = launcher_flags.words_of(command)
    if launcher_flags.has_program(words, "horovodrun"):
        variables.pop(link.TOKEN, None)  # it copies the environment into command lines
    if not launcher_flags.of_horovodrun(words):
        yield variables
        return
    path = token_file.in_the_working_folder()
    token_file.write(path, bus.token)
    try:
        yield variables | {link.TOKEN_FILE: str(path)}
    finally:
        with contextlib.suppress(OSError):
            path.unlink()


def user_environment() -> dict[str, str]:
    """`os.environ` without the LC_CTYPE that Python sets for itself in the C locale.

    That variable would change how the job's tools behave.
    """
    variables = dict(os.environ)
    with contextlib.suppress(OSError):
        at_start = Path("/proc/self/environ").read_bytes().split(b"\0")
        variables.pop("LC_CTYPE", None)
        for entry in at_start:
            name, _, value = os.fsdecode(entry).partition("=")
            if name == "LC_CTYPE":
                variables[name] = value
    return variables
