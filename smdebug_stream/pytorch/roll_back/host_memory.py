"""The host memory that holds a snapshot, and the check that there is room for it."""

from __future__ import annotations

import mmap
import os

import torch

from ...errors import Error
from ...protocol.disk import in_units
from ...rank.step.process_stats import memory_left
from ..tensors import streams

ALIGNMENT = 64
USABLE_SHARE = 0.8
"""Of the host's free memory. The job itself may still grow."""
LOCAL_SIZE_VARIABLES = (
    "LOCAL_WORLD_SIZE",
    "HOROVOD_LOCAL_SIZE",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "MPI_LOCALNRANKS",
    "SLURM_NTASKS_PER_NODE",
)


class NoRoom(Error):
    """The host has too little free memory for the snapshots."""


def size_of(tensors: list[torch.Tensor]) -> int:
    return sum(_aligned(each.nbytes) for each in tensors)


def check_room(more_bytes: int, world: int) -> None:
    """Raise `NoRoom` unless each rank of this host can take so many more bytes."""
    ranks, left = _ranks_on_this_host(world), memory_left()
    if more_bytes * ranks > USABLE_SHARE * left:
        whose = f"its {ranks} ranks need" if ranks > 1 else "its rank needs"
        raise NoRoom(
            f"the host has {in_units(left)} of memory free, and {whose}"
            f" {in_units(more_bytes * ranks)} more for snapshots"
        )


class HostBuffer:
    """One block of memory for one snapshot, which the next reuses.

    It is a shared mapping, so that forking a loader's workers doesn't double it. torch's own pinned
    memory is not used, since that rounds each size up to a power of two.
    """

    def __init__(self) -> None:
        self._memory = torch.empty(0, dtype=torch.uint8, device="cpu")
        self._is_pinned = False

    @property
    def size(self) -> int:
        return self._memory.numel()

    def copy(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        """Copy tensors here. A GPU's are only queued, in the script's own stream."""
        size = size_of(tensors)
        if size > self.size:
            self.free()
            self._memory = torch.frombuffer(mmap.mmap(-1, size), dtype=torch.uint8)
            if any(streams.gpu_of(each) is not None for each in tensors):
                streams.pin(self._memory)
                self._is_pinned = True
        copies, start = [], 0
        for tensor in tensors:
            cells = self._memory[start : start + tensor.nbytes].view(tensor.dtype)
            dense = tensor if tensor.is_contiguous() else torch.empty_like(tensor, device="meta")
            copy = cells.as_strided(tensor.shape, dense.stride())
            copies.append(copy.copy_(tensor, non_blocking=self._is_pinned))
            start += _aligned(tensor.nbytes)
        return copies

    def free(self) -> None:
        if self._is_pinned:
            streams.unpin(self._memory)
        self._memory, self._is_pinned = self._memory.new_empty(0), False


def _aligned(size: int) -> int:
    return size + -size % ALIGNMENT


def _ranks_on_this_host(world: int) -> int:
    for name in LOCAL_SIZE_VARIABLES:
        if os.environ.get(name, "").isdecimal():
            return int(os.environ[name])
    return min(world, torch.cuda.device_count() or world)
