"""It has rank and size, and no get_rank or get_world_size."""

import horovod.tensorflow as _hvd

init, rank, size, broadcast_variables = _hvd.init, _hvd.rank, _hvd.size, _hvd.broadcast_variables


def DistributedGradientTape(tape):
    distributed = _hvd.DistributedGradientTape(tape)
    type(distributed).__module__ = __name__
    return distributed
