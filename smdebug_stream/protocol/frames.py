"""Validates the numbered messages (*frames*) that a rank sends, and converts them for the merge.

Times are moved to the bus's clock, and tensor indices from the rank's catalog to the run's.
"""

from __future__ import annotations

import time
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import msgspec
import numpy as np

from ..events import rows as R
from ..events.field_types import MAX_COUNT
from ..events.ranks import from_label
from ..events.records import Report, TensorChunk, json_safe
from ..events.serialization import to_builtins
from . import wire
from .checkpoints import CheckpointData
from .messages import RANK_EVENTS, ChunkHead, EventHead, SpansData, StepHead, SystemData
from .wire import Kind, Packet, WireError


class StepFrame(msgspec.Struct, frozen=True, kw_only=True, eq=False, gc=False):
    """One rank's statistics and timings for one step.

    It also shows that the rank has finished all steps of this mode up to this one, unless `follows`
    is set: then it only adds values that were saved after the step had ended.
    """

    seq: int
    mode: str
    step: int
    batch: int = 0
    follows: bool = False
    report: Report
    rows: R.Array


@dataclass(frozen=True, kw_only=True)
class EventFrame:
    """An event that a rank has sent, such as its exit or a profile."""

    seq: int
    kind: str
    time: float
    step: int | None = None
    data: dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class TensorFrame:
    """A chunk of a full tensor that a rank has sent."""

    seq: int
    chunk: TensorChunk


@dataclass(frozen=True, kw_only=True)
class ExcludedFrame:
    """A placeholder for a tensor that the configuration excludes. It only uses up its number."""

    seq: int


Frame = StepFrame | EventFrame | TensorFrame | ExcludedFrame

LEFT_OUT = -1
"""In place of an index in the run's catalog: the tensor's rows are dropped."""
_reported = attrgetter(*Report._fields[2:])
"""Takes the fields of a `Report` after `rank` and `start` from a `StepHead`."""
_BITS_OF_MAX_COUNT = np.float64(MAX_COUNT).view(np.uint64)
"""A float that is negative or NaN has higher bits than any count."""


def parse_frame(packet: Packet, rank: int, entries: R.Array, clock_offset: float) -> Frame:
    """Check and convert a frame, or raise `WireError`. `entries` maps the rank's catalog."""
    if packet.kind == Kind.STEP:
        return _step(packet, rank, entries, clock_offset)
    if packet.kind == Kind.EVENT:
        return _event(packet, clock_offset)
    if packet.kind == Kind.TENSOR:
        return _tensor(packet)
    raise WireError(f"a rank may not send a message of kind {packet.kind}")


def in_place_of(seq: int) -> EventFrame:
    """An event that counts a frame as dropped. It takes the frame's number, so the rank goes on."""
    data = {"frames": 1, "why": "the bus could not use them"}
    return EventFrame(seq=seq, kind="dropped", time=time.time(), data=data)


def check_label(label: str) -> None:
    try:
        from_label(label)
    except ValueError as error:
        raise WireError(f"{label!r:.60} is no set of ranks: {error!s:.100}") from None


def _step(packet: Packet, rank: int, entries: R.Array, clock_offset: float) -> StepFrame:
    head: StepHead = packet.read(StepHead)
    check_label(head.data_group)
    return StepFrame(
        seq=packet.seq,
        mode=head.mode,
        step=head.step,
        batch=head.batch,
        follows=head.follows,
        report=Report(rank, head.start + clock_offset, *_reported(head)),
        rows=_rows_in_the_runs_catalog(packet.body, entries),
    )


def _rows_in_the_runs_catalog(body: bytes, entries: R.Array) -> R.Array:
    """Map the rows to the run's catalog. The result is column-major, for summing and storing."""
    cells = wire.unpack_rows(body).T.copy()
    if not cells.size:
        return cells.T
    if np.maximum.reduce(cells[: R.ZEROS + 1].view(np.uint64), None) >= _BITS_OF_MAX_COUNT:
        raise WireError("a step has an impossible count")
    try:
        indices = entries.take(cells[R.ENTRY].astype(np.int64))
    except IndexError:
        raise WireError("a step names a tensor that is not in the rank's catalog") from None
    cells[R.ENTRY] = indices
    is_left_out = indices == LEFT_OUT
    return cells.T[~is_left_out] if np.count_nonzero(is_left_out) else cells.T


def _event(packet: Packet, clock_offset: float) -> EventFrame:
    head: EventHead = packet.read(EventHead)
    if head.kind not in RANK_EVENTS:
        raise WireError(f"a rank may not send an event of the kind {head.kind!r}")
    if head.kind == "spans":
        spans = wire.typed(head.data, SpansData).spans
        for span in spans:
            span.start += clock_offset
            span.args = json_safe(span.args)
        data = {"spans": to_builtins(spans)}
    elif head.kind == "system":
        data = to_builtins(wire.typed(head.data, SystemData))
    elif head.kind == "checkpoint":
        data = json_safe(to_builtins(wire.typed(head.data, CheckpointData)))
    else:
        data = json_safe(head.data)
    when = head.time + clock_offset
    return EventFrame(seq=packet.seq, kind=head.kind, time=when, step=head.step, data=data)


def _tensor(packet: Packet) -> TensorFrame:
    head: ChunkHead = packet.read(ChunkHead)
    if not _holds_numbers_or_text(head.stored_as):
        raise WireError("a tensor must hold numbers or text")
    chunk = TensorChunk(**msgspec.structs.asdict(head), data=packet.body)
    return TensorFrame(seq=packet.seq, chunk=chunk)


def _holds_numbers_or_text(type_name: str) -> bool:
    try:
        return np.dtype(type_name).kind in "biufcSU"
    except (TypeError, ValueError):
        return False
