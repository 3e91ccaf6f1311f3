"""The names of a run's files, and the checksums of its log files and JSON files.

    run.json                    the format version. It is never written over a job's own run.json
    <table>/<first>-<last>.s<min>-<max>.arrow
                                a public file, or part, and the lowest and highest step in it
    checksums/                  the list of public files, and their checksums: see inventory.py
    _smdebug_stream/
      manifest/<token>.<number>.json
                                the status, the rules and the problems. For tokens, see fencing.py
      state/<token>.<number>.json
                                how far the public files reach, and the commit metadata there
      log/<first>-<last>.<token>.log
                                a segment of the log, which is one commit: see log_format.py
      log/<first>-<last>.<token>.seal
                                the same, for the last segment before a flush
      log/<epoch>-<shard>-<number>.piece
                                a shard's part of some steps. It counts once a segment names it
      checkpoints/              rules' states that are too large for the state, which names them
      thinned/                  the checksums of public files that were thinned: see inventory.py
      claims/<number>.json      who holds or held the run's lease: see write/lease.py

A job may keep its own files in the same folder. Any other name is the job's, and is left alone.

`first` and `last` are positions in the run's stream. `last` is one past the file's last record.
Where shards wrote files too, each of one flush has `.<share>of<shares>` before its ending, and the
writer's own are share 0.
Each JSON file opens with a checksum of the rest of its bytes. One that has none is taken on trust.
"""

from __future__ import annotations

import json
import re
import zlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from .. import PRIVATE
from . import fencing
from .damage import WRONG_CHECKSUM
from .storage import LOG, SCRATCH_PREFIX, Storage

FORMAT = 3
FORMAT_FILE = "run.json"
CHECKSUMS = "checksums"
CLAIMS = f"{PRIVATE}/claims"
CHECKPOINTS = f"{PRIVATE}/checkpoints"
THINNED = f"{PRIVATE}/thinned"
PIECE = ".piece"
CHECKSUM_BYTES = 4
_JSON_HEAD = b'{"checksum": "crc32:%08x",'
_JSON_HEAD_BYTES = len(_JSON_HEAD % 0)
PART = r"(\d{12})-(\d{12})\.s(\d+)-(\d+)(?:\.(\d+)of(\d+))?"
PUBLIC = re.compile(rf"{PART}\.arrow")
_SEGMENT = re.compile(
    rf"(?P<first>0\d{{11}})-(?P<last>\d{{12}})(?:\.(?P<writer>{fencing.TOKEN}))?\.(?P<end>log|seal)"
)


class Part(NamedTuple):
    """The positions and steps that a public file covers. With a table, they give its name."""

    first: int
    last: int
    min_step: int = 0
    max_step: int = 0
    share: int = 0
    shares: int = 0
    """How many shards wrote files in the same flush. Their `share` counts from 1."""

    @classmethod
    def from_name(cls, numbers: Iterable[str | None]) -> Part:
        return cls(*(int(number or 0) for number in numbers))

    @property
    def stem(self) -> str:
        share = f".{self.share}of{self.shares}" if self.shares else ""
        return f"{self.first:012}-{self.last:012}.s{self.min_step}-{self.max_step}{share}"

    def name(self, table: str) -> str:
        return f"{table}/{self.stem}.arrow"

    def may_hold(self, steps: range | None) -> bool:
        """None stands for all steps."""
        return steps is None or (self.max_step >= steps.start and self.min_step < steps.stop)


EMPTY = Part(0, 0)
"""The file with no rows that each table starts with, so that outside readers find its schema."""


class Segment(NamedTuple):
    """Names one file of the write-ahead log, which holds one commit."""

    first: int
    last: int
    flushes: bool
    writer: str
    """Its writer's fencing token, if it had one."""
    folder: str = LOG

    @property
    def name(self) -> str:
        parts = f"{self.first:012}-{self.last:012}", self.writer, "seal" if self.flushes else "log"
        return f"{self.folder}/{'.'.join(filter(None, parts))}"


def parts(storage: Storage, table: str) -> list[Part]:
    matches = map(PUBLIC.fullmatch, storage.names(table))
    return [Part.from_name(match.groups()) for match in matches if match]


def segments(storage: Storage, folders: Iterable[str] = (LOG,)) -> list[Segment]:
    """All segments that exist, in order. The state file says which of them are valid."""
    return sorted(
        Segment(int(it["first"]), int(it["last"]), it["end"] == "seal", it["writer"] or "", folder)
        for folder in folders
        for it in filter(None, map(_SEGMENT.fullmatch, storage.names(folder)))
    )


def in_the_log(storage: Storage) -> list[str]:
    """The names of all segments, pieces and scratch folders."""
    return [
        f"{LOG}/{name}"
        for name in storage.names(LOG)
        if _SEGMENT.fullmatch(name) or name.endswith(PIECE) or name.startswith(SCRATCH_PREFIX)
    ]


def gaps(files: Iterable[Part | Segment], start: int, end: int) -> Iterator[tuple[int, int]]:
    """The ranges of the stream, between two positions, that none of these files covers."""
    for file in sorted(files):
        if file.first > start:
            yield start, file.first
        start = max(start, file.last)
    if start < end:
        yield start, end


def _checksum(*parts: bytes | memoryview) -> bytes:
    checksum = 0
    for part in parts:
        checksum = zlib.crc32(part, checksum)
    return checksum.to_bytes(CHECKSUM_BYTES, "little")


def with_checksum(*parts: bytes | memoryview) -> bytes:
    return b"".join([*parts, _checksum(*parts)])


def without_checksum(data: bytes) -> memoryview:
    body = memoryview(data)[:-CHECKSUM_BYTES]
    if _checksum(body) != data[-CHECKSUM_BYTES:]:
        raise ValueError(WRONG_CHECKSUM)
    return body


def has_a_checksum(data: bytes) -> bool:
    """Whether a JSON file opens with a checksum, right or wrong."""
    return b'"crc32:' in data[:_JSON_HEAD_BYTES]


def has_right_checksum(data: bytes) -> bool:
    return data[:_JSON_HEAD_BYTES] == _JSON_HEAD % zlib.crc32(data[_JSON_HEAD_BYTES:])


def parse_json(data: bytes) -> dict[str, Any]:
    """Raises `ValueError` if it is damaged."""
    # Either word shows that there is a checksum, so damage to one doesn't turn the check off.
    head = data[:_JSON_HEAD_BYTES]
    if (b"checksum" in head or b"crc32" in head) and not has_right_checksum(data):
        raise ValueError(WRONG_CHECKSUM)
    content = json.loads(data)
    if not isinstance(content, dict):
        raise ValueError("it is not a JSON object")
    content.pop("checksum", None)
    return content


def get(storage: Storage, name: str) -> bytes | None:
    """None if there is no such file."""
    try:
        return storage.get(name)
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        return None


def read_json(storage: Storage, name: str) -> dict[str, Any] | None:
    """None if there is no such file. Raises `ValueError` if it is damaged."""
    data = get(storage, name)
    return None if data is None else parse_json(data)


def encode_json(content: dict[str, Any], indent: int | None = None) -> bytes:
    rest = json.dumps(content, indent=indent, default=str).encode().removeprefix(b"{")
    return _JSON_HEAD % zlib.crc32(rest) + rest
