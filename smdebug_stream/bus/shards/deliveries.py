"""What passes between a shard and the merge actor."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from ...events.shard_steps import ShardStep
from ..ingest.peers import Ack, Survey

Call = tuple[str, tuple[Any, ...]]
"""The name of a method of the merge actor's intake, and its arguments."""


@dataclass
class Delivery:
    """It is taken in this order. So a rank's steps follow its events, and precede its exit."""

    before: list[Call] = field(default_factory=list)
    bundles: list[ShardStep] = field(default_factory=list)
    after: list[Call] = field(default_factory=list)
    presence: dict[str, bool] = field(default_factory=dict)
    """Whether each process that has come or gone is connected now."""
    questions: list[Call] = field(default_factory=list)
    """Their answers come with the next request for a delivery. An exception is one too."""

    frames_from_spools: int = 0
    surveys: dict[int, Survey] = field(default_factory=dict)
    is_short_of_room: bool = False


Admission = tuple[int, int, set[int], float | None, Ack]
"""A process's `attempt`, `through`, `beyond` and `ended`, and its receipt. The shard has the rest
of its `Member`, which would take five times as long to send."""


class StepPlacement(NamedTuple):
    """Where some of a shard's bundles are in the stream, and what it can't know of that record."""

    bundles: list[int]
    position: int
    time: float
    part: Literal["main", "late"]
    missing: str
