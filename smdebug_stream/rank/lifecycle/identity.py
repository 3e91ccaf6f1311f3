"""Works out this process's rank, and whether it really is that rank or only a helper of it.

The rank is looked up as late as possible, and only in libraries that the script has imported.

Helpers (a data loader's workers, a pool, a script that evaluates checkpoints) inherit the rank's
environment variables, often run the top of its script again, and may call a model before the rank
itself does. Only two things tell them from the rank: they descend from another process that
records, and they end no training step.
"""

from __future__ import annotations

import contextlib
import functools
import multiprocessing
import os
import socket
import sys
import time
from pathlib import Path

import psutil

from ...protocol import sagemaker
from ...protocol.link import try_lock
from ...protocol.messages import Identity
from .. import environment

_LIBRARIES = (
    ("horovod.torch", "rank", "size"),
    ("horovod.tensorflow", "rank", "size"),
    ("horovod.mxnet", "rank", "size"),
    ("smdistributed.dataparallel.torch.distributed", "get_rank", "get_world_size"),
    ("smdistributed.dataparallel.tensorflow", "rank", "size"),
    ("xgboost.collective", "get_rank", "get_world_size"),
)
_IMPORTED = time.time()


def is_elastic_horovod() -> bool:
    return os.environ.get("HOROVOD_ELASTIC") == "1"


def from_libraries() -> tuple[int, int] | None:
    """The rank and the world size, if a distributed library has been initialised."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    jax = sys.modules.get("jax")
    if jax and "smdebug_stream.jax" in sys.modules and jax.distributed.is_initialized():
        return jax.process_index(), jax.process_count()
    for name, get_rank, get_size in _LIBRARIES:
        with contextlib.suppress(Exception):  # not imported, or not initialised
            library = sys.modules[name]
            if hasattr(library, "is_initialized") and not library.is_initialized():
                continue
            world = int(getattr(library, get_size)())
            may_have_shrunk = name.startswith("horovod.") and is_elastic_horovod()
            if world > 1 or may_have_shrunk:  # its variables are still those of the first world
                return int(getattr(library, get_rank)()), world
    return None


def _from_sagemaker() -> tuple[int, int] | None:
    """Use the host's index, since without a launcher each host runs the script once."""
    cluster = sagemaker.cluster()
    return (cluster.hosts.index(cluster.here), len(cluster.hosts)) if cluster else None


def _generation() -> str:
    """A label that changes when the launcher restarts the job.

    Elastic Horovod tells a new worker no count of restarts, and may give it a lost host's rank.
    With a label for each host, the bus takes that for a restart, and not for a second job.
    """
    if is_elastic_horovod():
        return f"elastic on {socket.gethostname()}"
    return os.environ.get("TORCHELASTIC_RESTART_COUNT", "")


def who_am_i() -> Identity:
    rank, world = from_libraries() or environment.rank_and_world() or _from_sagemaker() or (0, 1)
    return Identity(
        incarnation=os.urandom(8).hex(),
        rank=rank,
        world=world,
        generation=_generation(),
        host=socket.gethostname(),
        pid=os.getpid(),
        started=_IMPORTED,
        age=_age(),
    )


def _age() -> float:
    with contextlib.suppress(psutil.Error, OSError):
        return round(max(_IMPORTED - psutil.Process().create_time(), 0.0), 2)
    return 0.0


def is_loader_worker() -> bool:
    data = sys.modules.get("torch.utils.data")
    return data is not None and data.get_worker_info() is not None


def is_importing_parents_script() -> bool:
    """Whether this is a spawned child that is still importing its parent's main module."""
    return getattr(multiprocessing.current_process(), "_inheriting", False)


class RankLock:
    """A file lock, in the host's spool folder, that lets only one process record as a rank."""

    def __init__(self, spool: str) -> None:
        self._folder = Path(spool)
        self._rank_lock: int | None = None
        self._library_is_inherited = False
        with contextlib.suppress(OSError):
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._marker_file(os.getpid()).touch(mode=0o600)

    def may_be_helper(self) -> bool:
        """Whether this process may be a helper, in which case it joins only once it has trained."""
        has_joined_a_group = from_libraries() is not None
        if has_joined_a_group and not self._library_is_inherited:
            return False
        return any(os.path.exists(self._marker_file(pid)) for pid in _ancestors(os.getpid()))

    def take_rank(self, rank: int, role: str = "") -> bool:
        """Lock the rank. Returns False if another process of this host holds it."""
        try:
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            path = self._folder / f"claim-{rank}-{role.encode().hex()[:200]}".rstrip("-")
            self._rank_lock = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
            return try_lock(self._rank_lock)
        except OSError:
            return True

    def release(self) -> None:
        self.release_rank()
        with contextlib.suppress(OSError):
            self._marker_file(os.getpid()).unlink()

    def after_fork(self) -> None:
        """In a forked child, close the parent's lock, and note an inherited process group."""
        if self._rank_lock is None:
            self._library_is_inherited = from_libraries() is not None
        self.release_rank()

    def release_rank(self) -> None:
        lock, self._rank_lock = self._rank_lock, None
        if lock is not None:
            os.close(lock)

    def _marker_file(self, pid: int) -> Path:
        """The file that says that this process has a recorder."""
        return self._folder / f"recorder-{pid}"


@functools.cache
def _ancestors(pid: int) -> list[int]:
    try:
        return [parent.pid for parent in psutil.Process(pid).parents()]
    except psutil.Error:
        return [os.getppid()]
