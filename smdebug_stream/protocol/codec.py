"""Converts the stream's records to and from the messages that carry them to the bus's consumers.

A message's sequence number is its record's position. Runs on disk have a format of their own.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Literal

import msgspec
import numpy as np
from msgspec import Struct

from ..events.digest import rows_in
from ..events.records import (
    Alert,
    CatalogRecord,
    DigestRecord,
    Event,
    Metric,
    Record,
    Report,
    StepKey,
    StepRecord,
    TensorChunk,
)
from . import wire
from .wire import Kind

_WITHOUT_BODY = {
    CatalogRecord: Kind.CATALOG,
    Event: Kind.EVENT,
    Alert: Kind.ALERT,
    Metric: Kind.METRIC,
}
_TYPE_OF: dict[int, type] = {kind: record for record, kind in _WITHOUT_BODY.items()}


class _MergedHead(Struct):
    """A `StepRecord` but for its rows, which are the message's body."""

    key: StepKey
    time: float
    world: int
    part: Literal["main", "late", "follow"]
    reports: list[Report]
    counts: list[int]


class _SentDigest(Struct):
    """A `DigestRecord` but for its rows and excerpts, which are the message's body."""

    key: StepKey
    time: float
    world: int


def encode(record: Record, position: int = 0) -> bytes:
    if isinstance(record, StepRecord):
        counts = record.counts.tolist()
        head = _MergedHead(
            record.key, record.time, record.world, record.part, record.reports, counts
        )
        return wire.encode(Kind.STEP, head, wire.pack_rows(record.rows), position)
    if isinstance(record, DigestRecord):
        place = _SentDigest(record.key, record.time, record.world)
        body = msgspec.msgpack.encode((record.merged.tobytes(), record.excerpts))
        return wire.encode(Kind.DIGEST, place, body, position)
    if isinstance(record, TensorChunk):
        fields = {name: value for name, value in vars(record).items() if name != "data"}
        return wire.encode(Kind.TENSOR, fields, record.data, position)
    return wire.encode(_WITHOUT_BODY[type(record)], record, seq=position)


def decode(packet: wire.Packet) -> Record:
    if packet.kind == Kind.STEP:
        head: _MergedHead = packet.read(_MergedHead)
        return StepRecord(
            key=head.key,
            time=head.time,
            world=head.world,
            part=head.part,
            reports=head.reports,
            counts=np.array(head.counts, dtype=np.int64),
            rows=wire.unpack_rows(packet.body),
        )
    if packet.kind == Kind.DIGEST:
        place: _SentDigest = packet.read(_SentDigest)
        merged, excerpts = msgspec.msgpack.decode(packet.body, type=tuple[bytes, list[bytes]])
        fields = msgspec.structs.asdict(place)
        return DigestRecord(**fields, merged=rows_in(merged), excerpts=excerpts)
    if packet.kind == Kind.TENSOR:
        return replace(packet.read(TensorChunk), data=packet.body)
    if packet.kind not in _TYPE_OF:
        raise wire.WireError(f"a message of kind {packet.kind} is not a record")
    return packet.read(_TYPE_OF[packet.kind])
