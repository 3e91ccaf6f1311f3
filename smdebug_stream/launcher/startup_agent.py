"""Reports this host's ranks that have started and not yet joined the run, as `startup` events.

Each such process keeps its stack in a file (`rank/lifecycle/startup.py`). Whether it makes progress
is measured from outside, by its CPU time and I/O and those of its children. So a process that is
frozen is seen too, and so is one whose loader's workers do the work.
"""

from __future__ import annotations

import ast
import contextlib
import re
import socket
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import psutil

from ..masking import masked
from ..protocol.messages import ReportEvent
from ..rank.crash.stacks import users_line
from ..rank.lifecycle.startup import JOINED, SAMPLE_SECONDS, SUFFIX

SETTLED_SECONDS = 2.0
"""A process whose stack has not changed for this long has come to a stop, which is reported."""
MIN_SPACING, MAX_SPACING, SPACING_SHARE = 2.0, 30.0, 0.1
"""Reports come this share of the time since the last such stop apart, within these limits."""
REPORTS_PER_SECOND = 250
"""The most that all of a job's hosts send together."""
MAX_POLL_SECONDS = 3.0
"""A longer gap between two polls may be a suspension, which is no idle time."""
IDLE_CORES, IDLE_BYTES_PER_SECOND = 0.01, 250
"""What a process may use while it only polls, as for a lock."""
MIN_WORK = 5.0
"""Use beyond that is progress once it equals this many seconds of polling."""
MAX_FRAMES, MAX_LINE_LENGTH = 30, 200
"""A report must fit in a handshake."""
FROZEN_SECONDS = 5.0
"""A file this old is not being kept up to date, as during a native call that holds the GIL."""

UNPATCHED_RENDEZVOUS = {
    "jax.distributed.initialize": r"jax/_src/distributed\.py:\d+ in initialize$",
    "xgboost.collective.init": r"xgboost/collective\.py:\d+ in init$",
}
COLLECTIVE = re.compile(
    r"(torch/distributed/(?!checkpoint)|torch/nn/parallel/|horovod/|gen_collective_ops).* in \w"
)
LAUNCHER = re.compile(r"torch/distributed/(run|launch)\.py:")
DDP_CONSTRUCTOR = re.compile(r"torch/nn/parallel/distributed\.py:\d+ in __init__$")


def waits_in(stack: list[str]) -> str:
    """The call in which a process with this stack waits for other ranks, or "" if it doesn't."""
    for name, pattern in UNPATCHED_RENDEZVOUS.items():
        if any(re.search(pattern, line) for line in stack):
            return name
    if not stack or not COLLECTIVE.search(stack[-1]):
        return ""
    if any(map(DDP_CONSTRUCTOR.search, stack)):
        return "DistributedDataParallel()"
    return stack[-1].rpartition(" in ")[2]


class IdleTimer:
    """Measures for how long a process has used no more CPU and I/O than polling takes."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self._work = 0.0
        self._surplus = 0.0

    def update(self, cpu_seconds: float, io_bytes: float, elapsed: float) -> None:
        """Take the totals so far, `elapsed` seconds after the last ones."""
        work = cpu_seconds / IDLE_CORES + io_bytes / IDLE_BYTES_PER_SECOND
        self._surplus = max(self._surplus + abs(work - self._work) - elapsed, 0.0)
        self._work = work
        self.seconds += elapsed
        if self._surplus >= MIN_WORK:
            self.seconds = self._surplus = 0.0


class StartingProcess:
    """What is known of one process that has a file."""

    def __init__(self, pid: int) -> None:
        self.process = psutil.Process(pid)
        self.ancestors = {parent.pid for parent in self.process.parents()}
        self.has_joined = False
        self.facts: dict[str, Any] = {}
        self.unchanged = 0.0
        """Seconds for which it has had this stack."""
        self.idle = IdleTimer()
        self._text = ""
        self._age = 0.0
        """Of its file."""

    def read(self, path: Path, elapsed: float) -> bool:
        """Read its file. Returns whether it has just come to a stop, or left one."""
        was_settled = self.unchanged >= SETTLED_SECONDS
        text = path.read_text()
        self._age = max(time.time() - path.stat().st_mtime, 0.0)
        self.unchanged += elapsed
        if text == JOINED:
            self.has_joined = True
        elif text != self._text:
            self._text, self.facts = text, ast.literal_eval(text)
            self.unchanged = min(self._age, elapsed) + SAMPLE_SECONDS / 2
        return was_settled != (self.unchanged >= SETTLED_SECONDS)

    def measure(self, children: Mapping[int, list[psutil.Process]], elapsed: float) -> None:
        """Raises if the file's writer is gone, or its pid is that of another namespace."""
        threads = {each.id: each.user_time + each.system_time for each in self.process.threads()}
        if self.facts["sampler"] not in threads:
            raise psutil.NoSuchProcess(self.process.pid)
        pollers = threads.keys() & {self.facts["sampler"], *self.facts.get("pollers", ())}
        pollers.discard(self.process.pid)
        cpu_seconds = -sum(threads[thread] for thread in pollers)
        io_bytes = -sum(_io_bytes(f"{self.process.pid}/task/{thread}") for thread in pollers)
        family = [self.process]
        for member in family:
            family += children.get(member.pid, ())
            with contextlib.suppress(psutil.Error):
                cpu_seconds += sum(member.cpu_times()[:4])  # with the children that have ended
                io_bytes += _io_bytes(str(member.pid))
        self.idle.update(cpu_seconds, io_bytes, elapsed)

    @property
    def is_rank(self) -> bool:
        """Whether it is certain to be one."""
        return self.has_joined or self.facts.get("in_group", False)

    def report(self) -> dict[str, Any]:
        facts, stack = self.facts, masked(self.facts["stack"])
        call = facts.get("rendezvous") or waits_in(stack)
        line = (users_line(stack) or "".join(stack[-1:]))[-MAX_LINE_LENGTH:]
        if self._age >= FROZEN_SECONDS and not call:
            line = f"a native call at or after {line}"
        return {
            "world": facts["world"],
            "trains": facts.get("trains", False) or call in UNPATCHED_RENDEZVOUS,
            "idle": round(self.idle.seconds, 1),
            "waits_in": call,
            "unchanged": round(self.unchanged, 1),
            "timeout": facts.get("timeout", 0.0),
            "line": line,
            "stack": [line[-MAX_LINE_LENGTH:] for line in stack[-MAX_FRAMES:]],
        }


def _io_bytes(task: str) -> int:
    """Bytes that a process or thread has read and written. psutil has no figure for a thread."""
    try:
        lines = Path("/proc", task, "io").read_text().splitlines()
    except OSError:
        return 0
    return sum(int(line.split()[1]) for line in lines if line.startswith(("rchar", "wchar")))


def not_ranks(processes: Mapping[int, StartingProcess]) -> set[int]:
    """The pids of those that have proved to be launchers or helpers.

    A process that starts ranks is a launcher, unless it joins them, as Lightning's first rank does.
    What a rank spawns, or starts with its own rank, is its helper.
    """
    found = set()
    for pid, each in processes.items():
        if any(map(LAUNCHER.search, each.facts.get("stack", ()))):
            found.add(pid)
        for ancestor in each.ancestors & processes.keys():
            above = processes[ancestor]
            has_its_rank = each.facts.get("rank") == above.facts.get("rank")
            is_helper = above.is_rank and (has_its_rank or each.facts.get("is_spawned"))
            found.add(pid if is_helper else ancestor)
    return found


class StartupAgent:
    """A thread that reads the starting ranks' files once a second, and reports now and then."""

    def __init__(self, spool: str, tell: Callable[[ReportEvent], None]) -> None:
        self._folder = Path(spool)
        self._tell = tell
        self._processes: dict[int, StartingProcess] = {}
        self._ignored: set[int] = set()
        self._reported: dict[int, int] = {}
        """By pid, the rank as which it was last reported."""
        self._since_report = self._since_news = 0.0
        self._has_news = False
        self._stop = threading.Event()
        threading.Thread(target=self._run, name="startup", daemon=True).start()

    def stop(self) -> None:
        self._stop.set()

    def _run(self) -> None:
        last = time.monotonic()
        while not self._stop.wait(SAMPLE_SECONDS):
            before, last = last, time.monotonic()
            self._poll(min(last - before, MAX_POLL_SECONDS))

    def _poll(self, elapsed: float) -> None:
        self._read_files(elapsed)
        self._ignored = (self._ignored & self._processes.keys()) | not_ranks(self._processes)
        starting = [
            each
            for pid, each in self._processes.items()
            if not each.has_joined and (each.is_rank or pid not in self._ignored)
        ]
        self._report_gone({each.process.pid for each in starting})
        if not starting:
            self._since_report = self._since_news = 0.0
            return
        self._since_report += elapsed
        self._since_news += elapsed
        spacing = 0 if self._has_news else min(self._since_news * SPACING_SHARE, MAX_SPACING)
        world = max(each.facts["world"] for each in starting)
        spacing = max(spacing, MIN_SPACING, world / REPORTS_PER_SECOND)
        if self._since_report >= spacing:
            self._report_all(starting, valid_for=round(2 * spacing + MAX_POLL_SECONDS))

    def _read_files(self, elapsed: float) -> None:
        known, self._processes = self._processes, {}
        with contextlib.suppress(FileNotFoundError):  # the run has ended
            for path in self._folder.glob(f"*{SUFFIX}"):
                try:
                    pid = int(path.stem)
                    each = known.get(pid) or StartingProcess(pid)
                    if not each.process.is_running():
                        raise psutil.NoSuchProcess(pid)
                    if not each.has_joined and each.read(path, elapsed):
                        self._has_news, self._since_news = True, 0.0
                except psutil.NoSuchProcess:
                    path.unlink(missing_ok=True)
                except (psutil.Error, OSError, ValueError, SyntaxError):
                    continue
                else:
                    if each.facts or each.has_joined:
                        self._processes[pid] = each

    def _report(self, rank: int, pid: int, data: dict[str, Any]) -> None:
        place = {"host": socket.gethostname(), "pid": pid}
        self._tell(ReportEvent(kind="startup", rank=rank, data=place | data))

    def _report_gone(self, starting: Collection[int]) -> None:
        """Withdraw the reports on processes that are no longer starting ranks."""
        for pid in self._reported.keys() - starting:
            rank = self._reported.pop(pid)
            how = "ended"
            if pid in self._processes:
                how = "joined" if self._processes[pid].has_joined else "was no rank"
            self._report(rank, pid, {"gone": how})

    def _report_all(self, starting: list[StartingProcess], valid_for: float) -> None:
        children = defaultdict(list)
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                children[process.ppid()].append(process)
        facts = [each.facts for each in self._processes.values()]
        offsets = (own["rank"] - own["local_rank"] for own in facts if "local_rank" in own)
        first_rank = max(offsets, default=0)  # of this host, if one of its ranks has said
        for each in starting:
            with contextlib.suppress(psutil.Error):
                each.measure(children, self._since_report)
                rank = each.facts["rank"] + (0 if each.facts["world"] else first_rank)
                self._reported[each.process.pid] = rank
                self._report(rank, each.process.pid, each.report() | {"valid_for": valid_for})
        self._since_report, self._has_news = 0.0, False
