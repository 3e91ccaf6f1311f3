"""The messages between a shard and the merge actor."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from msgspec import Struct

from ...events.catalog import TensorInfo
from ...events.records import Event
from ...events.shard_steps import ShardStep
from ...protocol.frames import Frame
from ...protocol.messages import Identity
from ..ingest.peers import Ack, RankLiveness


class ForwardedFrame(Struct):
    """A frame that the shard doesn't store itself, such as an event or a tensor."""

    incarnation: str
    frame: Frame


class ForwardedExit(Struct):
    """A host's report that a process has ended, and that all its spooled frames were sent."""

    incarnation: str
    time: float


class ForwardedPromise(Struct):
    """A rank's reply to a stop request: the first step at which it can stop."""

    rank: int
    step: int


class ForwardedFault(Struct):
    """An error in the shard, which the merge actor is to report in the run."""

    where: str
    error: str


Forwarded = ForwardedFrame | ForwardedExit | ForwardedPromise | ForwardedFault | Event

Admission = tuple[int, int, set[int], float | None, Ack]
"""A process's `attempt`, `through`, `beyond` and `ended`, and its acknowledgement. The shard has
the rest of its `Member`, which would take five times as long to send."""


class QueryFailure(Struct):
    """The error that the merge actor met while it answered a shard's query."""

    error: Exception
    traceback: str


ShardQuery = Identity | list[TensorInfo]
"""A process that wants to join the run, or tensors that need their indices in the run's catalog."""
ShardQueryResult = Admission | list[int] | QueryFailure


@dataclass
class Delivery:
    """All that a shard has received since it was last polled.

    The merge actor applies the fields in this order. So a rank's steps follow its events, and
    precede its exit.
    """

    before: list[Forwarded] = field(default_factory=list)
    bundles: list[ShardStep] = field(default_factory=list)
    after: list[Forwarded] = field(default_factory=list)
    presence: dict[str, bool] = field(default_factory=dict)
    """Whether each process that has come or gone is connected now."""
    queries: list[ShardQuery] = field(default_factory=list)
    """The merge actor sends their answers with its next poll."""

    frames_from_spools: int = 0
    liveness: dict[int, RankLiveness] = field(default_factory=dict)
    is_buffer_full: bool = False


class StepPlacement(NamedTuple):
    """Tells a shard where a merged step is in the stream, and what else it needs to store it."""

    bundles: list[int]
    position: int
    time: float
    part: Literal["main", "late"]
    missing: str
