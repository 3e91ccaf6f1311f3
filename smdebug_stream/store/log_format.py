"""The byte format of the write-ahead log: converts records to entries of a segment, and back.

It is independent of the network protocol, so either can change without the other. A segment is a
sequence of entries and a checksum. An entry is a 24-byte header, a head, and a body:

    kind            head                                    body
    step            MessagePack: `_LoggedStep`              its rows, as float64
    digest          JSON: `_DigestHead`                     as in the table `digests`
    tensor chunk    JSON: its fields, but for `data`        `data`
    any other       JSON: its fields                        empty

The standard library writes the JSON, because users' values may hold NaN, lone surrogates or huge
integers. A step's head holds only checked values, and MessagePack is several times faster for it.

Fields are stored by name, but for those of `Report` and `StepKey`, which are stored in order. So a
new field comes last, and has a default. tests/unit/test_log_format.py pins the bytes.
"""

from __future__ import annotations

import dataclasses
import functools
import json
import struct
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import msgspec
import numpy as np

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
from ..events.shard_steps import rows_in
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
_JSON = json.JSONEncoder(separators=(",", ":"), check_circular=False)


class LogEntry(NamedTuple):
    """One item of the log and its position in the stream. It is decoded only if it is read."""

    position: int
    kind: type
    """The item's class."""
    data: bytes | memoryview
    """The whole entry, as it is stored."""
    read: Callable[[], Item]


class _LoggedStep(msgspec.Struct):
    """A stored `StepRecord` without its rows."""

    key: StepKey
    time: float
    world: int
    part: Literal["main", "late", "follow"]
    reports: list[Report]
    counts: list[int]


class _DigestHead(msgspec.Struct):
    """A stored `DigestRecord` without its rows and excerpts."""

    key: StepKey
    time: float
    world: int


def encode(item: Item, position: int) -> LogEntry:
    head, body = _head_and_body(item)
    header = _HEADER.pack(_CODES[type(item)], len(head), len(body), position)
    return LogEntry(position, type(item), b"".join((header, head, body)), lambda: item)


def read_segment(data: memoryview) -> list[LogEntry]:
    """Split a segment, less its checksum. Raises `ValueError` if it is not of this format."""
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


def _head_and_body(item: Item) -> tuple[bytes, bytes | memoryview]:
    if isinstance(item, StepRecord):
        counts = item.counts.tolist()
        head = _LoggedStep(item.key, item.time, item.world, item.part, item.reports, counts)
        rows = np.ascontiguousarray(item.rows).reshape(-1).view(np.uint8)
        return msgspec.msgpack.encode(head, enc_hook=_from_numpy), rows.data
    if isinstance(item, DigestRecord):
        return _to_json(_DigestHead(item.key, item.time, item.world)), digest_data(item)
    if isinstance(item, TensorChunk):
        fields = {name: value for name, value in vars(item).items() if name != "data"}
        return _to_json(fields), item.data
    return _to_json(item), b""


def _decode(kind: type, head: memoryview, body: memoryview) -> Item:
    # Bodies are copied, so that rows are aligned, and no record keeps its whole segment in memory.
    if kind is StepRecord:
        fields = msgspec.structs.asdict(msgspec.msgpack.decode(head, type=_LoggedStep))
        fields["counts"] = np.array(fields["counts"], np.int64)
        return StepRecord(**fields, rows=rows_in(bytes(body)))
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


def _to_json(value: Any) -> bytes:
    return _JSON.encode(to_builtins(value)).encode()


def from_json(text: memoryview, expected: Any) -> Any:
    """Parse JSON as the expected type. Raises `ValueError` if it doesn't fit."""
    try:
        return msgspec.json.decode(text, type=expected, strict=False)
    except (ValueError, RecursionError):  # msgspec is faster, but takes only strict JSON
        return from_builtins(json.loads(bytes(text)), expected)


def to_builtins(value: Any) -> Any:
    """Convert a value to the dicts, lists and scalars that JSON can hold."""
    return msgspec.to_builtins(value, enc_hook=_from_numpy)


def from_builtins(value: Any, expected: Any) -> Any:
    """Convert parsed JSON to the expected type. Raises `ValueError` if it doesn't fit."""
    try:
        return msgspec.convert(value, expected, strict=False)
    except OverflowError as error:
        raise ValueError(str(error)) from None


def _from_numpy(value: Any) -> Any:
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    raise TypeError(f"a run can't store a {type(value).__name__}")
