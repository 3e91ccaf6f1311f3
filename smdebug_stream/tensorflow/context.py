"""Tells in which TensorFlow graph, replica and distribution strategy the calling code runs."""

from __future__ import annotations

from typing import Any

import tensorflow as tf
from tensorflow.python.eager import record
from tensorflow.python.ops import control_flow_util
from tensorflow.python.saved_model import save_context

_LOCAL_STRATEGIES = ("Default", "OneDevice", "Mirrored", "CollectiveAllReduce")
"""Parts of the class names of the strategies that run each step in this process."""
_ALLREDUCE_MODULES = ("horovod.", "smdistributed.")


# Replicas and strategies


def _replica_context() -> Any:
    return tf.distribute.get_replica_context() if tf.distribute.has_strategy() else None


def local_replicas() -> int:
    """How many replicas of this process run the present code. Outside `strategy.run`, one."""
    replica = _replica_context()
    return 1 if replica is None else len(replica.strategy.extended.worker_devices)


def replica_index() -> int:
    """The index of this replica among those of this process."""
    count = local_replicas()
    return 0 if count == 1 else int(_replica_context()._replica_id) % count


def is_first_replica() -> bool:
    return replica_index() == 0


def is_last_replica() -> bool:
    return replica_index() == local_replicas() - 1


def replicas_in_sync() -> int:
    """The number of replicas in all processes."""
    return int(tf.distribute.get_strategy().num_replicas_in_sync)


def spans_processes() -> bool:
    return replicas_in_sync() > local_replicas()


def runs_elsewhere() -> bool:
    """Whether steps run on workers that have no Python, such as TPUs and parameter servers."""
    strategy = type(tf.distribute.get_strategy()).__name__
    return not any(name in strategy for name in _LOCAL_STRATEGIES)


def is_allreduce_wrapper(thing: Any) -> bool:
    """Whether this tape or optimizer is one of Horovod's or SMDDP's."""
    return any(cls.__module__.startswith(_ALLREDUCE_MODULES) for cls in type(thing).__mro__)


# Graphs and tapes


def graph() -> Any:
    """The graph that is being traced."""
    return tf.compat.v1.get_default_graph()


def in_xla() -> bool:
    return not tf.executing_eagerly() and control_flow_util.GraphOrParentsInXlaContext(graph())


def is_exported() -> bool:
    """Whether the graph is for a SavedModel or a session, and so must hold no op of ours."""
    if tf.executing_eagerly():
        return False
    return save_context.in_save_context() or not tf.inside_function()


def tape_is_recording() -> bool:
    return bool(record.could_possibly_record())


def is_in_current_graph(tensor: Any) -> bool:
    """Whether it is a numeric tensor of the current graph, and not of a loop or function in it."""
    if not isinstance(tensor, tf.Tensor):
        return False
    if not (tensor.dtype.is_numeric or tensor.dtype.is_bool):
        return False
    if not tf.is_symbolic_tensor(tensor):
        return True
    return not tf.executing_eagerly() and tensor.graph is graph()
