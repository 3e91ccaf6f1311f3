"""What is particular to runs of formats 1 and 2, which earlier releases wrote.

Their public tables and their shards' log files are read as format 3's are. The differences:

    run.json                            is the manifest. At first it had no checksum
    state.json                          is the state
    log/<first>-<last>.log or .seal     is a segment. No name has a fencing token

A segment holds messages of those releases' network protocol. This module has its own description
of them, which must never change, so that today's protocol may.
"""

from __future__ import annotations

import dataclasses
import functools
import json
import re
import struct
from typing import Literal

import msgspec
import numpy as np
import pyarrow as pa

from ..events.records import (
    Alert,
    CatalogRecord,
    DigestRecord,
    Event,
    Metric,
    Report,
    StepKey,
    StepRecord,
    TensorChunk,
)
from .commit_metadata import Checkpoint, CommitMarker
from .log_format import Item, LogEntry, from_json, to_digest

FORMATS = (1, 2)
STATE = "state.json"
LOG = "log"
MANIFEST_START = re.compile(rb'\{\s*"format": [12],\s*"(id": "[0-9a-f]{16}"|finished": )')
"""Tells a manifest that has no checksum from a job's own run.json."""

_HEADER = struct.Struct("<5sBxxIIQ")
"""`_MAGIC`, the kind's code, the lengths of the JSON and of the body, and the position."""
_MAGIC = b"SMDS\x01"
_KINDS: dict[int, type] = {
    16: CatalogRecord,
    17: StepRecord,
    18: Event,
    19: TensorChunk,
    20: Alert,
    21: Metric,
    22: Checkpoint,  # or a `CommitMarker`
    23: DigestRecord,
}
_CELLS = 12
_ROWS = pa.schema([pa.field("row", pa.binary(8 * _CELLS), nullable=False)])
"""A step's body is an Arrow IPC batch of this schema."""


class _OldHead(msgspec.Struct):
    """The JSON of a step. That of a digest has only the first three fields."""

    key: StepKey
    time: float
    world: int
    part: Literal["main", "late", "follow"] = "main"
    reports: list[Report] = []
    counts: list[int] = []


def read_segment(data: memoryview) -> list[LogEntry]:
    """Split a segment, less its checksum. Raises `ValueError` if it is not of these formats."""
    entries = []
    while len(data) >= _HEADER.size:
        magic, code, json_length, body_length, position = _HEADER.unpack_from(data)
        body_start = _HEADER.size + json_length
        end = body_start + body_length
        if magic != _MAGIC or code not in _KINDS or end > len(data):
            break
        kind, text = _KINDS[code], data[_HEADER.size : body_start]
        if kind is Checkpoint and "ledger" in json.loads(bytes(text)):
            kind = CommitMarker
        read = functools.partial(_decode, kind, text, data[body_start:end])
        entries.append(LogEntry(position, kind, data[:end], read))
        data = data[end:]
    if data:
        raise ValueError("it has an entry that this version can't read")
    return entries


def _decode(kind: type, text: memoryview, body: memoryview) -> Item:
    if kind is StepRecord:
        fields = msgspec.structs.asdict(from_json(text, _OldHead))
        fields["counts"] = np.array(fields["counts"], np.int64)
        batch = pa.ipc.read_record_batch(pa.py_buffer(bytes(body)), _ROWS)
        cells = batch.column(0).buffers()[1] if batch.num_rows else b""
        rows = np.frombuffer(cells, np.float64, batch.num_rows * _CELLS).reshape(-1, _CELLS)
        rows.flags.writeable = False
        return StepRecord(**fields, rows=rows)
    if kind is DigestRecord:
        digest = from_json(text, _OldHead)
        return to_digest(digest.key, digest.time, digest.world, body)
    if kind is TensorChunk:
        return dataclasses.replace(from_json(text, TensorChunk), data=bytes(body))
    item: Item = from_json(text, kind)
    return item
