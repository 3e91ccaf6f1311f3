"""Which rank this process is. It is asked late, and of libraries that the script itself has imported."""

from __future__ import annotations

import os
import socket
import sys
import time

from ..events.frames import Identity

_VARIABLES = (
    ("RANK", "WORLD_SIZE"),
    ("HOROVOD_RANK", "HOROVOD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)
_IMPORTED = time.time()


def _from_libraries() -> tuple[int, int] | None:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return None


def _from_variables() -> tuple[int, int] | None:
    for rank_name, world_name in _VARIABLES:
        rank, world = os.environ.get(rank_name, ""), os.environ.get(world_name, "")
        if rank.isdecimal() and world.isdecimal() and int(rank) < int(world):
            return int(rank), int(world)
    return None


def who_am_i() -> Identity:
    rank, world = _from_libraries() or _from_variables() or (0, 1)
    return Identity(
        incarnation=os.urandom(8).hex(),
        rank=rank,
        world=world,
        generation=os.environ.get("TORCHELASTIC_RESTART_COUNT", ""),
        host=socket.gethostname(),
        pid=os.getpid(),
        started=_IMPORTED,
    )
