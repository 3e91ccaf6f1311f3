"""Shows where a rank is from the start of its process until its first forward pass.

A rank joins the run at that pass, and has no heartbeats before it. So a thread keeps its stack in a
file in the spool folder, which the host's `StartupAgent` reads. Only a process that looks like a
rank gets the thread: it has a rank's variables and is the first process to have them, or
`torch.multiprocessing.spawn` started it, or it begins a rendezvous, or it makes an optimizer.

The thread imports nothing and takes no lock, since the script may fork at any moment. It blocks all
signals, and `threading` doesn't list it.
"""

from __future__ import annotations

import _thread
import contextlib
import functools
import os
import sys
from time import sleep
from typing import Any

from ... import PACKAGE_FOLDER
from .. import environment, patching

SUFFIX = ".startup"
"""A file is named by its pid. It holds a dict as Python writes one, or `JOINED`."""
JOINED = "joined"
SAMPLE_SECONDS = 1.0
MAX_FRAMES = 200
RENDEZVOUS = {
    "startup.torch": "init_process_group",
    "startup.horovod": "hvd.init",
    "startup.tensorflow": "MultiWorkerMirroredStrategy()",
}
"""The calls in which the ranks first meet, by their rows in the table of patches."""
TORCH_TIMEOUT, NCCL_TIMEOUT = 1800.0, 600.0
"""The defaults of `init_process_group`."""
_CLAIMED = "_SMDEBUG_STREAM_RANK"
"""Tells a rank's helpers, which inherit its variables, that those are taken."""
_INIT_ARGUMENTS = ("backend", "init_method", "timeout", "world_size", "rank")

_start_thread, _thread_id = _thread.start_new_thread, _thread.get_ident  # gevent replaces these


class StackSampler:
    """The thread of one process, and what it knows of the process's place in the job."""

    def __init__(self, folder: str) -> None:
        self.pid = os.getpid()
        self.thread = self._first_thread = _thread_id()
        """The thread whose stack is wanted."""
        self.facts: dict[str, Any] = {}
        """While its `world` is 0, its `rank` is only its number on this host."""
        self.has_joined = False
        self._native_id = _thread.get_native_id()
        """The sampler's own, once it runs."""
        self._written = ""
        self._path = os.path.join(folder, f"{self.pid}{SUFFIX}")

    def start(self) -> None:
        signals: Any = sys.modules["_signal"]  # `signal` takes long to import
        mask = signals.pthread_sigmask(signals.SIG_BLOCK, signals.valid_signals())
        try:
            _start_thread(self._run, ())
        except RuntimeError:  # there is a limit on threads, so leave no stack to grow stale
            self.has_joined = True
        finally:
            signals.pthread_sigmask(signals.SIG_SETMASK, mask)

    def _run(self) -> None:
        self._native_id = _thread.get_native_id()
        with contextlib.suppress(Exception):  # as on a full disk, or once the run has ended
            while self._written != JOINED:
                sleep(SAMPLE_SECONDS)
                self.sample()

    def sample(self) -> None:
        """Bring the file up to date. If its time lags, some call has held the GIL since."""
        own = {"sampler": self._native_id}
        text = JOINED if self.has_joined else ascii(self.facts | own | self._stack())
        if text == self._written:
            os.utime(self._path)
        else:
            self._write(text)
            self._written = text

    def _stack(self) -> dict[str, list[str]]:
        frames = sys._current_frames()
        frame = frames.get(self.thread) or frames.get(self._first_thread)
        del frames  # which holds this call's own frame, and so would be freed only by the collector
        lines: list[str] = []
        while frame and len(lines) < MAX_FRAMES:
            code = frame.f_code
            if not code.co_filename.startswith(PACKAGE_FOLDER):
                lines.append(f"{code.co_filename}:{frame.f_lineno} in {code.co_name}")
            frame = frame.f_back
        return {"stack": lines[::-1]}

    def _write(self, text: str) -> None:
        draft = f"{self._path}-{_thread_id()}"
        descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
        try:
            os.write(descriptor, text.encode())
        finally:
            os.close(descriptor)
        os.replace(draft, self._path)


_sampler: StackSampler | None = None


def install() -> None:
    """Call as the process starts."""
    if sys.platform != "linux":
        return
    for row, name in RENDEZVOUS.items():
        patching.apply(row, functools.partial(_as_rendezvous, name))
    patching.call_before("startup.spawn", _on_spawn)
    place = environment.rank_and_world()
    local_rank = os.environ.get("LOCAL_RANK", "")
    if os.environ.get(_CLAIMED) == _claim():
        return
    if place and place[1] > 1:
        _watch(rank=place[0], world=place[1])
    elif local_rank.isdecimal() and not place:  # as Lightning starts its other ranks
        _watch(rank=int(local_rank), local_rank=int(local_rank), world=0)


def expect_training() -> None:
    """Call when the process has made an optimizer."""
    if _own_sampler():
        _watch(trains=True)
    elif sys.platform == "linux" and _CLAIMED not in os.environ:
        rank, world = environment.rank_and_world() or (0, 1)
        _watch(rank=rank, world=world, trains=True)


def stop() -> None:
    """Call when the process has joined the run."""
    if sampler := _own_sampler():
        sampler.has_joined = True


def _own_sampler() -> StackSampler | None:
    """A forked child has its parent's, but not the thread."""
    return _sampler if _sampler and _sampler.pid == os.getpid() else None


def _claim() -> str:
    """Under Slurm or Kubeflow, torchrun may have a rank's variables, but for LOCAL_RANK."""
    return f"{environment.rank_and_world()} {os.environ.get('LOCAL_RANK', '')}"


def _watch(**facts: Any) -> StackSampler | None:
    """Sample the calling thread from now on, and add to the facts about this process."""
    global _sampler
    sampler = _own_sampler()
    if sampler is None:
        folder = environment.spool_folder()
        if not folder:  # this host has no agent
            return None
        sampler = _sampler = StackSampler(folder)
        sampler.start()
    if os.environ.get(_CLAIMED) != _claim():  # the script may have set its variables since
        os.environ[_CLAIMED] = _claim()
    sampler.thread = _thread_id()
    sampler.facts = sampler.facts | facts
    return sampler


def _on_spawn(function: object, index: int, *others: object) -> None:
    _watch(rank=index, local_rank=index, world=0, is_spawned=True)


def _as_rendezvous(name: str, original: patching.Function) -> patching.Function:
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        with _Rendezvous(name, args, kwargs):
            return original(*args, **kwargs)

    return wrapper


class _Rendezvous:
    """Notes that the process waits for the others, and then the threads that this has started.

    Those poll the network whatever the script does, so their CPU time is no progress.
    """

    def __init__(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._name = name
        self._arguments = dict(zip(_INIT_ARGUMENTS, args, strict=False)) | kwargs
        self._threads_before: set[str] | None = None

    def __enter__(self) -> None:
        with contextlib.suppress(Exception):  # a wrong argument is for the library to refuse
            rank, world = environment.rank_and_world() or (0, 1)
            facts = {"rank": rank, "world": world, "trains": True, "in_group": True}
            if self._name == RENDEZVOUS["startup.torch"]:
                facts |= _torchs_facts(self._arguments)
            threads = set(os.listdir("/proc/self/task"))
            if facts["world"] > 1 and (sampler := _watch(**facts, rendezvous=self._name)):
                self._threads_before = threads
                sampler.sample()  # the call may hold the GIL

    def __exit__(self, *error: object) -> None:
        if self._threads_before is not None:
            _watch(rendezvous="")
            with contextlib.suppress(OSError):
                started = set(os.listdir("/proc/self/task")) - self._threads_before
                _watch(pollers=sorted(map(int, started)))


def _torchs_facts(given: dict[str, Any]) -> dict[str, Any]:
    """What the arguments of `init_process_group` say."""
    facts = {"timeout": NCCL_TIMEOUT if given.get("backend") == "nccl" else TORCH_TIMEOUT}
    if given.get("timeout") is not None:
        facts["timeout"] = float(given["timeout"].total_seconds())
    if given.get("rank", -1) >= 0 and given.get("world_size", -1) > 0:
        facts |= {"rank": int(given["rank"]), "world": int(given["world_size"])}
    return facts
