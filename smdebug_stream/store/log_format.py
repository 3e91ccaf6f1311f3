"""The byte format of the write-ahead log: converts records to the entries of a log file, and back.

The writer's segments and the shards' pieces both have this format. It is independent of the network
protocol, so either can change without the other. A file is a sequence of entries and a checksum. An
entry is a 24-byte header, a head, and a body:

    kind            head                                    body
    step            MessagePack: `_LoggedStep`              its rows, as float64 in one LZ4 frame
    digest          JSON: `_DigestHead`                     as in the table `digests`
    tensor chunk    JSON: its fields, but for `data`        `data`
    any other       JSON: its fields                        empty

Rows are stored column by column. Most columns repeat from rank to rank, so they compress to under a
third. A step's head holds only checked values, so it can use the faster MessagePack.

Fields are stored by name, but for those of `Report` and `StepKey`, which are stored in order. So a
new field comes last, and has a default. tests/unit/test_log_format.py pins the bytes.
"""

from __future__ import annotations

import dataclasses
import functools
import struct
from collections.abc import Callable
from typing import Literal, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa

from ..events import rows as R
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
from ..events.serialization import from_json, from_numpy, to_json
from .commit_metadata import Checkpoint, CommitMarker

Item = Record | Checkpoint | CommitMarker
"""What one entry holds."""

_HEADER = struct.Struct("<IIQQ")
"""The kind's code, the lengths of the head and of the body, and the position."""
_KINDS: dict[int, type] = {
    1: CatalogRecord,
    2: StepRecord,
    3: DigestRecord,
    4: TensorChunk,
    5: Event,
    6: Alert,
    7: Metric,
    8: Checkpoint,
    9: CommitMarker,
}
_CODES = {kind: code for code, kind in _KINDS.items()}
_LZ4 = pa.Codec("lz4", compression_level=-30)
"""An eighth larger than at the default level, in half the time."""


class LogEntry(NamedTuple):
    """One item of the log and its position in the stream. It is decoded only if it is read."""

    position: int
    kind: type
    """The item's class."""
    data: bytes | memoryview
    """The whole entry, as it is stored."""
    read: Callable[[], Item]


class _LoggedStep(msgspec.Struct, omit_defaults=True):
    """A stored `StepRecord` without its rows."""

    key: StepKey
    time: float
    world: int
    part: Literal["main", "late", "follow"]
    reports: list[Report]
    counts: list[int]
    missing: str | None = None


class _DigestHead(msgspec.Struct):
    """A stored `DigestRecord` without its rows and excerpts."""

    key: StepKey
    time: float
    world: int


def encode(item: Item, position: int) -> LogEntry:
    head, body = _head_and_body(item)
    header = _HEADER.pack(_CODES[type(item)], len(head), len(body), position)
    return LogEntry(position, type(item), b"".join((header, head, body)), lambda: item)


def read_entries(data: memoryview) -> list[LogEntry]:
    """Split a log file, less its checksum. Raises `ValueError` if it is not of this format."""
    entries = []
    while len(data) >= _HEADER.size:
        code, head_length, body_length, position = _HEADER.unpack_from(data)
        body_start = _HEADER.size + head_length
        end = body_start + body_length
        if code not in _KINDS or end > len(data):
            break
        head, body = data[_HEADER.size : body_start], data[body_start:end]
        read = functools.partial(_decode, _KINDS[code], head, body)
        entries.append(LogEntry(position, _KINDS[code], data[:end], read))
        data = data[end:]
    if data:
        raise ValueError("it has an entry that this version can't read")
    return entries


def _head_and_body(item: Item) -> tuple[bytes, bytes]:
    if isinstance(item, StepRecord):
        counts = item.counts.tolist()
        head = _LoggedStep(
            item.key, item.time, item.world, item.part, item.reports, counts, item.missing
        )
        body = _LZ4.compress(item.rows.ravel(order="F"), asbytes=True)
        return msgspec.msgpack.encode(head, enc_hook=from_numpy), body
    if isinstance(item, DigestRecord):
        return to_json(_DigestHead(item.key, item.time, item.world)), digest_data(item)
    if isinstance(item, TensorChunk):
        fields = {name: value for name, value in vars(item).items() if name != "data"}
        return to_json(fields), item.data
    return to_json(item), b""


def _decode(kind: type, head: memoryview, body: memoryview) -> Item:
    # Bodies are copied, so that rows are aligned, and no record keeps its whole segment in memory.
    if kind is StepRecord:
        fields = msgspec.structs.asdict(msgspec.msgpack.decode(head, type=_LoggedStep))
        counts = np.array(fields.pop("counts"), np.int64)
        columns = _LZ4.decompress(body, int(counts.sum()) * R.ABSENT.nbytes, asbytes=True)
        rows = np.frombuffer(columns).reshape(R.WIDTH, -1).T.copy()
        rows.flags.writeable = False
        return StepRecord(**fields, counts=counts, rows=rows)
    if kind is DigestRecord:
        digest = from_json(head, _DigestHead)
        return to_digest(digest.key, digest.time, digest.world, body)
    if kind is TensorChunk:
        return dataclasses.replace(from_json(head, TensorChunk), data=bytes(body))
    item: Item = from_json(head, kind)
    return item


def digest_data(record: DigestRecord) -> bytes:
    """A digest's rows and excerpts, as the log and the table `digests` store them."""
    return msgspec.msgpack.encode((record.merged.tobytes(), record.excerpts))


def to_digest(key: StepKey, time: float, world: int, data: bytes | memoryview) -> DigestRecord:
    merged, excerpts = msgspec.msgpack.decode(data, type=tuple[bytes, list[bytes]])
    return DigestRecord(key=key, time=time, world=world, merged=rows_in(merged), excerpts=excerpts)
