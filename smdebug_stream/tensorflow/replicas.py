"""Which ranks train replicas of this model, and which tensors must be equal on them."""

from __future__ import annotations

from typing import Any

from ..rank.horovod import group_of
from ..rank.recorder import Recorder
from . import context, names
from .items import NamedTensor


class Replicas:
    """Learns which ranks are data-parallel replicas, and which tensors must be equal on them."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._exchanging = False
        """Whether gradients have been seen to be exchanged between processes."""
        self._process_set: Any = None
        """Horovod's process set, whose ranks change at an elastic reset. None means all ranks."""
        self._local: set[int] = set()
        """The ids of the variables that Horovod was told to leave out of the exchange."""
        self.weights_agree = True
        """False during Horovod's first step, since scripts broadcast the weights after it."""

    def learn_from(self, exchanger: Any) -> None:
        """Inspect a tape or an optimizer, which may be one of Horovod's or SMDDP's."""
        if context.is_allreduce_wrapper(exchanger):
            if not self._exchanging:
                self.weights_agree = False
            self._exchanging = True
            self._process_set = getattr(exchanger, "process_set", None)
            self._local.update(map(id, _local_variables(exchanger)))
        elif context.spans_processes():
            self._exchanging = True
            self._process_set = None

    def is_replicated(self, variable: Any) -> bool:
        """Whether the replicas keep this variable equal."""
        return id(names.underlying(variable)) not in self._local

    def tell_recorder(self) -> None:
        """Set the data-parallel group. Call it as a step begins, when the world size is known."""
        if self._exchanging and (world := self._recorder.start().world) > 1:
            self._recorder.data_group = group_of(self._process_set, world)

    def group_of(self, item: NamedTensor) -> str:
        """The ranks on which an item must be equal, or "" if there are none."""
        if not item.replicated or (item.collection == "weights" and not self.weights_agree):
            return ""
        return self._recorder.declared_group or self._recorder.data_group


def _local_variables(exchanger: Any) -> list[Any]:
    """The variables that Horovod leaves out of the all-reduce.

    An optimizer that accumulates several backward passes keeps them on its aggregation helper.
    """
    of_a_tape = getattr(exchanger, "_local_sources", ())
    holder = getattr(exchanger, "_agg_helper", None) or exchanger
    of_an_optimizer = getattr(holder, "_local_vars", ())
    return [reference.deref() for reference in (*of_a_tape, *of_an_optimizer)]
