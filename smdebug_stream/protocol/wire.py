"""Framing: a message is a fixed header, a JSON object, and a body that may be empty.

Sockets and spools use it. The JSON holds one of the types in `messages`, and is checked as it is
read.

Spools of earlier releases must still import. So the header, the codes of `HELLO`, `CATALOG`,
`STEP`, `EVENT` and `TENSOR`, and a step's body can change only if spools get a reader of their own.
"""

from __future__ import annotations

import functools
import json
import struct
from collections.abc import Iterator
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from ..events.rows import WIDTH, Array
from ..events.serialization import from_builtins, from_json, to_json

MAGIC = b"SMDS"
VERSION = 1
HEADER = struct.Struct("<4sBBxxIIQ")
"""Magic, version, kind, the lengths of the JSON and of the body, and a sequence number."""

MAX_FRAME_BYTES = 32 << 20
"""The limit on a rank's message. A merged step holds all ranks, so readers allow more."""
MAX_RECORD_BYTES = 1 << 31

_CELL = pa.binary(8 * WIDTH)
_SCHEMA = pa.schema([pa.field("row", _CELL, nullable=False)])
_SMALL_BATCH = 1 << 20


class Kind(IntEnum):
    """The code in a header that says what type of message follows."""

    HELLO = 1
    WELCOME = 2
    REFUSED = 3
    CLOCK = 4
    ACK = 5
    COMMAND = 6
    HEARTBEAT = 7
    CATALOG = 16
    STEP = 17
    EVENT = 18
    TENSOR = 19
    ALERT = 20
    METRIC = 21
    STATE = 22
    DIGEST = 23


class WireError(ValueError):
    """Bytes that are not a message of this protocol."""


class Header(NamedTuple):
    """A message's parsed header."""

    kind: int
    seq: int
    json_length: int
    length: int
    """The bytes of the whole message."""


class Packet(NamedTuple):
    """A message whose fields have not been checked yet."""

    kind: int
    seq: int
    text: bytes
    """Its JSON."""
    body: bytes

    @property
    def meta(self) -> dict[str, Any]:
        """Its fields, unchecked. Raises `WireError` if they are not a JSON object."""
        fields: dict[str, Any] = self.read(dict)
        return fields

    def read(self, expected: Any) -> Any:
        """Its fields as the expected type. Raises `WireError` if they don't fit."""
        try:
            return from_json(self.text, expected)
        except (json.JSONDecodeError, UnicodeError, RecursionError) as error:
            raise WireError(f"a message's JSON is malformed: {error}") from None
        except ValueError as error:
            problem = error if self.text.lstrip().startswith(b"{") else "its JSON must be an object"
            raise WireError(f"a message can't be used: {problem!s:.300}") from None


def typed(value: Any, expected: Any) -> Any:
    """Convert a part of a message to the expected type. Raises `WireError` if it doesn't fit."""
    try:
        return from_builtins(value, expected)
    except ValueError as error:
        raise WireError(f"a message can't be used: {error!s:.300}") from None


def encode(kind: int, fields: Any, body: bytes = b"", seq: int = 0) -> bytes:
    return frame(kind, to_json(fields), body, seq)


def frame(kind: int, text: bytes, body: bytes = b"", seq: int = 0) -> bytes:
    """Make a message from its JSON `text` and its body."""
    return b"".join((HEADER.pack(MAGIC, VERSION, kind, len(text), len(body), seq), text, body))


def read_header(data: bytes | bytearray, limit: int = MAX_RECORD_BYTES) -> Header:
    magic, version, kind, json_length, body_length, seq = HEADER.unpack_from(data)
    if magic != MAGIC:
        raise WireError("these bytes are not a smdebug_stream message")
    if version != VERSION:
        raise WireError(
            f"the peer speaks protocol version {version}, and this side speaks {VERSION};"
            " install the same release of smdebug_stream on both"
        )
    size = json_length + body_length
    if size > limit:
        raise WireError(f"a message of {size} bytes is over the limit of {limit}")
    return Header(kind, seq, json_length, HEADER.size + size)


def kind_of(message: bytes) -> int:
    """The kind of a message whose header has been checked already."""
    return message[len(MAGIC) + 1]


def decode(data: bytes) -> Packet:
    header = read_header(data)
    body_start = HEADER.size + header.json_length
    return Packet(header.kind, header.seq, data[HEADER.size : body_start], data[body_start:])


class Splitter:
    """Cuts a stream of bytes into whole messages.

    One that is over the limit is refused by its header, before its body is read.
    """

    def __init__(self, limit: int = MAX_RECORD_BYTES) -> None:
        self.limit = limit
        self._buffer = bytearray()

    def __len__(self) -> int:
        return len(self._buffer)

    def add(self, data: bytes | memoryview) -> None:
        self._buffer += data

    def take(self) -> bytes | None:
        """The next message, if it is whole."""
        if len(self._buffer) < HEADER.size:
            return None
        length = read_header(self._buffer, self.limit).length
        if len(self._buffer) < length:
            return None
        with memoryview(self._buffer) as view:
            message = bytes(view[:length])
        del self._buffer[:length]
        return message

    def feed(self, data: bytes | memoryview) -> Iterator[bytes]:
        self.add(data)
        return iter(self.take, None)


def pack_rows(rows: Array) -> bytes:
    """A step's body: an Arrow IPC batch with one fixed-size cell for each row."""
    cells = np.ascontiguousarray(rows).reshape(-1)
    if 0 < cells.nbytes < _SMALL_BATCH:
        return b"".join((_head_of_batch(len(rows)), cells.data))
    return _batch(cells)


def _batch(cells: Array) -> bytes:
    column = pa.Array.from_buffers(_CELL, len(cells) // WIDTH, [None, pa.py_buffer(cells)])
    return pa.RecordBatch.from_arrays([column], schema=_SCHEMA).serialize().to_pybytes()


@functools.lru_cache(maxsize=256)
def _head_of_batch(rows: int) -> bytes:
    """The bytes before the rows in a batch. Reusing them takes a twentieth of Arrow's time."""
    return _batch(np.zeros(rows * WIDTH))[: -rows * _CELL.byte_width]


@functools.lru_cache(maxsize=256)
def _usual_batch(size: int) -> tuple[int, bytes]:
    """The row count and the leading bytes that a small `pack_rows` body of this size must have."""
    head_size = len(_head_of_batch(1))
    count, rest = divmod(size - head_size, _CELL.byte_width)
    if rest or not 0 < size - head_size < _SMALL_BATCH:
        return 0, b""
    return count, _head_of_batch(count)


def unpack_rows(body: bytes) -> Array:
    """A read-only view of the rows in a step's body."""
    count, head = _usual_batch(len(body))
    if head and body.startswith(head):
        return np.frombuffer(body, np.float64, count * WIDTH, len(head)).reshape(-1, WIDTH)
    try:
        batch = pa.ipc.read_record_batch(pa.py_buffer(body), _SCHEMA)
        batch.validate()
        cells = batch.column(0).buffers()[1] if batch.num_rows else b""
        rows = np.frombuffer(cells, np.float64, batch.num_rows * WIDTH).reshape(-1, WIDTH)
    except (pa.ArrowException, OSError, EOFError, ValueError) as error:
        raise WireError(f"a message's Arrow batch is malformed: {error}") from None
    rows.flags.writeable = False
    return rows
