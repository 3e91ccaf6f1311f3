"""Reads runs of formats 1 and 2, which earlier releases wrote. No other module knows their layout.

Their public tables are read as format 3's are. The differences:

    run.json                            is the manifest. At first it had no checksum
    state.json                          is the state
    log/<first>-<last>.log or .seal     is a segment. No name has a fencing token
    log/<name>.piece                    is a shard's piece: a list of `_Portion`s in MessagePack

A segment holds messages of those releases' network protocol. This module has its own description
of them, which must never change, so that today's protocol may.
"""

from __future__ import annotations

import dataclasses
import functools
import json
import re
import struct
from collections.abc import Collection
from typing import Any, Literal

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
from ..events.serialization import from_json
from .commit_metadata import Checkpoint, CommitMarker
from .files import layout
from .files.storage import Storage
from .log_format import Item, LogEntry, to_digest

FORMATS = (1, 2)
STATE = "state.json"
LOG = "log"
CHANGING = (STATE, LOG, "claims")
"""The files and folders that change while a run is being written."""
WRITER = ""
"""Stands for a fencing token, which their writers did not have."""
_MANIFEST_START = re.compile(rb'\{\s*"format": [12],\s*"(id": "[0-9a-f]{16}"|finished": )')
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


class _OldHead(msgspec.Struct, kw_only=True):
    """The JSON of a step. That of a digest has only the first three fields."""

    key: StepKey
    time: float
    world: int
    part: Literal["main", "late", "follow"] = "main"
    reports: list[Report] = []
    counts: list[int] = []
    missing: str | None = None

    def with_rows(self, rows: Any) -> StepRecord:
        fields = {name: getattr(self, name) for name in _OldHead.__struct_fields__}
        fields["counts"] = np.array(self.counts, np.int64)
        rows.flags.writeable = False
        return StepRecord(**fields, rows=rows)


class _Portion(_OldHead, kw_only=True):
    """Some ranks' part of one step, as a piece stores it."""

    position: int
    rows: memoryview
    """One LZ4 frame, column by column."""

    def record(self) -> StepRecord:
        cells = pa.decompress(self.rows, sum(self.counts) * 8 * _CELLS, "lz4", asbytes=True)
        return self.with_rows(np.frombuffer(cells).reshape(_CELLS, -1).T.copy())


def may_be_a_run(names: Collection[str]) -> bool:
    """Whether a folder that holds these names may be a run that has lost its run.json."""
    return layout.CHECKSUMS in names and STATE in names


def begins_as_a_manifest(data: bytes) -> bool:
    """Whether a run.json is a manifest, though perhaps a damaged one."""
    return layout.has_a_checksum(data) or bool(_MANIFEST_START.match(data))


def is_an_intact_manifest(data: bytes) -> bool:
    try:
        return begins_as_a_manifest(data) and layout.parse_json(data)["format"] in FORMATS
    except (ValueError, KeyError):
        return False


def minimal_manifest(storage: Storage) -> dict[str, Any] | None:
    """Rebuild a lost manifest from the state file. None if that is lost too."""
    try:
        state = layout.read_json(storage, STATE) or {}
    except ValueError:
        return None
    if "sealed" not in state:
        return None
    return {"format": 1, "claim": 0, "finished": state.get("ledger", {}).get("closed")}


def private_files(storage: Storage) -> dict[str, int]:
    """The size of the state and of each segment, which a writer that takes over makes needless."""
    names = {STATE, *(segment.name for segment in layout.segments(storage, [LOG]))}
    versions = storage.versions({STATE, LOG})
    return {name: size for name, (size, _) in versions.items() if name in names}


def read_entries(name: str, data: memoryview) -> list[LogEntry]:
    """Split a log file, less its checksum. Raises `ValueError` if it is not of these formats."""
    if name.endswith(layout.PIECE):
        portions = msgspec.msgpack.decode(data, type=list[_Portion])
        return [LogEntry(each.position, StepRecord, each.rows, each.record) for each in portions]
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
        head: _OldHead = from_json(text, _OldHead)
        batch = pa.ipc.read_record_batch(pa.py_buffer(bytes(body)), _ROWS)
        cells = batch.column(0).buffers()[1] if batch.num_rows else b""
        rows = np.frombuffer(cells, np.float64, batch.num_rows * _CELLS).reshape(-1, _CELLS)
        return head.with_rows(rows)
    if kind is DigestRecord:
        digest = from_json(text, _OldHead)
        return to_digest(digest.key, digest.time, digest.world, body)
    if kind is TensorChunk:
        return dataclasses.replace(from_json(text, TensorChunk), data=bytes(body))
    item: Item = from_json(text, kind)
    return item
