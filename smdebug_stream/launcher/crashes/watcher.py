"""Watches the process files of this host, and reports the processes that fail.

A rank's death goes into its exit event, which the spool agent sends. Any other process's failure is
a "crash" event. `rank/crash/process_file.py` describes the files.
"""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import threading
import time
from collections import Counter, deque
from pathlib import Path
from typing import Any, BinaryIO

import psutil

from ...errors import Error
from ...events.failure import Failure
from ...protocol.channel import ask
from ...protocol.link import Link, try_lock
from ...protocol.messages import Identity, ReportEvent
from ...rank.crash import host_errors, process_file
from ...rank.crash.process_state import ProcessState
from .evidence import ProcessRecord, read_record
from .exit_status import ExitStatus
from .host_monitor import GpuMonitor, OomMonitor

MAX_WAITED_FOR = 128
"""Each process that is waited for takes a thread and two descriptors. Others are polled, unless
they are ranks."""
MAX_CRASHES, MAX_HELPER_CRASHES = 1000, 20
MAX_EVENT_BYTES = 14_000
"""An event must fit in a handshake."""
MAX_TEXT_LENGTH = 300
"""The length to which texts are cut in an event that is too large."""
OOM_SAMPLE_SECONDS = 1.0
RETRY_SECONDS = 0.1
EVIDENCE_SECONDS, EVIDENCE_POLL_SECONDS = 5.0, 0.005


class CrashWatcher:
    """Waits for each process to end, with one thread for each, and then reports why it did."""

    def __init__(self, link: Link, stop: threading.Event) -> None:
        self._link = link
        self._folder = Path(link.spool)
        self._stop = stop
        self._lock = threading.Lock()
        self._watched: set[Path] = set()
        self._waited_for: dict[Path, Path | None] = {}
        """For the file of each living process that has a thread, its cgroup's OOM counter."""
        self._ended: deque[ProcessState] = deque(maxlen=MAX_WAITED_FOR)
        """The latest processes to end. A short-lived child may be found after its parent's end."""
        self._reported = Counter[bool]()
        """How many events were sent, by whether they are helpers'."""
        self._oom = OomMonitor(self._folder)
        self._sampled_at = 0.0
        self._gpu_thread: threading.Thread | None = None

    def poll(self) -> None:
        """Look for new processes."""
        with self._lock:
            present = set(self._files())
            self._watched &= present
        for path in present - self._watched:
            if len(self._watched) < MAX_WAITED_FOR or _has_ended(path):
                self._start_watching(path)
        if self._waited_for and time.monotonic() - self._sampled_at > OOM_SAMPLE_SECONDS:
            self._sample_oom_kills()

    def unreported(self) -> list[str]:
        """The names of the files of processes that have ended, and may need a "crash" event."""
        ended = [path for path in self._files() if _has_ended(path)]
        for path in ended:
            self._start_watching(path)
        states = {path.name: read_record(path).state for path in ended}
        return [name for name, state in states.items() if state and not state.get("incarnation")]

    def watch_rank(self, who: Identity) -> None:
        for path in self._files(who.pid):
            self._start_watching(path)

    def death_of(self, who: Identity) -> Failure:
        """The evidence about a rank whose spool has been released. Empty if it left in order."""
        deadline = time.monotonic() + EVIDENCE_SECONDS
        while path := self._file_of(who):
            record = read_record(path)
            if "ended" in record.state:
                return record.death()
            if time.monotonic() > deadline:  # as on a full disk
                return record.death() if record.state else {}
            self._start_watching(path)
            time.sleep(EVIDENCE_POLL_SECONDS)
        return {}

    def forget(self, who: Identity) -> None:
        """Remove the file of a rank that has died, once its exit event is stored."""
        if (path := self._file_of(who)) and _has_ended(path):
            path.unlink(missing_ok=True)

    def _files(self, pid: int | str = "*") -> list[Path]:
        try:
            return list(self._folder.glob(f"{pid}-*{process_file.SUFFIX}"))
        except OSError:  # the folder was removed just now, as the run ended
            return []

    def _file_of(self, who: Identity) -> Path | None:
        for path in self._files(who.pid):
            if read_record(path).state.get("incarnation") == who.incarnation:
                return path
        return None

    def _start_watching(self, path: Path) -> None:
        with self._lock, contextlib.suppress(RuntimeError):  # there is a limit on threads
            if path not in self._watched:
                threading.Thread(target=self._watch, args=(path,), daemon=True).start()
                self._watched.add(path)

    def _watch(self, path: Path) -> None:
        state: ProcessState = {}
        with contextlib.suppress(OSError, KeyError, Error):  # also a file that was cut short
            with open(os.open(path, os.O_RDWR | os.O_APPEND), "r+b", buffering=0) as file:
                state = ProcessRecord.parse(file.read()).state
                ancestors = _ancestors(state["parent"])
                at_start = self._states_of(ancestors)
                end = {} if "ended" in state else self._wait_for_the_end(file, path, state)
                file.seek(0)
                record = ProcessRecord.parse(file.read())
                state = record.state
                if end and "started" in state and path in self._waited_for:
                    end["host_errors"] = self._host_errors(path, state)
                state.update(end)
                with contextlib.suppress(OSError):
                    process_file.append(file.fileno(), end)
            self._ended.append(state)
            is_helper = _is_helper(state, *(self._states_of(ancestors) or at_start))
            rank = None if "actor" in state else state["rank"]  # its rank is another role's too
            if (crash := record.crash(is_helper)) and not self._report(*crash, rank):
                return
        self._waited_for.pop(path, None)
        if not state.get("incarnation"):
            with contextlib.suppress(OSError):
                path.unlink()

    def _wait_for_the_end(self, file: BinaryIO, path: Path, state: ProcessState) -> ProcessState:
        with contextlib.closing(ExitStatus(state["pid"])) as status:
            is_here = _has_open(state, file)
            if try_lock(file, fcntl.LOCK_SH):
                return {"ended": os.fstat(file.fileno()).st_mtime}
            self._waited_for[path] = host_errors.cgroup_counter(state["pid"]) if is_here else None
            self._sample_oom_kills()
            self._start_gpu_monitor()
            fcntl.lockf(file, fcntl.LOCK_SH)
            return {"status": status.read() if is_here else None, "ended": time.time()}

    def _host_errors(self, path: Path, state: ProcessState) -> Failure:
        self._sample_oom_kills()
        return host_errors.of_process(self._folder, state, self._waited_for[path])

    def _sample_oom_kills(self) -> None:
        self._sampled_at = time.monotonic()
        counters = filter(None, self._waited_for.copy().values())
        self._oom.sample({host_errors.host_counter(), *counters})

    def _start_gpu_monitor(self) -> None:
        with self._lock, contextlib.suppress(RuntimeError):
            if self._gpu_thread is None:
                self._gpu_thread = threading.Thread(
                    target=GpuMonitor.run, args=(self._folder, self._stop), name="gpus", daemon=True
                )
                self._gpu_thread.start()

    def _states_of(self, pids: list[int]) -> list[ProcessState]:
        """The states of those that are Python processes of the job."""
        return [state for pid in pids for state in self._states_of_one(pid) if "place" in state]

    def _states_of_one(self, pid: int) -> list[ProcessState]:
        in_files = [state for path in self._files(pid) if (state := read_record(path).state)]
        return in_files or [state for state in self._ended.copy() if state["pid"] == pid][-1:]

    def _report(self, when: float, failure: Failure, rank: int | None) -> bool:
        """Send a "crash" event. Returns False if the agent was stopped first."""
        is_helper = failure.get("helper", False)
        with self._lock:
            self._reported[is_helper] += 1
            if self._reported[is_helper] > (MAX_HELPER_CRASHES if is_helper else MAX_CRASHES):
                return True
        data = _fitting(dict(failure))
        while not ask(
            self._link, ReportEvent(kind="crash", data=data, rank=rank, ago=time.time() - when)
        ):
            if self._stop.wait(RETRY_SECONDS):
                return False
        return True


def _is_helper(state: ProcessState, *ancestors: ProcessState) -> bool:
    """Whether a process works for its parent. A launcher's workers don't: they are to be ranks."""
    if not ancestors or state["place"] != ancestors[0]["place"]:
        return False
    return not state["is_worker"] or "incarnation" in ancestors[0] or _is_helper(*ancestors)


def _ancestors(parent: int) -> list[int]:
    with contextlib.suppress(psutil.Error):
        return [parent, *(each.pid for each in psutil.Process(parent).parents())]
    return [parent]


def _has_open(state: ProcessState, file: BinaryIO) -> bool:
    """Whether the pid in a file names its process here too. It may be from another container."""
    with contextlib.suppress(OSError):
        theirs = os.stat(f"/proc/{state['pid']}/fd/{state['descriptor']}")
        return os.path.samestat(theirs, os.fstat(file.fileno()))
    return False


def _has_ended(path: Path) -> bool:
    with contextlib.suppress(OSError), path.open("rb") as file:
        return try_lock(file, fcntl.LOCK_SH)
    return False


def _fitting(data: dict[str, Any]) -> dict[str, Any]:
    """Shorten an event's data until it fits: first its texts, and then by whole fields."""
    if len(json.dumps(data)) > MAX_EVENT_BYTES:
        data = _with_short_texts(data)
    while len(json.dumps(data)) > MAX_EVENT_BYTES:
        del data[max(data, key=lambda name: len(json.dumps(data[name])))]
    return data


def _with_short_texts(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _with_short_texts(each) for name, each in value.items()}
    if isinstance(value, list):
        return [_with_short_texts(each) for each in value]
    return value[:MAX_TEXT_LENGTH] if isinstance(value, str) else value
