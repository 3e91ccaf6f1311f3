"""Before 1.4. It leaves torch.distributed uninitialised, as the real one does."""

import horovod.torch.mpi_ops as _ops
from horovod.torch.mpi_ops import init as _init

_started = False


def init_process_group():
    global _started
    _init()
    _started = True


def is_initialized():
    return _started


def get_rank():
    return _ops.rank()


def get_world_size():
    return _ops.size()


def all_reduce(tensor):
    _ops.allreduce_(tensor, op=_ops.Sum)


def broadcast(tensor, src=0):
    _ops.broadcast_(tensor, src)
